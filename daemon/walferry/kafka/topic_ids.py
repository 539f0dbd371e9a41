"""Mends a leak in confluent-kafka, whose `describe_topics` never frees a topic's id.

Version 2.16 keeps one reference too many to each id. A pipeline describes its topics every few seconds, so
with a hundred of them it would grow by hundreds of megabytes a day.

Dropping a reference that the client does own would corrupt memory. So pyproject.toml allows only the releases
that were measured, and a test fails if a newer one leaks without being listed here.
"""

import ctypes
import sys
from importlib import metadata
from types import SimpleNamespace

from confluent_kafka.admin import TopicDescription  # type: ignore[attr-defined]

_LEAKING_RELEASES = ("2.16.",)
_LEAKS = metadata.version("confluent-kafka").startswith(_LEAKING_RELEASES)
_WITHOUT_LEAK = SimpleNamespace(topic_id=object())


def release_leaked_id(topic: TopicDescription) -> None:
    """Call it before anything else holds the id. It acts only on a release that is known to leak."""
    if _LEAKS and sys.getrefcount(topic.topic_id) == sys.getrefcount(_WITHOUT_LEAK.topic_id) + 1:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(topic.topic_id))
