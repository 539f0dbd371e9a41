"""The servers as an attempt or a command finds them: connections, threads, tables, topics and gaps."""

from walferry.pipeline.servers.clients import Restart, Servers

__all__ = ["Restart", "Servers"]
