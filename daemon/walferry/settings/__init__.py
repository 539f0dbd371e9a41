"""What walferry is told by its environment."""

from walferry.settings.daemon import Settings
from walferry.settings.environment import load

__all__ = ["Settings", "load"]
