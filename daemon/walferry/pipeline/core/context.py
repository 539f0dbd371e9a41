"""What all the parts of the loop share."""

from dataclasses import dataclass
from typing import Self

from walferry.clock import Clock
from walferry.kafka.publisher import Publisher
from walferry.pipeline.core.batch import Batch
from walferry.pipeline.core.faults import Retries, TableFaults
from walferry.pipeline.core.table_store import TableStore
from walferry.settings import Settings
from walferry.state.checkpoint import Checkpoint, PipelineState


@dataclass(frozen=True)
class Context:
    """One attempt's state: its checkpoint, its tables and its open Kafka transaction.

    Only the loop's thread may use it, so it is never given to a worker.
    """

    settings: Settings
    clock: Clock
    publisher: Publisher
    checkpoint: Checkpoint
    store: TableStore
    faults: TableFaults
    batch: Batch

    @classmethod
    def create(
        cls, settings: Settings, clock: Clock, publisher: Publisher, checkpoint: Checkpoint, retries: Retries
    ) -> Self:
        store = TableStore(checkpoint)
        faults = TableFaults(settings, clock, store, checkpoint.pipeline_state, retries)
        batch = Batch(publisher, checkpoint.pipeline_state, clock)
        return cls(settings, clock, publisher, checkpoint, store, faults, batch)

    @property
    def pipeline_state(self) -> PipelineState:
        return self.checkpoint.pipeline_state
