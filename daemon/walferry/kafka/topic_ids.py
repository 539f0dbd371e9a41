"""Mends a leak in confluent-kafka, whose `describe_topics` never frees a topic's id.

Version 2.16 keeps one reference too many to each id. A pipeline describes its topics every few seconds, so
with a hundred of them it would grow by hundreds of megabytes a day.
"""

import ctypes
import sys
from types import SimpleNamespace

from confluent_kafka.admin import TopicDescription  # type: ignore[attr-defined]

_WITHOUT_LEAK = SimpleNamespace(topic_id=object())


def release_leaked_id(topic: TopicDescription) -> None:
    """Call it before anything else holds the id. It does nothing if the client has no such leak."""
    if sys.getrefcount(topic.topic_id) == sys.getrefcount(_WITHOUT_LEAK.topic_id) + 1:
        ctypes.pythonapi.Py_DecRef(ctypes.py_object(topic.topic_id))
