"""The catalog worker's reads for tables that move: their listings, their writers, and the other pipelines."""

import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass

from psycopg.errors import LockNotAvailable

from walferry.errors import SetupError
from walferry.health.facts import Wait
from walferry.pipeline.core.table_store import CarriedTable
from walferry.postgres import server
from walferry.postgres.catalog import SourceTable, load_catalog
from walferry.postgres.connections import Connection
from walferry.postgres.listings import TableListings, read_listings
from walferry.postgres.visibility import next_xid, oldest_running_xid, open_writers
from walferry.settings import Settings
from walferry.settings.values import matches_any
from walferry.state.checkpoint import Checkpoint, SourceIdentity
from walferry.state.neighbours import Neighbours
from walferry.state.table_definition import HiddenColumn
from walferry.state.table_state import SharedListing
from walferry.watchdog import Watchdog

_WRITERS_SECONDS = 0.25  # how long the look that finds a second listing waits for the table's writers
_POLL_SECONDS = 0.01
_LONGEST_REST_SECONDS = 60
_ENDING_LISTING = Wait(
    "streaming",
    "the transaction that takes a table out of a publication",
    fix="commit that transaction, or roll it back",
)


def former_pipelines(
    table: CarriedTable, partners: Mapping[str, Checkpoint], topic_prefix: str
) -> dict[str, Checkpoint]:
    """Those that write this table to the same topic, or may have done so."""

    def has_same_topic(partner: Checkpoint) -> bool:
        state = partner.tables.get(table.source.table.oid)
        if state and state.definition.topic:
            return state.definition.topic == table.plan.topic
        return partner.pipeline_state.topic_prefix == topic_prefix

    return {name: partner for name, partner in partners.items() if has_same_topic(partner)}


def hidden_by(partner: Checkpoint, oid: int) -> Mapping[int, HiddenColumn]:
    state = partner.tables.get(oid)
    unpublished = partner.pipeline_state.unpublished_hidden.get(oid, {})
    return {**unpublished, **(state.definition.hidden if state else {})}


def exposure_error(
    table: CarriedTable, partners: Mapping[str, Checkpoint], settings: Settings
) -> SetupError | None:
    """Refuses a table whose former pipeline hid a column that this one would publish as it is."""
    columns = table.definition.shape.columns if table.definition.shape else {}
    for name, partner in sorted(partners.items()):
        for number in sorted(hidden_by(partner, table.source.table.oid).keys() & columns.keys()):
            column = columns[number]
            label = f"{table.definition.name}.{column.name}"
            if not (column.is_omitted or column.is_hidden or matches_any(settings.clear_columns, label)):
                return SetupError(
                    f"pipeline {name} hid column {label}, and this pipeline would publish it",
                    why="A move must not expose a column, so the table waits.",
                    fix=f"give this pipeline the privacy settings of {name},"
                    f" or add {label} to WALFERRY_CLEAR_COLUMNS",
                    reason="hidden_elsewhere",
                )
    return None


@dataclass(frozen=True)
class _Writers:
    """The transactions that may have changed a table before all these publications listed it."""

    listings: TableListings
    xids: frozenset[int]
    below_xid: int
    """A standby shows no writers, so there it is every transaction with a lower id."""


class MoveReads:
    """Gathers what `moves.py` decides by. Only the catalog worker uses it."""

    def __init__(
        self,
        settings: Settings,
        connection: Connection,
        neighbours: Neighbours,
        origin: SourceIdentity,
        watchdog: Watchdog,
    ) -> None:
        self._settings, self._connection, self._neighbours = settings, connection, neighbours
        self._origin, self._watchdog = origin, watchdog
        self._writers: dict[int, _Writers] = {}
        self._shared_since = self._read_at = 0.0

    def partners(self) -> dict[str, Checkpoint]:
        """The checkpoints of the database's other pipelines, by name."""
        self._read_at = time.monotonic()
        return self._neighbours.of_database(self._origin)

    @property
    def may_have_new_taker(self) -> bool:
        """A second publication mostly serves something else, so the others are read less and less often."""
        rest = min((self._read_at - self._shared_since) / 2, _LONGEST_REST_SECONDS)
        return bool(self._writers) and time.monotonic() >= self._read_at + rest

    @property
    def listed_by(self) -> dict[int, frozenset[str]]:
        """The publications of each table that another one lists too, as of the last `shared_listings`."""
        return {oid: each.listings.publication_names for oid, each in self._writers.items()}

    def shared_listings(self, tables: Mapping[int, CarriedTable]) -> dict[int, SharedListing]:
        """The proof for each table that another publication lists too, once its writers have ended."""
        leaves = {oid: list(table.definition.leaves) for oid, table in tables.items() if table.is_shared}
        self._writers = {oid: each for oid, each in self._writers.items() if oid in leaves}
        if not leaves:
            return {}
        deadline = time.monotonic() + (_WRITERS_SECONDS if self._note_writers(leaves) else 0)
        while len(ended := self._past_their_writers(leaves)) < len(leaves) and time.monotonic() < deadline:
            self._watchdog.sleep(_POLL_SECONDS)
        lsn = server.wal_mark(self._connection)
        return {
            oid: SharedListing(timeline=self._origin.timeline, lsn=lsn, listings=listings.lasting)
            for oid, listings in read_listings(self._connection, ended).items()
            if listings == self._writers[oid].listings and not listings.ending
        }

    def has_new_listings(self, table: CarriedTable) -> bool:
        """Whether a publication has gained or lost the table since it was read.

        If it may be leaving for another pipeline at this moment, this waits for the outcome.
        """
        oid = table.source.table.oid
        while True:
            listings = read_listings(self._connection, [oid])[oid]
            if not (listings.ending and listings.lasting):
                return {
                    each.row for each in listings.lasting | listings.ending
                } != table.source.traces.listings
            self._watchdog.beat("waiting for a change of publications")
            self._watchdog.waits.note(_ENDING_LISTING)
            self._watchdog.sleep(_POLL_SECONDS)

    def leaving_sources(self, oids: Collection[int]) -> dict[int, SourceTable]:
        """The tables as other publications list them, so that their unchanged values can still be read."""
        if not oids:
            return {}
        sources: dict[int, SourceTable] = {}
        for oid, listings in read_listings(self._connection, oids).items():
            one = tuple(sorted(listings.publication_names)[:1])
            with suppress(LockNotAvailable):  # the next look tries again
                settings = self._settings.model_copy(update={"publications": one})
                sources |= load_catalog(self._connection, settings, [oid]).tables
        return sources

    def _note_writers(self, leaves: Mapping[int, list[int]]) -> bool:
        """Notes those of each table that has new listings, and returns whether any has."""
        new = {
            oid: listings
            for oid, listings in read_listings(self._connection, leaves).items()
            if oid not in self._writers or self._writers[oid].listings != listings
        }
        if not new:
            return False
        connection, self._shared_since = self._connection, time.monotonic()
        below_xid = next_xid(connection) if server.database(connection).in_recovery else 0
        for oid, writers in open_writers(connection, {oid: leaves[oid] for oid in new}).items():
            self._writers[oid] = _Writers(new[oid], frozenset(writers), below_xid)
        return True

    def _past_their_writers(self, leaves: Mapping[int, list[int]]) -> list[int]:
        oldest_xid = oldest_running_xid(self._connection)
        still_open = open_writers(self._connection, leaves)
        return [
            oid
            for oid, writers in self._writers.items()
            if writers.xids.isdisjoint(still_open[oid]) and oldest_xid >= writers.below_xid
        ]
