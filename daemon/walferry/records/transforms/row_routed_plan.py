"""The plan of a table whose rows choose their topics. Its records are events, as an outbox's are."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from walferry.errors import SetupError, UnpublishableError
from walferry.records._kernel import Stamp, Variant
from walferry.records.formats.framing import Fillable
from walferry.records.formats.serializing import TemplateField
from walferry.records.plans.outbox import Text
from walferry.records.plans.plan import Plan, PlanKind, Record
from walferry.records.plans.topics import event_topic_fault
from walferry.records.transforms import binding, chain, keys
from walferry.records.transforms.drafts import Drafts
from walferry.records.transforms.parts import Cell

_REMEMBERED_TEMPLATES = 4096


class RowRoutedPlan(Plan):
    kind = PlanKind.OUTBOX
    incomparable = "WALFERRY_TRANSFORMS lets each of its rows choose a topic"

    def __init__(self, drafts: Drafts, topic_cell: Cell, taken: Mapping[str, str]) -> None:
        """`taken` maps the `clash_name` of each topic in use to a description of what uses it."""
        self.table, self._context, self._taken = drafts.table, drafts.context, taken
        table, settings = self.table, self._context.settings
        draft = self._draft = drafts[Variant.CREATE]
        varies = draft.value.outline() != drafts[Variant.UPDATE].value.outline() or settings.flat_headers
        if varies or any(isinstance(leaf.value, TemplateField) for _, leaf in draft.value.leaves()):
            raise SetupError(
                f"the rows of {table} choose their topics, so records cannot hold the envelope's fields",
                fix="set WALFERRY_ENVELOPE=flat, and remove WALFERRY_FLAT_FIELDS and WALFERRY_FLAT_HEADERS",
                reason="table",
            )
        binding.final_schema(draft.value.schema, self._context.value_format, table)
        self._key = draft.key and keys.key_of(draft.key, table, self._context)
        self._topic_position = topic_cell.column.position
        self._topic_text = keys.text_writer(topic_cell, table)
        self._rerouted = chain.rerouter(draft.late_steps, table, settings)
        self._templates = lru_cache(_REMEMBERED_TEMPLATES)(self._build_templates)
        self._stamp = Stamp(0)
        self.warnings = (
            *drafts.columns.warnings,
            f"the rows of {table} choose their topics, so only its inserts and updates are published, "
            "as events, and the topics are never swept or verified",
        )
        cells = [
            topic_cell,
            *(cell for _, _, cell in draft.value.cells()),
            *(self._key.cells if self._key else ()),
        ]
        super().__init__(
            table,
            None,
            key_columns=(),
            needed_columns=dict.fromkeys(cell.column.name for cell in cells if cell.mask is None),
            operations={"insert", "update"} - set(settings.skip_operations),
            tombstones=False,
            trims=False,
        )
        self.reread = settings.unchanged_toast == "reread"

    def _event(self, texts: Sequence[Text]) -> Record:
        given = [text if isinstance(text, bytes) else None for text in texts]
        name = given[self._topic_position]
        chosen = "" if name is None else self._topic_text(name).decode(errors="replace")
        topic = self._rerouted(chosen or self._draft.topic)
        if fault := event_topic_fault(topic, self._taken):
            raise UnpublishableError(
                f"a row of {self.table} cannot be routed: {fault}",
                why="Skipping it would lose the change, so nothing after it is published.",
                fix="add a `route` step to WALFERRY_TRANSFORMS that gives such rows another topic",
                reason="unroutable",
            )
        key, value = self._templates(topic, tuple(index for index, text in enumerate(texts) if text is ...))
        return topic, key.fill(self._stamp, given) if key else None, value.fill(self._stamp, given), None

    def _build_templates(self, topic: str, unavailable: tuple[int, ...]) -> tuple[Fillable | None, Fillable]:
        target = self._context.value_format
        schema, value = binding.bound(
            self._draft.value, target, self.table, self._context.settings, unavailable
        )
        return (
            self._key.late_template(topic) if self._key else None,
            target.late_template(schema, value, f"{topic}-value", f"table {self.table}"),
        )
