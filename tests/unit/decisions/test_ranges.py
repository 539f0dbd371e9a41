"""Which tuple ids a copy reads next, and how much it may have in hand."""

import random
import time
from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from walferry.pipeline.backfill.chunks import Allowance
from walferry.postgres.scanning import UNKNOWN_END, ChunkSizer, first_gap, merged
from walferry.replication.copying import TIDS_IN_A_PAGE as PAGE

MEGABYTE = 1 << 20


def test_merged_ranges_and_their_first_gap_agree_with_sets_of_numbers():
    dice = random.Random(1)
    for _ in range(500):
        ranges = [tuple(sorted(dice.choices(range(20), k=2))) for _ in range(dice.randrange(5))]
        covered, end = {tid for each in ranges for tid in range(*each)}, dice.randrange(22)
        bounds = [bound for each in merged(ranges) for bound in each]
        assert {tid for each in merged(ranges) for tid in range(*each)} == covered
        assert bounds == sorted(set(bounds))
        gap, uncovered = first_gap(ranges, end), [tid for tid in range(end) if tid not in covered]
        assert list(gap) == [tid for number, tid in enumerate(uncovered) if tid == uncovered[0] + number]


def test_a_chunk_starts_in_the_middle_of_a_page_and_stays_within_its_gap():
    assert ChunkSizer(MEGABYTE).limits(range(PAGE + 7, UNKNOWN_END)).tids == range(PAGE + 7, 9 * PAGE)
    assert ChunkSizer(MEGABYTE).limits(range(5, 9)).tids == range(5, 9)


def test_after_rows_larger_than_the_budget_a_chunk_has_one_row_of_one_page():
    sizer = ChunkSizer(MEGABYTE)
    sizer.learn(range(2), rows=2, size=78 * MEGABYTE, seconds=0.01)
    limits = sizer.limits(range(UNKNOWN_END))
    assert (limits.tids, limits.rows, limits.size) == (range(PAGE), 1, MEGABYTE)


def test_chunks_grow_over_empty_pages_but_not_without_limit():
    sizer, pages = ChunkSizer(MEGABYTE), []
    for _ in range(5):
        tids = sizer.limits(range(UNKNOWN_END)).tids
        pages.append(len(tids) // PAGE)
        sizer.learn(tids, rows=0, size=0, seconds=0.001)
    assert pages == [8, 64, 512, 1024, 1024]


def test_a_slow_chunk_makes_the_next_one_smaller():
    sizer = ChunkSizer(MEGABYTE)
    sizer.learn(range(8 * PAGE), rows=8, size=800, seconds=0.8)
    assert sizer.limits(range(UNKNOWN_END)).tids == range(2 * PAGE)


@pytest.mark.parametrize("workers", [1, 2, 16])
def test_a_chunk_counts_with_its_whole_budget_until_it_has_been_read(workers):
    allowance, jobs = Allowance(workers, rows_per_second=0, clock=time), []
    while allowance.has_room(jobs):
        jobs.append(Future())
    assert workers < len(jobs) <= 20 * MEGABYTE // allowance.chunk_bytes
    jobs[0].set_result(SimpleNamespace(chunk=SimpleNamespace(size=0)))
    assert allowance.has_room(jobs)


def test_chunks_shrink_while_they_land_slowly_and_grow_back_but_never_beyond_their_share_of_memory():
    allowance = Allowance(2, rows_per_second=0, clock=time)
    largest, seconds_for_each_byte = allowance.chunk_bytes, 0.2 / allowance.chunk_bytes
    for _ in range(50):
        allowance.note_landing(allowance.chunk_bytes * seconds_for_each_byte)
    assert 0.03 < allowance.chunk_bytes * seconds_for_each_byte < 0.045

    for _ in range(100):
        allowance.note_landing(0.001)
    assert allowance.chunk_bytes == largest
