"""What every command but `run` starts with."""

import os

from walferry import settings
from walferry.cli import logs
from walferry.pipeline.servers import Servers


def open_servers(**defaults: str) -> Servers:
    loaded = settings.load(os.environ, **defaults)
    logs.configure(loaded, is_daemon=False)
    return Servers(loaded, read_only=True)
