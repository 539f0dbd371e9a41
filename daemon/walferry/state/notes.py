"""Notes: records in the state topic that say what the leader is about to do. This is a stored format.

The checkpoint changes only with a commit, which comes too late for something that a crash or another
pipeline must not miss. A note is written at once, outside any transaction. An attempt's first commit removes
the notes that it found, so the attempt must have acted on them by then.
"""

from collections.abc import Iterable
from enum import StrEnum

from walferry.kafka.clients import Clients
from walferry.kafka.sending import send_now


class Note(StrEnum):
    """The kinds of note. A note's key is its kind, a colon, and the name of what it is about."""

    SLOT = "slot"
    """The slot is this pipeline's, although there is no checkpoint yet."""
    CLAIM = "claim"
    """The pipeline wants this topic, which its checkpoint does not list yet."""
    POLICY = "policy"
    """This topic's cleanup.policy was `compact`, and must become that again."""
    HANGING = "hanging"
    """This topic had a transaction that Kafka left open, so records may have been lost or repeated."""

    def key(self, name: str) -> str:
        return f"{self}:{name}"

    def names(self, keys: Iterable[str]) -> set[str]:
        """What the notes of this kind among these keys are about."""
        prefix = self.key("")
        return {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}

    def write(self, clients: Clients, names: Iterable[str]) -> None:
        self._send(clients, names, b"{}")

    def remove(self, clients: Clients, names: Iterable[str]) -> None:
        self._send(clients, names, None)

    def _send(self, clients: Clients, names: Iterable[str], value: bytes | None) -> None:
        if entries := [(self.key(name).encode(), value) for name in names]:
            send_now(clients, clients.settings.state_topic, entries, may_repeat=True)
