"""AsyncConsumer gives what Consumer gives, however often it is cancelled."""

import asyncio
import random
import threading

import pytest

from tests.support.memory_cluster import MemoryCluster, table
from tests.support.wire import insert
from walferry.consumer import AsyncConsumer, Change, Rebuild, SetupError, Stopped, async_client, client

EXPECTED = [[(number, str(each)) for each in range(number % 7 + 1)] for number in range(30)]


@pytest.fixture
def cluster(monkeypatch):
    cluster = MemoryCluster()
    monkeypatch.setattr(client, "KafkaCluster", cluster.connect)
    monkeypatch.setattr(async_client, "_PIECE_EVENTS", 2)
    cluster.carry(table())
    for rows in EXPECTED:
        cluster.transact(*(insert(*row) for row in rows))
    return cluster


def consumer_of(**options):
    return AsyncConsumer("shop", "unused:9092", **options)


async def rows_of(events):
    return [event.values async for event in events if isinstance(event, Change)]


async def cancel_after(turns, work):
    task = asyncio.ensure_future(work)
    for _ in range(turns):
        await asyncio.sleep(0.0001)
    task.cancel()
    await asyncio.wait([task])
    return task


def test_transactions_and_batches_come_whole_with_their_positions_and_progress(cluster):
    async def main():
        async with consumer_of() as consumer:
            found = [
                (each.lsn, await rows_of(each)) async for each in consumer.transactions(until_caught_up=True)
            ]
            assert found == list(zip(range(1000, 1300, 10), EXPECTED, strict=True))
            assert consumer.progress.caught_up
            assert consumer.progress.consistent
        async with consumer_of() as consumer:
            batches = [await rows_of(each) async for each in consumer.batches(20, until_caught_up=True)]
            assert len(batches) > 3
            assert [row for rows in batches for row in rows] == [row for rows in EXPECTED for row in rows]
            assert str(consumer.tables[1]) == "public.t"

    asyncio.run(main())


@pytest.mark.parametrize("reopens", [False, True], ids=["the same consumer", "a new one from its place"])
@pytest.mark.parametrize("seed", range(3))
def test_a_loop_that_is_cancelled_again_and_again_gets_each_transaction_once(cluster, seed, reopens):
    chance, finished, cancellations = random.Random(seed), [], []

    async def follow(consumer):
        async for transaction in consumer.transactions(until_caught_up=True):
            finished.append(await rows_of(transaction))

    async def main():
        consumer = consumer_of()
        while (
            await cancel_after(chance.randrange(4 + len(cancellations) // 9), follow(consumer))
        ).cancelled():
            cancellations.append(len(finished))
            if reopens:
                await consumer.close()
                consumer = consumer_of(place=consumer.place)
        await consumer.close()

    asyncio.run(main())
    assert cancellations
    assert finished == EXPECTED


def test_an_iterator_goes_on_after_a_timeout_and_the_event_loop_runs_while_kafka_is_slow(cluster):
    answers = threading.Event()
    cluster.meanwhile = lambda: answers.wait(30)

    async def main():
        async with consumer_of() as consumer:
            transactions = consumer.transactions()
            for _ in range(2):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(anext(transactions), 0.01)
            answers.set()
            assert await rows_of(await anext(transactions)) == EXPECTED[0]

    asyncio.run(main())


def test_a_half_read_transaction_comes_again_with_the_rebuild_that_was_asked_for(cluster):
    async def main():
        async with consumer_of() as consumer:
            transactions = consumer.transactions()
            await rows_of(await anext(transactions))
            place = consumer.place
            half_read = await anext(transactions)
            await anext(half_read)
            await consumer.rebuild(1, "asked")
            assert consumer.place == place
            again = [event async for event in await anext(consumer.transactions())]
            assert [event.values for event in again[:2]] == EXPECTED[1]
            assert isinstance(again[2], Rebuild)
            with pytest.raises(RuntimeError, match="gone past"):
                await anext(half_read)

    asyncio.run(main())


def test_stop_inside_a_transaction_keeps_the_place_before_it(cluster):
    cluster.transact(*(insert(key, "large") for key in range(500)))

    async def main():
        async with consumer_of() as consumer:
            async for transaction in consumer.transactions():
                if transaction.lsn == 1300:
                    consumer.stop()
                    with pytest.raises(Stopped):
                        await rows_of(transaction)
        async with consumer_of(place=consumer.place) as consumer:
            assert len(await rows_of(await anext(consumer.transactions()))) == 500

    asyncio.run(main())


def test_an_error_reaches_the_task_and_a_closed_consumer_says_so(cluster):
    async def main():
        async with consumer_of(tables=["absent"]) as consumer:
            with pytest.raises(SetupError, match="matches no table"):
                await anext(consumer.batches())
        with pytest.raises(RuntimeError, match="closed"):
            await anext(consumer.batches())

    asyncio.run(main())


def test_a_close_by_another_task_ends_the_loop_and_does_not_cancel_its_task(cluster):
    asked, answers = threading.Event(), threading.Event()
    cluster.meanwhile = lambda: (asked.set(), answers.wait(30))

    async def main():
        consumer = consumer_of()
        reading = asyncio.ensure_future(anext(consumer.transactions(), "ended"))
        await asyncio.to_thread(asked.wait, 30)
        closing = asyncio.ensure_future(consumer.close())
        await asyncio.wait([reading])
        answers.set()
        await closing
        assert reading.result() == "ended"

    asyncio.run(main())


def test_other_tables_go_on_past_a_pause_also_after_a_half_read_batch(cluster):
    cluster.carry(table("public.b", oid=2))
    cluster.mark(2, paused_at=cluster.lsn)
    cluster.transact(insert(99, "later"))

    async def main():
        async with consumer_of() as consumer:
            consumer.pass_pauses()
            await anext(consumer.batches())
            assert (await rows_of(await anext(consumer.batches())))[-1] == (99, "later")
            assert set(consumer.progress.passed_ids) == {2}

    asyncio.run(main())
