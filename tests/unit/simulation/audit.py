"""What must hold of each record that Kafka commits, judged against the model's own history."""

import json
import math
import re
from collections import Counter
from dataclasses import dataclass

from tests.unit.simulation.kafka import EVENTS, partition_of
from tests.unit.simulation.promises import Violation, require

_BRACKETED = "each transaction has one BEGIN and one END"
_OLD_EVENTS = "an event from before the slot comes once"
_PLACEHOLDER = "__debezium_unavailable_value"


@dataclass(frozen=True)
class Event:
    """A change, as the record that the topic is to get."""

    commit_lsn: int
    mark: tuple
    """The transaction, the op, the key, and the `n` of the new row."""


def _row(image):
    return image and (image["id"], image["n"], image["big"])


def _marks(change, has_key):
    old, new = change.old, change.new
    if change.kind == "T":
        return [] if has_key else [("t", None, None)]
    if old and new and (old[0] == new[0] or not has_key):
        return [("u", *new[:2])]
    return [*([("d", old[0], None)] if old else []), *([("c", *new[:2])] if new else [])]


class TableAudit:
    def __init__(self, heap, topic, rows):
        self.heap, self.topic = heap, topic
        self.is_damaged = False
        """Somebody else has written to its topic."""
        self.awaits_check = False
        """Nobody has asked for that to be repaired."""
        self.given_up_until = 0
        """The changes that commit before this position may be missing, since a request discarded them."""
        self._events, self._next, self._lsns = [], 0, {}
        self._held, self._folded = {}, 0
        self._states = [(0, {row[0]: row for row in rows})]

    @property
    def first_unpublished(self):
        return next(
            (each for each in self._events[self._next :] if each.commit_lsn >= self.given_up_until), None
        )

    @property
    def is_discarded(self):
        return self.given_up_until == math.inf

    def note_commit(self, transaction):
        rows = dict(self._states[-1][1])
        for change in (each for each in transaction.changes if self.heap in each.heaps):
            for mark in _marks(change, self.heap.has_key) if change.is_sent else ():
                self._events.append(Event(transaction.commit_lsn, (transaction.xid, *mark)))
            if change.kind == "T":
                rows.clear()
            if change.old:
                del rows[change.old[0]]
            if change.new:
                rows[change.new[0]] = change.new
        self._states.append((transaction.commit_lsn, rows))

    def take(self, partition, key, value):
        op, source, row = value["op"], value["source"], _row(value["after"])
        row_id = row[0] if row else (value["before"] or {}).get("id")
        facts = self.heap.name, op, row_id, row and row[1], source["lsn"]
        if key:
            require(source["lsn"] >= self._lsns.get(key, 0), "source.lsn never falls for a key", *facts)
            self._lsns[key] = source["lsn"]
        if source["txId"] is not None:
            self._take_change((source["txId"], op, row_id, row and row[1]))
        elif key and partition == partition_of(key, self.topic.partitions):
            self._take_landing(row_id, row, source["lsn"], facts)

    def _take_change(self, mark):
        """A keyless table's copy stands in for the changes that it saw, which only the fold can check."""
        due = self.first_unpublished
        for event in self._events[self._next :]:
            self._next += 1
            if event.mark == mark:
                return
            if event is due and self.heap.has_key:
                break
        raise Violation("each change comes once and in order", self.heap.name, mark, due)

    def _take_landing(self, row_id, row, lsn, facts):
        promise = "a copied row or swept key is as the table has it where it lands"
        waiting, last = self.first_unpublished, self._events[self._next - 1] if self._next else None
        require(
            not (waiting and waiting.commit_lsn < lsn) and not (last and last.commit_lsn >= lsn),
            promise,
            *facts,
        )
        rows = self._rows_at(lsn)
        require(rows.get(row_id) == row, promise, *facts, rows.get(row_id))

    def check_whole(self, lsn):
        """A value that was read again may be newer than its row, so those are left out."""
        fold, rows = (
            Counter(row[:2] for row in each) for each in (self._fold(), self._rows_at(lsn).values())
        )
        require(
            fold == rows, "a table is called whole only if it is", self.heap.name, fold - rows, rows - fold
        )

    def check_end(self):
        name, fold, rows = self.heap.name, Counter(self._fold()), Counter(self._rows_at(math.inf).values())
        require(fold == rows, "the topic ends equal to its table", name, fold - rows, rows - fold)
        require(
            all(at == partition_of(key, self.topic.partitions) for _, at, key, _ in self.topic.kept()),
            "each key lives in one partition",
            name,
        )
        if self.topic.firsts:
            latest = {key: value for _, _, key, value in self.topic.kept() if self._is_own(key)}
            ids = {row[0] for value in latest.values() if value and (row := _row(json.loads(value)["after"]))}
            require(ids == {row[0] for row in rows}, "a new consumer gets every row", name)
        waiting = self.heap.has_key and self.first_unpublished
        require(not waiting, "each change comes once and in order", name, waiting)

    def _is_own(self, key):
        return json.loads(key).get("table", self.heap.name) == self.heap.name

    def _rows_at(self, lsn):
        return next(rows for commit_lsn, rows in reversed(self._states) if commit_lsn < lsn)

    def _fold(self):
        """The rows that a consumer has."""
        records, self._folded = self.topic.records[self._folded :], len(self.topic.records)
        for _, key, value in records:
            if key is None:
                self._fold_keyless(json.loads(value))
            elif self._is_own(key):
                before = self._held.pop(key, None)
                if row := value and _row(json.loads(value)["after"]):
                    self._held[key] = (*row[:2], before[2]) if before and row[2] == _PLACEHOLDER else row
        return self._held.values()

    def _fold_keyless(self, value):
        """A row that comes twice, or a delete that finds none, leaves something that no table has."""
        before, after = _row(value["before"]), _row(value["after"])
        if value["op"] == "t":
            self._held.clear()
        if before and not self._held.pop(before, None):
            self._held[object()] = ("not there", *before)
        if after:
            self._held[object() if after in self._held else after] = after


class OutboxAudit(TableAudit):
    """An event is known by the `n` of its row. Only inserts are events, and they outlive their rows."""

    def __init__(self, heap, topic, rows):
        super().__init__(heap, topic, rows)
        self._from_before = {row[1]: False for row in rows}
        """Whether each row that is older than the slot has been published."""
        self._unsent = {}
        """The transaction of each event that has not been published."""
        self.copy_can_start_over = False
        """It does on a server that cannot scan a range, and then repeats those rows."""
        self.was_rewritten = False
        """Its first copy cannot then tell old rows from new ones, and repeats any."""
        self._streamed = set()

    def note_commit(self, transaction):
        for change in transaction.changes:
            if self.heap in change.heaps and change.kind == "I":
                self._events.append(Event(transaction.commit_lsn, (change.new[1],)))
                self._unsent[change.new[1]] = transaction.xid

    def owns(self, number):
        return number in self._from_before or any(each.mark == (number,) for each in self._events)

    def take_event(self, number):
        """Gives the position of its commit, or None for a row from before the slot."""
        if number in self._from_before:
            is_due = self.copy_can_start_over or self.was_rewritten or not self._from_before[number]
            require(is_due, _OLD_EVENTS, self.heap.name, number)
            self._from_before[number] = True
            return None
        if self.was_rewritten and (number in self._streamed or self._is_given_up(number)):
            self._unsent.pop(number, None)
            return None
        self._streamed.add(number)
        self._take_change((number,))
        del self._unsent[number]
        return self._events[self._next - 1].commit_lsn

    def _is_given_up(self, number):
        return any(each.mark == (number,) and each.commit_lsn < self.given_up_until for each in self._events)

    def check_whole(self, lsn):
        """Its topic is not meant to equal it."""

    def check_end(self):
        waiting = self.first_unpublished
        require(not waiting, "each change comes once and in order", self.heap.name, waiting)

    def check_lost_events(self, condition):
        """Reads the SQL as Python. The model's transaction ids do not wrap around."""
        text = re.sub(r"NOT xmin = ANY\('\{(.*?)\}'::xid\[\]\)", r"xmin not in [\1]", condition or "False")
        text = re.sub(r"age\('?(\w+)(?:'::xid)?\)", r"-\1", text).lower().replace("false", "False")
        unnamed = [number for number, xid in self._unsent.items() if not eval(text, {"xmin": xid})]
        require(not unnamed, "the operator is told of each lost event", self.heap.name, unnamed, condition)

    def check_old_events(self, rows):
        """`rows` are those that it still has, and that a first copy must therefore have found."""
        missing = [row[1] for row in rows if self._from_before.get(row[1]) is False]
        require(not missing, _OLD_EVENTS, self.heap.name, missing)


class Audit:
    def __init__(self, postgres, kafka, topics):
        """`topics` gives each table's, by the table's name."""
        self.tables = {}
        for heap in postgres.heaps.values():
            kind = OutboxAudit if heap.is_outbox else TableAudit
            self.tables[heap.name] = kind(heap, topics[heap.name], heap.rows(postgres.snapshot().sees))
        self._last_event_lsn = 0
        self.checkpoint = None
        """As Kafka has it."""
        self.refused = []
        self.requests_taken = 0
        self.seen = Counter()
        self._postgres, self._kafka, self._commits, self._boundary = postgres, kafka, 0, ("END", 0)

    def take(self, records, checkpoint, given_up):
        """One Kafka transaction. `given_up` are the tables whose history the daemon has reported lost."""
        self.follow_wal()
        self.checkpoint = checkpoint
        self._take_requests(checkpoint.pipeline_state)
        self.take_records(records)
        status, lsn = self._boundary
        require(status == "END" or lsn >= checkpoint.pipeline_state.position.lsn, _BRACKETED, lsn)
        self.seen["cut"] += checkpoint.pipeline_state.position.done is not None
        for table in self.tables.values():
            if not (state := checkpoint.tables.get(table.heap.oid)):
                continue
            pause = state.pause
            require(table.is_damaged or not state.difference, "no false difference is reported", state.name)
            self.seen["difference"] += bool(state.difference)
            if table.heap.oid in given_up:
                table.given_up_until = math.inf
                self.seen["given up"] += 1
            if table.is_discarded and not (pause and pause.discarded):
                position = checkpoint.pipeline_state.position
                table.given_up_until = position.commit_lsn + 1 if position.done else position.lsn
            position = pause.position if pause else checkpoint.pipeline_state.position
            if state.whole_from and not (position.done or table.is_damaged):
                table.check_whole(position.lsn)
            self.seen[pause and pause.cause] += 1
            self.seen["catching up"] += bool(pause and pause.catching_up)

    def take_records(self, records):
        for topic, partition, key, value in records:
            if topic == "shop.transaction":
                self._take_boundary(json.loads(value))
            elif topic == EVENTS:
                self._take_event(int(value.removeprefix(b"big ").rstrip(b".")))
            elif value:
                envelope = json.loads(value)
                self.tables[envelope["source"]["table"]].take(partition, key, envelope)
                self.seen[envelope["op"] + "*" * (envelope["source"]["txId"] is None)] += 1

    def follow_wal(self):
        for transaction in self._postgres.commits[self._commits :]:
            self._commits += 1
            for table in self.tables.values():
                table.note_commit(transaction)

    def check_confirmation(self, lsn):
        promise, stored = "the slot is not confirmed past anything unpublished", self.checkpoint
        require(stored and lsn <= stored.pipeline_state.position.lsn, promise, lsn)
        for table in self.tables.values():
            state, waiting = stored.tables.get(table.heap.oid), table.first_unpublished
            pause = state and state.pause
            require(not pause or pause.discarded or lsn <= pause.position.lsn, promise, table.heap.name, lsn)
            if table.heap.has_key and waiting:
                require(lsn <= waiting.commit_lsn, promise, table.heap.name, lsn, waiting)

    def _take_requests(self, pipeline_state):
        taken = pipeline_state.next_request("requests")
        for offset in range(self.requests_taken, taken):
            request = self._kafka.requests[offset]
            topic = self.tables[request.tables[0].removeprefix("public.")].topic
            if offset in pipeline_state.refusals:
                self.refused.append(request)
            elif request.action == "discard":
                for table in (each for each in self.tables.values() if each.topic is topic):
                    table.given_up_until = math.inf
        self.requests_taken = taken

    def _take_event(self, number):
        owners = [each for each in self.tables.values() if each.heap.is_outbox and each.owns(number)]
        require(owners, "an event is a committed insert", number)
        lsn = owners[0].take_event(number)
        self.seen["event" if lsn else "old event"] += 1
        if lsn:
            require(lsn >= self._last_event_lsn, "outboxes that share a topic keep commit order", number, lsn)
            self._last_event_lsn = lsn

    def _take_boundary(self, value):
        status, lsn = value["status"], int(value["id"].split(":")[1])
        was, last_lsn = self._boundary
        follows = lsn == last_lsn if status == "END" else lsn > last_lsn
        require(status != was and follows, _BRACKETED, value, self._boundary)
        self._boundary = status, lsn
