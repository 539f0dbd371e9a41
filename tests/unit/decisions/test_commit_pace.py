"""When changes may still join a transaction whose commit is due."""

import pytest

from walferry.kafka.commit_pace import CommitPace


def commit(pace, round_trip, *, lasting=0.0, missed=False):
    pace.note_begin(100)
    pace.note_round_trip(round_trip)
    pace.note_commit(100 + lasting, 101, missed=missed)


@pytest.mark.parametrize(
    ("round_trip", "lasting", "joins"), [(0.02, 0.001, True), (0.02, 0.5, False), (0.001, 0.001, False)]
)
def test_changes_join_only_brief_transactions_to_a_distant_kafka(round_trip, lasting, joins):
    pace = CommitPace()
    assert not pace.lets_changes_join
    commit(pace, round_trip, lasting=lasting)
    assert pace.lets_changes_join == joins


def test_one_slow_commit_does_not_make_kafka_seem_far():
    pace = CommitPace()
    commit(pace, 0.001)
    commit(pace, 3)
    assert (pace.round_trip_seconds, pace.lets_changes_join) == (0.001, False)


def test_after_a_change_went_to_another_partition_none_joins_for_a_hundred_commits():
    pace, joins = CommitPace(), []
    commit(pace, 0.02, missed=True)
    for _ in range(101):
        joins.append(pace.lets_changes_join)
        commit(pace, 0.02)
    assert joins == [False] * 100 + [True]
