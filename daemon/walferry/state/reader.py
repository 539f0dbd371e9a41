"""Reading the checkpoint back from the state topic."""

from typing import Self

from walferry.errors import SetupError
from walferry.fixes import RESET_COMMAND, Fix
from walferry.kafka.clients import Clients
from walferry.kafka.reading import TopicReader
from walferry.kafka.topics import Topics
from walferry.state.checkpoint import Checkpoint
from walferry.state.table_state import TableState


class UnreadableState(SetupError):
    """The state topic holds junk. Only `reset` and `drop` can go on without a checkpoint."""


class CheckpointReader:
    """Follows the state topic. Each `read` takes in what has been committed since the last."""

    def __init__(self, clients: Clients, topic: str | None = None, wait_ms: int = 10) -> None:
        self._clients, self._topic = clients, topic or clients.settings.state_topic
        self._wait_ms = wait_ms
        self._reader: TopicReader | None = None
        self._stored: dict[str, bytes] = {}
        self._parsed: dict[int, TableState] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._reader:
            self._reader.__exit__(*exception)

    def read(self, *, settled: bool = True) -> Checkpoint | None:
        """A `settled` read stops at an open transaction. Any other waits for its outcome."""
        if self._reader is None:
            if not (layout := Topics(self._clients).layouts([self._topic]).get(self._topic)):
                return None
            self._reader = TopicReader(self._clients, self._topic, layout, wait_ms=self._wait_ms)
        for messages in self._reader.to_end(settled=settled):
            for message in messages:
                self._take((message.key() or b"").decode(errors="replace"), message.value())
            self._clients.watchdog.beat("reading the checkpoint")
        try:
            checkpoint = Checkpoint.parse(self._stored, self._parsed)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise UnreadableState(
                f"topic {self._topic} holds something other than walferry's checkpoint",
                fix=Fix(
                    "if another program owns that topic, choose another WALFERRY_NAME; otherwise run ",
                    RESET_COMMAND,
                ),
                reason="state",
            ) from error
        self._parsed = dict(checkpoint.tables) if checkpoint else {}
        return checkpoint

    def has_news(self) -> bool:
        """Takes in what has arrived since the last call or `read`, without a request, and says if any had."""
        messages = self._reader.poll(0) if self._reader else []
        for message in messages:
            self._take((message.key() or b"").decode(errors="replace"), message.value())
        return bool(messages)

    @property
    def keys(self) -> list[str]:
        """Of the records that the last `read` found, whether or not they could be parsed."""
        return list(self._stored)

    def _take(self, key: str, value: bytes | None) -> None:
        if value:
            self._stored[key] = value
        else:
            self._stored.pop(key, None)
        if (oid := key.partition(":")[2]).isdecimal():
            self._parsed.pop(int(oid), None)


def read_checkpoint(clients: Clients, topic: str | None = None, *, settled: bool = True) -> Checkpoint | None:
    with CheckpointReader(clients, topic) as reader:
        return reader.read(settled=settled)
