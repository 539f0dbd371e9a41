"""A model of the server's side of a stream: the frames that pgoutput sends, and what the slot is told."""

import struct
from collections import deque

from tests.support import wire
from walferry.pipeline.stream.position import StreamPosition
from walferry.pipeline.stream.slots import OpenSlot


def _frame(lsn, payload, sent=0):
    return struct.pack("!cQQq", b"w", lsn, lsn, sent) + payload


def _relation(heap):
    columns = b"".join(
        struct.pack("!B", name == b"id" or not heap.has_key) + name + struct.pack("!xIi", type_oid, -1)
        for name, type_oid in ((b"id", 23), (b"n", 23), (b"big", 25))
    )
    names = b"public\0" + heap.name.encode() + (b"\0d" if heap.has_key else b"\0f")
    return _frame(0, struct.pack("!cI", b"R", heap.oid) + names + struct.pack("!H", 3) + columns)


def _change(change):
    heap, old, new, kind = change.heaps[0], change.old, change.new, change.kind.encode()
    if kind == b"T":
        oids = [each.oid for each in change.heaps]
        return _frame(change.lsn, struct.pack(f"!cIx{len(oids)}I", kind, len(oids), *oids))
    if not heap.has_key:
        return wire.frame(kind, new=new, old=old, lsn=change.lsn, oid=heap.oid)
    key = (old[0], None, None) if old and not (new and new[0] == old[0]) else None
    if old and new and old[2] == new[2]:
        new = (*new[:2], wire.UNCHANGED)
    return wire.frame(kind, new=new, key=key, lsn=change.lsn, oid=heap.oid)


class Sender:
    """Stands in for `WalReceiver`. Frames arrive in pieces of any size."""

    def __init__(self, world, start_lsn):
        self.confirmable = 0
        self.is_finished = self.is_in_backlog = False
        self._world, self._unsent, self._inbox, self._described = world, deque(), deque(), set()
        self._announced, start_lsn = 0, max(start_lsn, world.postgres.slot_lsn)
        self._next = sum(each.commit_lsn < start_lsn for each in world.postgres.commits)

    @property
    def has_frames(self):
        return bool(self._inbox)

    def take(self):
        return self._inbox.popleft() if self._inbox else []

    def finish(self):
        self.is_finished = True

    def send(self, count):
        postgres = self._world.postgres
        while len(self._unsent) < count and self._next < len(postgres.commits):
            self._decode(transaction := postgres.commits[self._next])
            self._next += 1
            if self._world.random.random() < 0.2:
                self._announce(transaction.end_lsn)
        if not self._unsent and self._announced < postgres.flushed:
            self._announce(postgres.flushed)
        if frames := [memoryview(self._unsent.popleft()) for _ in range(min(count, len(self._unsent)))]:
            self._inbox.append(frames)

    def _announce(self, lsn):
        self._announced = lsn
        self._unsent.append(struct.pack("!cQq?", b"k", lsn, 0, False))

    def _decode(self, transaction):
        self._described -= transaction.invalidates
        changes = [change for change in transaction.changes if change.is_sent]
        if not changes and self._world.scenario.has_ranges:  # an old server sends empty ones too
            return
        lsn, micros = transaction.commit_lsn, int(transaction.commit_time * 1e6)
        self._unsent.append(_frame(lsn, struct.pack("!cQqI", b"B", lsn, micros, transaction.xid)))
        for change in changes:
            self._unsent += [_relation(heap) for heap in change.heaps if heap not in self._described]
            self._described.update(change.heaps)
            self._unsent.append(_change(change))
        commit = struct.pack("!cxQQq", b"C", lsn, transaction.end_lsn, micros)
        self._unsent.append(_frame(transaction.end_lsn, commit, int(self._world.clock.now * 1e6)))


class Slots:
    """Stands in for `SlotConnections`."""

    def __init__(self, world):
        self.senders = []
        self._world, self._main_sender = world, None

    @property
    def reported_lsn(self):
        return self._main_sender.confirmable if self._main_sender else 0

    def open_slot(self, position, witnessed):
        slot = self._open(position, witnessed)
        self._main_sender = slot.receiver
        return slot

    def open_copy(self, position, witnessed):
        if not self._world.scenario.has_room:
            return None
        self._world.replays += 1
        return self._open(position, witnessed)

    def idle_receiver(self):
        return Sender(self._world, 0)

    def _open(self, stored, witnessed):
        position = StreamPosition(stored, self._world.postgres.slot_lsn, same_publications=witnessed)
        sender = Sender(self._world, position.start_lsn)
        self.senders = [*(each for each in self.senders if not each.is_finished), sender]
        return OpenSlot(sender, position)
