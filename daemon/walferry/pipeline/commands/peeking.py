"""The slot's pending changes as records, read from a copy of the slot."""

from collections.abc import Iterable

import structlog

from walferry.errors import OutageError, SetupError
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.continuity import slot_position
from walferry.pipeline.servers.planning import plan_for_command, remembered_tables
from walferry.postgres import server
from walferry.postgres.definitions import describe_past
from walferry.privacy.hidden_columns import HiddenColumns
from walferry.protocol import Begin, Commit, Delete, Insert, Message, Origin, Relation, Truncate, Type, Update
from walferry.records import Encoder, Incomplete, Planner, Record, Table
from walferry.records.types.privacy import hides_any
from walferry.replication import Change, SqlSlots
from walferry.settings.records import REGISTRY_FORMATS
from walferry.state.reader import read_checkpoint

_BINARY_FORMATS = (*REGISTRY_FORMATS, "integer", "long")
NO_KAFKA = "unused"
"""Stands for the brokers if none are given."""

log = structlog.get_logger()


def peek(servers: Servers, limit: int) -> list[Record]:
    settings, slots = servers.settings, SqlSlots(servers.sql)
    if (slot := servers.slot()) is None:
        raise SetupError(f"slot {settings.slot} does not exist", fix="check WALFERRY_NAME and WALFERRY_SLOT")
    slot_position(slot, settings.slot)
    # A later change could follow DDL that the look at the catalog does not show.
    until = server.wal_mark(servers.sql)
    hidden = _hidden_columns(servers)
    wanted = limit * 4
    with slots.temporary_copy(settings.slot) as copy:
        while True:  # the server counts messages, and many give no record
            with slots.peek(copy, servers.stream_options(), upto_lsn=until, upto_nchanges=wanted) as changes:
                records, read = _Peeker(servers, hidden).records(changes, limit)
            if len(records) >= limit or read < wanted:
                return records[:limit]
            wanted *= 8


def _hidden_columns(servers: Servers) -> HiddenColumns:
    """Only the checkpoint knows of a hidden column that no setting names any more."""
    settings, checkpoint, remembered = servers.settings, None, None
    try:
        if settings.kafka_bootstrap_servers != NO_KAFKA:
            checkpoint = read_checkpoint(servers.clients)
            remembered = remembered_tables(checkpoint)
    except OutageError as outage:
        if hides_any(settings):
            outage.fix = "to go by the settings alone, run it without WALFERRY_KAFKA_BOOTSTRAP_SERVERS"
            raise
        log.warning("the checkpoint cannot be read, so no column is hidden", why=outage.what)
    hidden = HiddenColumns(settings, remembered)
    plan_for_command(servers, checkpoint, hidden)
    return hidden


def _without_look_up(item: Record | Incomplete) -> list[Record]:
    """A change of a table with a function waits for its unchanged values, whatever the settings say."""
    return item.complete({}) if isinstance(item, Incomplete) else [item]


class _Peeker:
    """Converts the changes of one `peek` into records, planning each table as the stream describes it."""

    def __init__(self, servers: Servers, hidden: HiddenColumns) -> None:
        self._servers, self._hidden = servers, hidden
        # Without a registry and beside no stream: its formats are shown as JSON, and nothing is read again.
        formats = ("format", "key_format", "outbox_format", "outbox_key_format")
        readable = {name: "json" for name in formats if getattr(servers.settings, name) in _BINARY_FORMATS}
        settings = servers.settings.model_copy(update={**readable, "unchanged_toast": "placeholder"})
        self._planner = Planner(settings, servers.database.name, None)
        self._encoder = Encoder(self._planner)
        self._types: dict[int, Type] = {}
        self._described: list[Relation] = []  # since the last change

    def records(self, changes: Iterable[Change], limit: int) -> tuple[list[Record], int]:
        records: list[Record] = []
        read = 0
        for change in changes:
            read += 1
            records += self._convert(change)
            if len(records) >= limit:
                break
        return records, read

    def _convert(self, change: Change) -> list[Record]:
        encoder = self._encoder
        match message := change.message:
            case Insert() | Update() | Delete():
                self._plan_described(message.relation_oid)
                out: list[Record | Incomplete] = []
                encoder.rows([b"w" + change.lsn.to_bytes(8) * 2 + bytes(8) + change.data], 0, out)
                return [record for item in out for record in _without_look_up(item)]
            case Begin():
                encoder.begin(message.xid, message.final_lsn, round(message.commit_time.timestamp() * 1e6))
            case Commit():
                return encoder.commit(message.end_lsn)
            case Truncate():
                self._plan_described(None)
                return encoder.truncate(message, change.lsn)
            case Message():
                return encoder.message(message)
            case Origin():
                encoder.origin(message)
            case Type():
                self._types[message.oid] = message
            case Relation():
                self._described.append(message)
        return []

    def _plan_described(self, changed: int | None) -> None:
        """Before a partition's change, the stream describes the root that it names, and the partition."""
        connection, described, self._described = self._servers.sql, self._described, []
        for relation in reversed(described):
            if changed is not None and changed != relation.oid:
                if self._hidden.knows(relation.oid):
                    self._hidden.note_partition(connection, changed, self._table(relation))
            elif self._servers.settings.selects(f"{relation.namespace}.{relation.name}"):
                table = self._hidden.past(connection, self._table(relation))
                self._encoder.use_plan(relation.oid, self._planner.plan(table))
            else:
                self._encoder.use_plan(relation.oid, None)

    def _table(self, relation: Relation) -> Table:
        return describe_past(self._servers.sql, relation, self._types, ())
