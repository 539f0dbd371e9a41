"""Which tables need a copy or a sweep, and why. No I/O: it only edits the checkpoint."""

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Literal

import structlog

from walferry.kafka.checkpoint import Checkpoint, Copy, LeafCopy, LeafState, Overlap, TableState
from walferry.records import Plan
from walferry.settings import Settings
from walferry.source.catalog import SourceTable

log = structlog.get_logger()


class Agenda:
    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self._checkpoint, self._settings, self.states = checkpoint, settings, checkpoint.tables
        states = self.states.items()
        # Dicts, as sets that keep their order.
        self.copies = {oid: None for oid, state in states if state.copying}
        self.sweeps = {oid: None for oid, state in states if state.sweep}
        self.overlaps = {oid: state.overlap for oid, state in states if state.overlap}
        self._leaving = {oid: state.gone_at for oid, state in states if state.gone_at}
        self.requests: Counter[int] = Counter()
        """How often each table's work has been asked for or called off. A sweep under way checks it."""
        self.has_new_work = bool(self.copies or self.sweeps)

    @property
    def copies_pending(self) -> int:
        return len(self.copies.keys() | self.overlaps.keys()) if self.overlaps else len(self.copies)

    def is_copying(self, oid: int) -> bool:
        return oid in self.copies or oid in self.overlaps

    def is_new(self, oid: int) -> bool:
        return oid not in self.states or oid in self._leaving

    def admit(self, source: SourceTable, plan: Plan, *, copy: bool, topic_is_used: bool) -> None:
        oid = source.table.oid
        self._leaving.pop(oid, None)
        self.states[oid] = _state(source, plan)
        self._checkpoint.touch(oid)
        if copy and not plan.outbox:
            self.request_copy(source, plan, sweep=topic_is_used)

    def follow(self, source: SourceTable, plan: Plan) -> None:
        """Puts right what a change to a known table, or to its publication, did without any event."""
        oid, name = source.table.oid, str(source.table)
        old, new = self.states[oid], _state(source, plan)
        if all(getattr(old, field) == getattr(new, field) for field in _DESCRIPTION):
            return
        self.states[oid] = old.model_copy(update={field: getattr(new, field) for field in _DESCRIPTION})
        self._checkpoint.touch(oid)
        if old.copying:
            old.copying.leaves = {
                leaf: part for leaf, part in old.copying.leaves.items() if leaf in new.leaves
            }
        kept = {
            leaf
            for leaf in new.leaves.keys() & old.leaves.keys()
            if new.leaves[leaf].memberships & old.leaves[leaf].memberships
        }
        if old.selection != new.selection:
            self.correct(source, plan, "its name, key, row filter, column list or operations changed")
        elif arrived := new.leaves.keys() - kept:
            returned = bool(old.leaves.keys() - kept)
            self.correct(
                source, plan, "it has rows from a time when they were not published", arrived, returned
            )
        elif old.leaves.keys() - kept:
            self._after_losing_rows(source, plan, "a partition was detached or dropped")
        if old.columns != new.columns and not plan.outbox:
            log.warning(
                "columns changed, and the rows already in the topic keep their old ones",
                table=name,
                columns=[column.name for column in source.table.columns],
                fix=f"to publish every row in the new shape, run: walferry snapshot {name}",
            )
        # Truncating one partition sends nothing when the root names the rows.
        rewritten = any(new.leaves[leaf].filenode != old.leaves[leaf].filenode for leaf in kept - {oid})
        if rewritten and self._settings.on_truncate == "delete" and "truncate" in source.published.operations:
            self._after_losing_rows(source, plan, "a partition was truncated or rewritten")

    def correct(
        self,
        source: SourceTable,
        plan: Plan,
        why: str,
        leaves: Collection[int] | None = None,
        sweep: bool = True,
    ) -> None:
        if self._settings.snapshot == "never" or plan.outbox:
            log.warning(
                "the topic may differ from its table, which is not copied", table=str(source.table), why=why
            )
        else:
            log.info("copying a table again", table=str(source.table), why=why)
            self.request_copy(source, plan, sweep=sweep, leaves=leaves if plan.key else None)

    def _after_losing_rows(self, source: SourceTable, plan: Plan, why: str) -> None:
        if plan.key:
            self.request_sweep(source, plan)
        elif not plan.outbox:
            self.correct(source, plan, why)

    def retire(self, oid: int, lsn: int) -> None:
        """The state stays until the stream is at `lsn`, as its last changes still need the table's key."""
        log.warning("a table is no longer published; its topic stays as it is", table=self.states[oid].name)
        self.cancel(oid, None)
        self.states[oid].gone_at = self._leaving[oid] = lsn

    def request_copy(
        self,
        source: SourceTable,
        plan: Plan,
        *,
        sweep: bool,
        leaves: Iterable[int] | None = None,
        where: str | None = None,
    ) -> None:
        oid = source.table.oid
        state = self._renew(oid)
        wanted = {leaf: LeafCopy() for leaf in (state.leaves if leaves is None else leaves)}
        if unfinished := state.copying:
            if unfinished.where is None:  # what it has copied is all that a narrower request could add
                wanted = unfinished.leaves | wanted
            else:
                wanted = {leaf: LeafCopy() for leaf in (*unfinished.leaves, *wanted)}
            where = where and unfinished.where and f"({unfinished.where}\n) OR ({where}\n)"
        state.copying = Copy(leaves=wanted, leaf_count=len(wanted), where=where)
        if leaves is None:
            state.incomplete = None
        self.copies[oid] = None
        if sweep:
            self.request_sweep(source, plan)

    def publishes_deletes(self, source: SourceTable) -> bool:
        return "delete" in source.published.operations and "delete" not in self._settings.skip_operations

    def request_sweep(
        self, source: SourceTable, plan: Plan, kind: Literal["keys", "values"] = "keys"
    ) -> None:
        # A topic that gets no deletes is meant to keep its keys.
        if plan.key and not plan.outbox and (kind == "values" or self.publishes_deletes(source)):
            state = self._renew(source.table.oid)
            state.incomplete = None if kind == "values" else state.incomplete
            state.sweep = "values" if state.sweep == "values" else kind
            self.sweeps[source.table.oid] = None

    def cancel(self, oid: int, why: str | None) -> None:
        state = self._renew(oid)
        if state.copying or state.sweep:
            state.incomplete = why
        state.copying = state.sweep = None
        self.copies.pop(oid, None)
        self.sweeps.pop(oid, None)

    def finish_copy(self, oid: int, overlap: Overlap) -> None:
        state = self.states[oid]
        state.copying, state.overlap = None, overlap
        self.overlaps[oid] = overlap
        del self.copies[oid]
        self._checkpoint.touch(oid)

    def finish_sweep(self, oid: int) -> None:
        self.states[oid].sweep = None
        del self.sweeps[oid]
        self._checkpoint.touch(oid)

    def pass_position(self, lsn: int) -> list[int]:
        """Gives the tables whose copy the stream has now left behind."""
        passed = [oid for oid, overlap in self.overlaps.items() if overlap.until <= lsn]
        for oid in passed:
            del self.overlaps[oid]
            self.states[oid].overlap = None
            self._checkpoint.touch(oid)
        for oid in [
            oid for oid, gone_at in self._leaving.items() if gone_at <= lsn and oid not in self.overlaps
        ]:
            del self._leaving[oid], self.states[oid]
            self._checkpoint.touch(oid)
        return passed

    def _renew(self, oid: int) -> TableState:
        self.requests[oid] += 1
        self.has_new_work = True
        self._checkpoint.touch(oid)
        return self.states[oid]


_DESCRIPTION = ("name", "topic", "key", "selection", "columns", "leaves")


def _state(source: SourceTable, plan: Plan) -> TableState:
    published = source.published
    listed = sorted(published.columns) if published.has_column_list else None
    return TableState(
        name=str(source.table),
        topic=plan.topic,
        key=source.table.key,
        selection=_digest(plan.topic, plan.key, published.row_filter, listed, sorted(published.operations)),
        columns=_digest(
            [(column.name, column.type.name, column.type.modifier) for column in source.table.columns]
        ),
        leaves={
            leaf.oid: LeafState(filenode=leaf.filenode, memberships=leaf.memberships)
            for leaf in published.leaves
        },
    )


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
