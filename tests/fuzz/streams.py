"""Random streams of protocol 2, whole and damaged, for the code that puts large transactions together."""

import ctypes
import random
import struct
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from tests.support.streamed import meaning, reassembled, xlog_data
from walferry.pipeline.stream.large_transactions import LargeTransactions, NeedsProtocol1
from walferry.protocol import ProtocolError
from walferry.protocol.boundaries import PAYLOAD
from walferry.records import pack_frames, unpack_frames


class TrustingChecks:
    """Stands in for a server that has nothing to add to the stream."""

    def check_rollback(self, first_lsn):
        pass

    def check_commit(self, subxids):
        pass


@dataclass
class _Transaction:
    xid: int
    savepoints: list = field(default_factory=list)
    """The xid of each open subtransaction, and how many frames came before it."""
    kept: list = field(default_factory=list)
    """Each frame that no rollback has undone, as protocol 1 has it, with its subtransaction."""
    described: set = field(default_factory=set)


class History:
    """Interleaved transactions with savepoints, as the frames of both protocols."""

    def __init__(self, dice):
        self.protocol_1, self.protocol_2 = [], []
        self._dice, self._open, self._lsn = dice, [], 0
        self._xid = dice.choice([1000, 2**32 - 5])
        for _ in range(dice.randrange(40)):
            if not self._open or dice.random() < 0.1:
                self._open.append(_Transaction(self._next_xid()))
                self._block(self._open[-1], is_first=True)
            steps = [self._block] * 4 + [self._roll_back, self._roll_back, self._commit, self._abort]
            dice.choice(steps)(dice.choice(self._open))

    def _next_xid(self):
        self._xid = (self._xid + 1) % 2**32
        return self._xid

    def _send(self, layout, *values):
        self.protocol_2.append(xlog_data(struct.pack(layout, *values)))

    def _block(self, transaction, is_first=False):
        dice, savepoints = self._dice, transaction.savepoints
        self._send("!cI?", b"S", transaction.xid, is_first)
        for _ in range(dice.randrange(8)):
            if dice.random() < 0.3:
                savepoints.append((self._next_xid(), len(transaction.kept)))
            elif savepoints and dice.random() < 0.2:
                savepoints.pop()
            elif dice.random() < 0.1:
                keepalive = memoryview(struct.pack("!cQq?", b"k", self._lsn, 0, False))
                self.protocol_1.append(keepalive)
                self.protocol_2.append(keepalive)
            else:
                oid = dice.randrange(3).to_bytes(4)
                if oid not in transaction.described:
                    transaction.described.add(oid)
                    self._change(transaction, b"R", oid)
                self._change(transaction, dice.choice([b"I", b"U", b"D"]), oid + dice.randbytes(9))
        self._send("c", b"E")

    def _change(self, transaction, kind, body):
        self._lsn += self._dice.randrange(2)
        xid = transaction.savepoints[-1][0] if transaction.savepoints else transaction.xid
        transaction.kept.append((xid, xlog_data(kind + body, self._lsn)))
        self.protocol_2.append(xlog_data(kind + struct.pack("!I", xid) + body, self._lsn))

    def _roll_back(self, transaction):
        """The server names only the subtransactions of which it has streamed something."""
        if not transaction.savepoints:
            return
        _, count = transaction.savepoints.pop()
        undone = list({xid for xid, _ in transaction.kept[count:]})
        del transaction.kept[count:]
        self._dice.shuffle(undone)
        for subxid in undone:
            self._send("!cII", b"A", transaction.xid, subxid)
            transaction.described.clear()

    def _abort(self, transaction):
        self._open.remove(transaction)
        self._send("!cII", b"A", transaction.xid, transaction.xid)

    def _commit(self, transaction):
        self._open.remove(transaction)
        lsn, xid, micros = self._lsn, transaction.xid, self._dice.randrange(10**15)
        self._send("!cIxQQq", b"c", xid, lsn, lsn + 1, micros)
        if transaction.kept:
            self.protocol_1.append(xlog_data(struct.pack("!cQqI", b"B", lsn, micros, xid)))
            self.protocol_1 += [frame for _, frame in transaction.kept]
            self.protocol_1.append(xlog_data(struct.pack("!cxQQq", b"C", lsn, lsn + 1, micros)))


def fuzz_streams(seed, cases):
    """A whole stream must come out as protocol 1's. A damaged one may also be refused, with a reason."""
    dice, outcomes = random.Random(seed), Counter()
    for _ in range(cases):
        history = History(dice)
        assert meaning(_run(history.protocol_2, dice)) == meaning(history.protocol_1)
        try:
            _run([each for frame in history.protocol_2 for each in _damaged(frame, dice)], dice)
            outcomes["passed"] += 1
        except (ProtocolError, NeedsProtocol1) as refusal:
            outcomes[type(refusal).__name__] += 1
        _pack_damaged(history.protocol_2, dice)
    return outcomes


def _pack_damaged(frames, dice):
    """The kernel packs whatever the server sends, and unpacks whatever the disk returns."""
    whole = [bytes(frame) for frame in frames if len(frame) >= PAYLOAD + 5]
    for start in dice.sample(range(len(whole)), min(3, len(whole))):
        some = [each[: dice.choice([None, None, dice.randrange(len(each))])] for each in whole[start:][:4]]
        exact = [(ctypes.c_char * len(each)).from_buffer_copy(each) for each in some]  # with no room to spare
        try:
            end, _, packed = pack_frames(exact, 0)
        except ProtocolError:
            continue
        assert unpack_frames(packed) == [each[: PAYLOAD + 1] + each[PAYLOAD + 5 :] for each in some[:end]]
        place = dice.randrange(len(packed))
        for damaged in (packed[:place], packed[:place] + dice.randbytes(1) + packed[place + 1 :]):
            with suppress(ProtocolError):
                assert sum(len(frame) + 4 for frame in unpack_frames(damaged)) == len(damaged)


def _run(frames, dice):
    large = LargeTransactions(TrustingChecks(), None, keeps_empty=False)
    return reassembled(large, frames, step=dice.choice([1, 3, 1000]))


def _damaged(frame, dice):
    if dice.random() < 0.97:
        return [frame]
    data, place = bytes(frame), dice.randrange(len(frame) // 2, len(frame))
    changed = data[:place] + dice.choice([dice.randbytes(1), b"S", b"c", b"A", b"M"]) + data[place + 1 :]
    choices = [[], [data, data], [data[:place]], [data + b"\0"], [changed]]
    return [memoryview(each) for each in dice.choice(choices)]
