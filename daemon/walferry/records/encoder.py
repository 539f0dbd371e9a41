"""Turns the messages of one pgoutput stream into records: rows in the kernel, and the rest here."""

from walferry.protocol import Message, Origin, Truncate
from walferry.records._kernel import RowEncoder, Stamp
from walferry.records.plans.events import EventKind
from walferry.records.plans.plan import Record
from walferry.records.plans.planner import Planner
from walferry.settings.values import matches_any

_MESSAGES = "message"  # what END counts logical messages under
_MESSAGE_STEP, _END_STEP = 2, 3  # how far their ordinals are above that of the change before them


class Encoder(RowEncoder):
    """Converts the changes of one stream, each by its relation's plan, and numbers them in their order."""

    def __init__(self, planner: Planner, *, defers: bool = False) -> None:
        self._settings = planner.settings
        self._others = planner.events
        self._metadata = planner.metadata
        self._epoch = planner.metadata.epoch if planner.metadata else None
        compat = self._settings.compat == "debezium"
        super().__init__(numbered=self._settings.transaction_records, like_debezium=compat, defers=defers)

    def origin(self, origin: Origin) -> None:
        skipping = matches_any(self._settings.skip_origins, origin.name)
        self._set_origin(origin.name.encode(), origin.commit_lsn, skipping)

    @property
    def skipping(self) -> bool:
        """Whether SKIP_ORIGINS drops this transaction."""
        return self._skipping

    @property
    def order_header(self) -> bytes:
        """That of the latest change. It is empty without CONSUMER_METADATA."""
        headers = self._event(("", None, None, None), self._stamp, 0)[3]
        return headers[-1][1] if headers else b""

    def truncate(self, truncate: Truncate, lsn: int) -> list[Record]:
        records: list[Record] = []
        new = self._advance(lsn, records)
        for oid in truncate.relation_oids:
            self.next_ordinal()
            plan = self.plans[oid]
            if plan is None or self._skipping or oid in self._muted:
                continue
            if not plan.records_truncates:
                if self._metadata and new and oid not in self.withheld:
                    records += self._metadata.truncated(plan, self.order_header)
                continue
            self._number(str(plan.table), new, records)
            if new and oid not in self.withheld:
                self._tally_truncate(str(plan.table))
                records += plan.streamed_truncate(self._stamp)
        return records

    def message(self, message: Message) -> list[Record]:
        wanted = self._settings.logical_messages
        if not message.transactional:
            stamp = Stamp(message.lsn)
            return [self._event(self._others.message(message, stamp), stamp, 0)] if wanted else []
        records: list[Record] = []
        new = self._advance(message.lsn, records)
        if wanted and not self._skipping:
            self._number(_MESSAGES, new, records)
            if new:
                record = self._others.message(message, self._stamp)
                records.append(self._event(record, self._stamp, _MESSAGE_STEP))
        return records

    def commit(self, end_lsn: int) -> list[Record]:
        self._end(end_lsn)
        if not self._opened:
            return []
        record = self._others.end(self._stamp, self._events_by_table or {})
        return [self._event(record, self._stamp, _END_STEP)]

    def samples(self, kind: EventKind) -> list[Record]:
        """As `Events.samples` gives them. They take no place in the stream."""
        return self._others.samples(kind)

    def heartbeat(self) -> list[Record]:
        if not self._settings.heartbeat_seconds:
            return []
        return [self._event(self._others.heartbeat(), self._stamp, _END_STEP)]

    def _opening(self) -> Record:
        record = self._others.begin(self._stamp)
        return self._ordered_first(record, self._epoch) if self._epoch else record

    def _event(self, record: Record, stamp: Stamp, step: int) -> Record:
        return self._ordered(record, self._epoch, stamp, step) if self._epoch else record
