"""Buckets keep each key's last digest on either side, however little memory they have."""

import random
import sqlite3
from contextlib import closing

import pytest

from walferry.compare.buckets import TABLE, TOPIC, Buckets


@pytest.mark.parametrize("memory_bytes", [100, 300, 20_000, 10_000_000])
def test_each_key_comes_out_once_with_its_last_digests(memory_bytes):
    chance, expected = random.Random(memory_bytes), ({}, {})
    with closing(sqlite3.connect("")) as db:
        buckets = Buckets(db, memory_bytes)
        for _ in range(200):
            side = chance.choice([TOPIC, TABLE])
            keys = [b"%d" % chance.randrange(3000) for _ in range(30)]
            digests = [chance.choice([None, chance.getrandbits(64) - 2**63]) for _ in keys]
            buckets.add(side, keys, digests)
            expected[side].update(zip(keys, digests, strict=True))
        taken = list(buckets.take())
        assert db.execute("SELECT count(*) FROM piece").fetchone() == (0,)

    for side in (TOPIC, TABLE):
        assert sorted((item for each in taken for item in each[side].items()), key=str) == sorted(
            expected[side].items(), key=str
        )
    assert sum(len(topic | table) for topic, table in taken) == len(expected[TOPIC] | expected[TABLE])
    assert max(len(topic) + len(table) for topic, table in taken) * 16 <= memory_bytes
