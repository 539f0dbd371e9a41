"""Publishing each table's definition for consumers, if CONSUMER_METADATA asks for that."""

from walferry.pipeline.core.batch import Batch
from walferry.records import Plan
from walferry.records.plans.metadata import ConsumerMetadata
from walferry.state.checkpoint import PipelineState


class SchemaTopic:
    """A definition joins the batch before the first record that uses it."""

    def __init__(
        self,
        metadata: ConsumerMetadata | None,
        pipeline_state: PipelineState,
        batch: Batch,
        pipeline: str = "",
    ) -> None:
        self._metadata, self._pipeline_state, self._batch = metadata, pipeline_state, batch
        if metadata:
            metadata.epoch.number, metadata.pipeline = pipeline_state.epoch, pipeline
        if not pipeline_state.schema_topic:
            # The part of a transaction that is published already has no headers.
            position = pipeline_state.position
            pipeline_state.headers_from = position.commit_lsn + 1 if position.done else position.lsn
        pipeline_state.schema_topic = metadata.topic if metadata else None

    def define(self, plan: Plan, lsn: int, *, past: bool = False) -> None:
        if self._metadata:
            self._metadata.headers_from = (
                self._pipeline_state.headers_from
            )  # a new pipeline learns it from its slot
            self._batch.add(self._metadata.definition(plan, lsn, past=past))

    def drop(self, oid: int, lsn: int) -> None:
        if self._metadata:
            self._batch.add(self._metadata.dropped(oid, lsn))
