"""The connections and clients of one attempt or one command, and how an attempt asks for new ones."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from walferry.errors import WalferryError
from walferry.kafka.clients import Clients
from walferry.kafka.publisher import LARGE_BATCH_BYTES
from walferry.kafka.registry import Registry
from walferry.kafka.topics import Topics
from walferry.postgres import server
from walferry.postgres.connections import Connection, Connections
from walferry.records import Planner
from walferry.replication import ReplicationConnection, Slot, pgoutput_options
from walferry.settings import Settings
from walferry.state.neighbours import Neighbours
from walferry.watchdog import Watchdog


class Servers:
    """The ways to PostgreSQL, Kafka and the schema registry, each opened when first needed."""

    def __init__(
        self, settings: Settings, watchdog: Watchdog | None = None, *, read_only: bool = False
    ) -> None:
        self.settings = settings
        self.watchdog = watchdog or Watchdog(settings.stall_seconds)
        self.connections = Connections(settings)
        self.clients = Clients(settings, self.watchdog)
        self.topics = Topics(self.clients)
        self.neighbours = Neighbours(self.clients)
        self._read_only = read_only
        self.watchdog.on_abort(self.connections.interrupt)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.connections.__exit__(*exception)
        self.neighbours.close()
        self.clients.close()

    @cached_property
    def sql(self) -> Connection:
        return self.connections.sql()

    @cached_property
    def replication(self) -> ReplicationConnection:
        return self.connections.replication()

    @cached_property
    def database(self) -> server.Database:
        return server.database(self.sql)

    @cached_property
    def registry(self) -> Registry | None:
        if not self.settings.uses_registry:
            return None
        return Registry(self.settings.current(), read_only=self._read_only, sleep=self.watchdog.sleep)

    @cached_property
    def planner(self) -> Planner:
        return Planner(self.settings, self.database.name, self.registry.schemas if self.registry else None)

    def stream_options(self) -> dict[str, str]:
        return pgoutput_options(self.settings.publications, messages=self.sql.info.server_version >= 140000)

    def slot(self) -> Slot | None:
        return server.slot(self.sql, self.settings.slot)


@dataclass(eq=False)
class Restart(Exception):
    """Ends an attempt on purpose, because what comes next needs a new producer or a new stream.

    The next attempt starts at once, and is given these fields.
    """

    batch_bytes: int = LARGE_BATCH_BYTES
    """A topic takes less than the producer puts in a batch, and only a new producer can put in less."""
    lends_main_slot: bool = False
    """The server has no room for a second stream, so paused tables catch up through the slot itself."""
    protocol_version: int | None = None
    """It is 1 while a transaction needs that version of pgoutput's protocol. None leaves it as it was."""
    rejection: tuple[str, WalferryError] | None = None
    """Kafka failed the whole transaction for a record of this topic, whose tables are now to pause."""
