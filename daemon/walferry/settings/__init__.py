"""walferry's settings, which come from environment variables. See docs/settings.md.

Each subject has a class, and a program loads the class that has what it needs. After changing a field, run
`python -m tests.support.settings_reference`, which writes the manual's tables and the chart's schema.
"""

from walferry.settings.daemon import ServiceSettings, Settings, VerifySettings
from walferry.settings.environment import load
from walferry.settings.kafka import ConsumerSettings, KafkaSettings, RegistrySettings
from walferry.settings.source import SourceSettings

__all__ = [
    "ConsumerSettings",
    "KafkaSettings",
    "RegistrySettings",
    "ServiceSettings",
    "Settings",
    "SourceSettings",
    "VerifySettings",
    "load",
]
