"""Steps that the consumer's tests share."""

from tests.support.replica import Replica
from tests.support.waiting import wait_until
from walferry.consumer import Consumer


def consumer_of(pipeline, *tables, **options):
    return Consumer(pipeline.name, pipeline.kafka.bootstrap, tables=tables, **options)


def await_carried(pipeline, *tables):
    """Until the checkpoint has these tables, and the pipeline has published all that there is."""

    def is_carried():
        stored = {
            record.raw_key: record.raw_value
            for record in pipeline.kafka.read(f"{pipeline.name}.walferry-state")
        }
        return all(
            any(f'"public.{name}"'.encode() in (value or b"") for value in stored.values()) for name in tables
        )

    wait_until(is_carried, f"the pipeline to carry {tables}")
    pipeline.drain()


class Follower(Replica):
    """Each `catch_up` is a new consumer, which resumes from the place of the one before."""

    def __init__(self, pipeline, *tables):
        super().__init__()
        self.pipeline, self.names, self.place = pipeline, tables, None

    def catch_up(self):
        with consumer_of(self.pipeline, *self.names, place=self.place) as consumer:
            for batch in consumer.batches(until_caught_up=True):
                self.apply(batch)
            self.place, self.progress = consumer.place, consumer.progress
        return self

    def await_equal(self, table):
        """The pipeline notices a migration only at its next look at the catalog."""

        def is_equal():
            self.pipeline.drain()
            names = [each.name for each in self.catch_up().tables.values()]
            expected = sorted(self.pipeline.db.rows(f"TABLE {table}"), key=repr)
            return names.count(table) == 1 and self.rows(table) == expected and self.progress.consistent

        wait_until(is_equal, f"the replica of {table} to equal it", 20)
