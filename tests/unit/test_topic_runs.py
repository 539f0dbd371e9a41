"""Records that are gathered by topic leave once each, in order, and within a bound on memory."""

import random

from walferry.kafka.topic_runs import TopicRuns


def record(topic, number, size=830):
    """It counts for 1,000 bytes unless it is given another size."""
    return topic, None, b"%0*d" % (size, number), None


def test_each_topic_keeps_its_order_and_no_more_waits_than_there_is_room_for():
    dice, runs = random.Random(0), TopicRuns(all_bytes=50_000, run_bytes=10_000)
    given, sent = [], []
    for _ in range(300):
        more = [
            record(f"t{int(dice.paretovariate(0.5)) % 30}", len(given) + n) for n in range(dice.randrange(9))
        ]
        given += more
        sent += runs.add(more)
        assert len(given) - sum(map(len, sent)) <= 50
    sent += runs.take_all()

    assert all(len({each[0] for each in run}) == 1 for run in sent)
    by_topic = sorted((each for run in sent for each in run), key=lambda each: each[0])
    assert by_topic == sorted(given, key=lambda each: each[0])
    assert not list(runs.take_all())


def test_topics_that_take_turns_are_gathered_and_a_long_run_does_not_wait():
    runs = TopicRuns(all_bytes=50_000, run_bytes=10_000)
    assert runs.add([record(topic, number) for number in range(3) for topic in "ab"]) == []
    assert runs.add([large := record("c", 0, size=10_000)]) == [[large]]
    assert list(runs.take_all()) == [[record(topic, number) for number in range(3)] for topic in "ab"]
