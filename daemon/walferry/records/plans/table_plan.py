"""The plan of a table with a topic: it builds the kernel's templates, and reads its own records back.

Both go by the layouts that the steps leave, so an ordinary table is one to which no step applies. Each
template is built when it is first needed. Sweeps and `verify` read records back to compare a topic with its
table.
"""

import json
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any

from walferry.errors import SetupError, UnpublishableError, shown
from walferry.fixes import Fix
from walferry.records._kernel import Converter, Stamp, Template, Variant
from walferry.records.formats.framing import Format
from walferry.records.formats.schemas import Schema
from walferry.records.formats.serializing import serialize
from walferry.records.plans import envelope, topics
from walferry.records.plans.calls import kernel_calls
from walferry.records.plans.columns import Columns, Published
from walferry.records.plans.oversize import oversize_fix
from walferry.records.plans.plan import Plan, PlanKind, Record
from walferry.records.plans.record_key import PlainKey, RecordKey, record_key
from walferry.records.plans.row_reader import RowReader
from walferry.records.plans.step_verdict import StepVerdict
from walferry.records.transforms import binding, casts
from walferry.records.transforms.chain import TableLayout
from walferry.records.transforms.layout import Cell, RecordLayout, unmasked_columns
from walferry.settings.records import RecordSettings
from walferry.sharing import shared

_OPERATIONS = frozenset({"insert", "update", "delete"})


class TablePlan(Plan):
    """Turns a table's changes into records of its rows."""

    kind = PlanKind.TABLE
    route: topics.Route

    def __init__(self, layout: TableLayout, created: RecordLayout, columns: Columns) -> None:
        """`created` is the layout of an insert's record."""
        table, settings = layout.table, layout.context.settings
        self.table, self._layouts = table, layout
        if created.matched:
            self.matched_steps = frozenset(created.matched)
            self.key_steps, self.value_steps = tuple(created.key_steps), tuple(created.value_steps)
            self.function_calls = tuple(created.calls)
        self._check_fields(created, columns)
        key = record_key(created.key, table, layout.context) if created.key else None
        key_cells = key.cells if key else []
        self.key = shared(tuple(dict.fromkeys(cell.column.name for cell in key_cells if cell.mask is None)))
        self.key_may_repeat = columns.key_may_repeat and self.key == _names(layout.key_columns)
        self.route = self._route(created, key)

        cells, arguments = created.cells(), created.arguments()
        used = {cell.column.position for cell in (*cells, *arguments)}
        self._published = shared(tuple(column for column in layout.columns if column.position in used))
        warnings = columns.warnings(unmasked_columns(cells, table))

        operations = _OPERATIONS.difference(settings.skip_operations)
        deletes_by_tombstone = self._deletes_by_tombstone()
        tombstones = settings.tombstones and not (self._is_flat and settings.flat_deletes == "tombstone")
        moved_by: tuple[Variant, ...] = (Variant.KEY,)
        if self.key:
            verdict = StepVerdict(layout, created, self.key, operations)
            warnings += verdict.warnings
            moved_by, deletes_have_keys = verdict.moved_by, not verdict.has_unsent_key
            self.incomparable = verdict.incomparable
            if settings.skip_operations:
                self.incomparable = "WALFERRY_SKIP_OPERATIONS leaves some of its changes out"
        else:
            self.incomparable, deletes_have_keys = "it has no key", False
            if self._is_flat or deletes_by_tombstone:
                lost = "deletes and truncates" if deletes_by_tombstone else "truncates"
                warnings.append(f"table {table} has no key, so flat rows cannot show its {lost}")
        # A tombstone under a key that was made up would delete some other row.
        if deletes_by_tombstone and not deletes_have_keys:
            operations -= {"delete"}
        self.warnings = tuple(warnings)
        super().__init__(
            table,
            self.route.topic,
            key_columns=self.key,
            needed_columns=unmasked_columns([*cells, *arguments], table),
            operations=operations,
            tombstones=tombstones and deletes_have_keys,
            trims=settings.on_oversize == "trim",
            rereads=settings.unchanged_toast == "reread" or bool(created.calls),
            moved_by=moved_by,
            size_limit=layout.context.size_limits.of(self.route.topic),
            calls=kernel_calls(layout, created),
            computed_names=[call.column.name for call in created.calls if call.column],
            doubts_old_rows=self._doubts_old_rows(arguments),
        )

    def _doubts_old_rows(self, arguments: list[Cell]) -> bool:
        """A partition sends nulls for the columns outside its own identity, even if its table's is FULL."""
        if not (arguments and self.key and self.table.key_facts):
            return False
        taken = set(unmasked_columns(arguments, self.table))
        taken &= {column.name for column in self.table.columns if column.in_identity}
        return any(not taken <= identity for identity, _ in self.table.key_facts.partition_identities)

    def row_layout(self) -> RecordLayout:
        """That of an insert's record, without the envelope's fields that the settings add to a flat row."""
        layouts, settings = self._layouts, self._settings
        if settings.flat_fields or settings.flat_deletes == "rewrite":
            bare = settings.model_copy(update={"flat_fields": (), "flat_deletes": "tombstone"})
            layouts = replace(layouts, context=replace(layouts.context, settings=bare))
        return layouts.record(Variant.CREATE)

    def keepable_fields(self, reread: Iterable[str]) -> list[str]:
        if self.function_calls:  # their results come from the later values, and the row may be new
            return []
        if not self.value_steps:
            return list(reread)
        return [field for column in reread for field in self._fields_by_column.get(column, ())]

    @cached_property
    def _fields_by_column(self) -> dict[str, list[str]]:
        fields: dict[str, list[str]] = {}
        for path, _, cell in self.row_layout().row().cells():
            if path and cell.column.position < len(self.table.columns):
                fields.setdefault(cell.column.name, []).append(path[-1])
        return fields

    @property
    def _settings(self) -> RecordSettings:
        return self._layouts.context.settings

    @property
    def _is_flat(self) -> bool:
        return self._settings.envelope == "flat"

    def _check_fields(self, created: RecordLayout, columns: Columns) -> None:
        """A step can rename a field whose name the format would refuse, but not one that is there twice."""
        settings, context = self._settings, self._layouts.context
        names = [*columns.published, *(envelope.added_name(settings, item) for item in settings.flat_fields)]
        if settings.flat_deletes == "rewrite":
            names.append(envelope.DELETED_FIELD)
        columns.check_field_names(names, Format() if self.value_steps else context.value_format)
        names = list(_names(self._layouts.key_columns))
        if self._layouts.route.tag is not None:
            names.append(settings.route_key_field)
        columns.check_field_names(names, Format() if self.key_steps else context.key_format)
        if self.value_steps:
            binding.final_schema(created.value.schema, context.value_format, self.table)
        if created.value.value is None:
            raise SetupError(
                f"after WALFERRY_TRANSFORMS, a new row of {self.table} has no value",
                why="Every insert would be published as a tombstone.",
                fix="extract a field that an insert has, such as `after`",
                reason="table",
            )

    def _route(self, created: RecordLayout, key: RecordKey | None) -> topics.Route:
        route = self._layouts.route
        if created.is_routed:
            route = replace(route, topic=topics.table_topic(created.topic, self.table), routed=True)
        if key and self.key_steps:
            # In a shared topic, each table's keys must hold constants of its own, in the same fields.
            constants = key.constants if route.routed else {}
            tag = ", ".join(map(str, constants.values())) if constants else None
            route = replace(route, tag=tag, tag_fields=tuple(".".join(path) for path in constants))
        return route

    def _deletes_by_tombstone(self) -> bool:
        if self.value_steps:
            return not self._has_value(Variant.DELETE)
        return self._is_flat and self._settings.flat_deletes == "tombstone"

    def _has_value(self, variant: Variant) -> bool:
        return self._layouts.record(variant).value.value is not None

    @property
    def published(self) -> tuple[Published, ...]:
        return self._published

    @property
    def records_truncates(self) -> bool:
        on_truncate = self._settings.on_truncate
        is_wanted = on_truncate == "record" or (on_truncate == "delete" and not self.key)
        return is_wanted and not self._is_flat and self._has_value(Variant.TRUNCATE)

    @property
    def key_schema(self) -> str:
        return self._record_key().schema if self.key and self._layouts.context.key_format.has_schema else ""

    def prepare(self) -> None:
        if self.key:
            self._layout(Variant.KEY)
        self._layout(Variant.CREATE)  # every variant has the same schema

    def truncated(self, lsn: int) -> list[Record]:
        if self._is_flat or not self._has_value(Variant.COPY_TRUNCATE):
            return []
        return self._rowless(Variant.COPY_TRUNCATE, Stamp(lsn))

    def streamed_truncate(self, stamp: Stamp) -> list[Record]:
        return self._rowless(Variant.TRUNCATE, stamp)

    def deleted(self, key: bytes, lsn: int) -> list[Record]:
        if "delete" in self._settings.skip_operations:
            return []
        try:
            before = self._old_row(key)
        except (ValueError, TypeError, KeyError, AttributeError):
            return self._swept_old_key(key, lsn)  # the key is an older one, or tells too little
        return self._swept(key, before, lsn)

    def _old_row(self, key: bytes) -> list[bytes | None]:
        """The key's columns by position, as a delete's value holds them."""
        reader, dialect = self._key_reader, self._layouts.context.value_format.dialect
        before: list[bytes | None] = [None] * len(self.table.columns)
        for cell, found in zip(reader.cells, reader.values(key), strict=True):
            value = _before_steps(cell, found, is_printed=isinstance(reader, PlainKey))
            [(schema, field)] = self._delete_fields[cell.column.position]  # unless it is split over several
            before[cell.column.position] = serialize(schema, field.converted(value), dialect)
        return before

    @cached_property
    def _delete_fields(self) -> dict[int, list[tuple[Schema, Cell]]]:
        """For each column of the key, the fields that show it in a delete, or else the column itself."""
        deleted = self._layouts.record(Variant.DELETE).value.cells()
        fields = {}
        for column in self._layouts.columns:
            if column.name in self.key:
                found = [(schema, cell) for _, schema, cell in deleted if cell.column == column]
                unmasked = [(schema, cell) for schema, cell in found if cell.mask is None]
                fields[column.position] = unmasked or [(column.mapping.schema, Cell.of(column))]
        return fields

    def owns(self, key: bytes) -> bool:
        return self.route.tag is None or not self.key or self._key_reader.has_our_constants(key)

    def _record_key(self) -> RecordKey:
        part = self._layouts.key()
        if part is None:
            raise ValueError("the table has no key")
        return record_key(part, self.table, self._layouts.context)

    @cached_property
    def _key_reader(self) -> RecordKey:
        return self._record_key()

    def row(self, value: bytes | None) -> dict[str, object] | None:
        return self._row_reader.row(value)

    def digests(self, values: Iterable[bytes | None]) -> list[int | None]:
        return self._row_reader.hasher.digests(values)

    @cached_property
    def _row_reader(self) -> RowReader:
        return RowReader(self._layouts)

    def show_key(self, key: bytes) -> str:
        try:
            fields = self._layouts.context.key_format.read(key)
        except ValueError:
            return super().show_key(key)
        return shown(json.dumps(fields, ensure_ascii=False, separators=(",", ":"), default=_json_default))

    def _oversize(self, key: bytes | None, size: int) -> UnpublishableError:
        trim = "" if self._settings.on_oversize == "trim" else ", or set WALFERRY_ON_OVERSIZE=trim"
        return UnpublishableError(
            f"a record of table {self.table} with {'no key' if key is None else f'key {self.show_key(key)}'} "
            f"has {size} bytes, and the limit for topic {self.topic} is {self.size_limit.bytes}",
            why="Skipping it would lose the change, so the table's later changes wait too.",
            fix=Fix(oversize_fix(self.topic or "", size), trim),
            reason="oversize",
        )

    @cached_property
    def _converters(self) -> tuple[Converter, ...]:
        """One for each column, which all the templates of values share."""
        target = self._layouts.context.value_format
        return tuple(
            binding.converter(column, column.mapping, target, self.table, self._settings)
            for column in self._published
        )

    def _layout(self, variant: Variant) -> tuple[Template | None, tuple[tuple[str, Template], ...]]:
        if variant == Variant.KEY:
            return self._record_key().template(self.route.topic), ()
        if variant == Variant.KEY_HEADER:
            return self._header_key(), ()
        settings, context = self._settings, self._layouts.context
        headers = envelope.flat_headers(settings, context.database, self.table, variant)
        part, target = self._layouts.record(variant).value, context.value_format
        if part.value is None:
            return None, headers
        converters = dict(zip((column.position for column in self._published), self._converters, strict=True))
        schema, value = binding.bound(part, target, self.table, settings, converters=converters)
        return target.template(schema, value, f"{self.topic}-value", f"table {self.table}"), headers

    def _header_key(self) -> Template:
        """The header of a row that moves holds the key from before the steps, if there was one, as JSON."""
        by_name = {column.name: column for column in self._published}
        part = self._layouts.key_of(self._layouts.key_columns or tuple(by_name[name] for name in self.key))
        assert part is not None
        target = self._layouts.context.formats["json"]
        schema, value = binding.bound(part, target, self.table, self._settings)
        return target.template(schema, value, f"{self.topic}-key", f"table {self.table}")


def _names(columns: Iterable[Published]) -> tuple[str, ...]:
    return tuple(column.name for column in columns)


def _before_steps(cell: Cell, value: object, *, is_printed: bool) -> object:
    """What a key's column held, given its field's value. Raises ValueError if that cannot be told."""
    kind = cell.column.mapping.schema.type
    is_text = is_printed or cell.conversions
    if not cell.is_faithful or (is_text and kind not in ("string", *casts.BITS)):
        raise ValueError("the cast cannot be undone")
    return int(str(value)) if is_text and kind != "string" else value


def _json_default(value: Any) -> str:
    return f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)
