"""Runs of small transactions, whole and damaged, which the kernel begins and ends by itself."""

import ctypes
import json
import random
import struct
from collections import Counter

from tests.support import wire
from tests.support.streamed import xlog_data
from walferry.protocol import ProtocolError
from walferry.protocol.boundaries import PAYLOAD
from walferry.records import Incomplete, parse_begin, parse_commit

_SETTINGS = [{}, {"consumer_metadata": "true"}, {"transaction_records": "true"}, {"compat": "debezium"}]
_CLOCKS = ("ts_ms", "ts_us", "ts_ns")


def fuzz_transactions(seed, cases):
    """Going on by itself, the encoder must give what it gives when it is told of each Begin and Commit."""
    dice, outcomes = random.Random(seed), Counter()
    pairs = [[wire.encoder(defers=True, **settings) for _ in range(2)] for settings in _SETTINGS]
    for _ in range(cases):
        frames = [_damaged(frame, dice) for frame in _history(dice)]
        alone, told = dice.choice(pairs)
        *result, crossings = _run(alone, frames, goes_on=True)
        assert result == [*_run(told, frames, goes_on=False)][:-1], frames
        outcomes["refused" if result[0] is None else "went on" if crossings else "stopped"] += 1
    return outcomes


def _history(dice):
    lsn = 1000
    for xid in range(1, dice.randrange(2, 6)):
        micros = dice.randrange(10**15)
        yield xlog_data(struct.pack("!cQqI", b"B", lsn + 50, micros, xid))
        for number in range(dice.randrange(4)):
            where = {"lsn": lsn + dice.randrange(3), "oid": dice.choice([1] * 9 + [2])}
            value = dice.choice(["text"] * 9 + [wire.UNCHANGED, b"\xff"])
            yield dice.choice([wire.insert, wire.update])(number, value, **where)
        yield xlog_data(struct.pack("!cxQQq", b"C", lsn + 50, lsn + 60, micros))
        if dice.random() < 0.1:
            yield struct.pack("!cQq?", b"k", lsn + 60, 0, False)
        lsn += 100


def _damaged(frame, dice):
    data, place = bytes(frame), dice.randrange(1, len(frame))
    if dice.random() < 0.02:
        return dice.choice([data[:place], data + b"\0", data[:place] + dice.randbytes(1) + data[place + 1 :]])
    return data


def _run(encoder, frames, *, goes_on):
    """Gives what is published, the transactions that ended, and how many the kernel ended."""
    exact = [(ctypes.c_char * len(each)).from_buffer_copy(each) for each in frames]  # with no room to spare
    out, ended, crossings, index = [], [], 0, 0
    encoder.resume()
    encoder.begin(0, 0, 0)
    encoder.commit(0)
    latest = (0, 0)
    try:
        while index < len(frames):
            if goes_on:
                crossed, rows = encoder.transactions(exact, index, out)
                ended, crossings, end = ended + crossed, crossings + len(crossed), rows.stop
                latest = _begun(exact[rows.start - 1]) if crossed else latest
            else:
                end = encoder.rows(exact, index, out)
            if end == index and frames[index][PAYLOAD:].startswith(b"B"):
                commit_lsn, micros, xid = parse_begin(exact[index])
                encoder.begin(xid, commit_lsn, micros)
                latest = _begun(exact[index])
            elif end == index and frames[index][PAYLOAD:].startswith(b"C"):
                out += encoder.commit(parse_commit(exact[index])[0])
                ended.append(latest)
            index = max(end, index + 1)
    except ProtocolError:
        return None, None, crossings
    return [_without_clocks(each) for each in out], ended, crossings


def _begun(frame):
    commit_lsn, micros, _ = parse_begin(frame)
    return commit_lsn, float(micros) / 1e6


def _without_clocks(item):
    if isinstance(item, Incomplete):
        return item.xid, item.progress
    topic, key, value, headers = item
    fields = json.loads(value or b"{}")
    return topic, key, {name: each for name, each in fields.items() if name not in _CLOCKS}, headers
