"""The plan of an ordinary table: it builds the kernel's templates, and reads its own records back.

Each template is built when it is first needed. Sweeps and `verify` read records back to compare a topic with
its table.
"""

import json
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any

from walferry.errors import UnpublishableError, shown
from walferry.records._kernel import Converter, Field, RowHasher, Stamp, Template, Variant
from walferry.records.formats.framing import Format
from walferry.records.formats.schemas import STRING, Schema
from walferry.records.formats.serializing import TemplateField, serialize
from walferry.records.plans import envelope
from walferry.records.plans.columns import Columns, Published
from walferry.records.plans.oversize import oversize_fix
from walferry.records.plans.plan import UNAVAILABLE, Context, Plan, PlanKind, Record
from walferry.records.plans.topics import Route
from walferry.records.table import Table
from walferry.sharing import shared

_OPERATIONS = frozenset({"insert", "update", "delete"})


class TablePlan(Plan):
    kind = PlanKind.TABLE
    route: Route

    def __init__(self, table: Table, route: Route, context: Context) -> None:
        settings = context.settings
        self.table, self.route, self._context, self._settings = table, route, context, settings
        self._flat = settings.envelope == "flat"
        self._deletes_by_tombstone = self._flat and settings.flat_deletes == "tombstone"
        columns = Columns(table, settings, context.types)
        self._columns = shared(tuple(columns.published.values()))
        self._key = columns.key()
        self.key = tuple(column.name for column in self._key)
        self.key_may_repeat = columns.key_may_repeat
        self._needed = shared(tuple(column.name for column in self._columns if column.mask is None))
        self._operations = shared(_OPERATIONS.difference(settings.skip_operations))
        self._tombstones = settings.tombstones and not self._deletes_by_tombstone
        self._moved_by: tuple[Variant, ...] = (Variant.KEY,)
        self._settle(columns)
        self.warnings = tuple(columns.warnings)
        super().__init__(
            table,
            self.route.topic,
            key_columns=self.key,
            needed_columns=self._needed,
            operations=self._operations,
            tombstones=self._tombstones,
            trims=settings.on_oversize == "trim",
            moved_by=self._moved_by,
        )
        self.reread = settings.unchanged_toast == "reread"

    def _settle(self, columns: Columns) -> None:
        """Checks and adjusts the plan before the kernel gets it. TransformedPlan overrides this."""
        self._check_field_names(columns)
        self._judge_deletes(columns.warnings)

    def _judge_deletes(self, warnings: list[str]) -> None:
        if (self._flat or self._deletes_by_tombstone) and not self.key:
            lost = "deletes and truncates" if self._deletes_by_tombstone else "truncates"
            warnings.append(f"table {self.table} has no key, so flat rows cannot show its {lost}")
            self._operations -= {"delete"} if self._deletes_by_tombstone else set()
        if not self.key:
            self.incomparable = "it has no key"
        elif self._settings.skip_operations:
            self.incomparable = "WALFERRY_SKIP_OPERATIONS leaves some of its changes out"

    def _check_field_names(self, columns: Columns) -> None:
        settings = self._settings
        added = [envelope.added_name(settings, item) for item in settings.flat_fields]
        added += [envelope.DELETED_FIELD] if settings.flat_deletes == "rewrite" else []
        columns.check_field_names([*columns.published, *added], self._context.value_format)
        tag = [] if self.route.tag is None else [settings.route_key_field]
        columns.check_field_names([*self.key, *tag], self._context.key_format)

    @property
    def published(self) -> tuple[Published, ...]:
        return self._columns

    @property
    def records_truncates(self) -> bool:
        on_truncate = self._settings.on_truncate
        return not self._flat and (on_truncate == "record" or (on_truncate == "delete" and not self.key))

    @property
    def key_schema(self) -> str:
        return self._context.key_format.describe(self._key_struct(in_header=False)) if self.key else ""

    def prepare(self) -> None:
        if self.key:
            self._layout(Variant.KEY)
        self._layout(Variant.CREATE)  # every variant has the same schema

    def truncated(self, lsn: int) -> list[Record]:
        return [] if self._flat else self._rowless(Variant.COPY_TRUNCATE, Stamp(lsn))

    def streamed_truncate(self, stamp: Stamp) -> list[Record]:
        return self._rowless(Variant.TRUNCATE, stamp)

    def deleted(self, key: bytes, lsn: int) -> list[Record]:
        if "delete" in self._settings.skip_operations:
            return []
        key_format, dialect = self._context.key_format, self._context.value_format.dialect
        before: list[bytes | None] = [None] * len(self.table.columns)
        try:
            fields = key_format.read(key)
            if len(fields) != len(self._key) + (self.route.tag is not None):
                raise ValueError("the key has other columns")
            for column in self._key:
                value = fields[key_format.field_name(column.name)]
                before[column.position] = serialize(self._schemas[column.name], value, dialect)
        except (ValueError, TypeError, KeyError, AttributeError):
            return self._swept_old_key(key, lsn)  # the table had another key when this was written
        return self._swept(key, before, lsn)

    def owns(self, key: bytes) -> bool:
        if self.route.tag is None:
            return True
        key_format = self._context.key_format
        try:
            fields = key_format.read(key)
        except ValueError:
            return False
        name = key_format.field_name(self._settings.route_key_field)
        return isinstance(fields, dict) and fields.get(name) == self.route.tag

    def row(self, value: bytes | None) -> dict[str, object] | None:
        if value is None:
            return None
        target = self._context.value_format
        fields = self._flat_fields(value) if self._flat else target.read_envelope(value)["after"]
        if fields is None:
            return None
        if not isinstance(fields, dict):
            raise ValueError("the record holds no row")
        return {
            name: UNAVAILABLE if cell == placeholder else cell
            for name, field, placeholder in self._read_back
            if (cell := fields.get(field)) is not None
        }

    def _flat_fields(self, value: bytes) -> object:
        fields = self._context.value_format.read(value)
        if not isinstance(fields, dict):
            return fields
        has_source = isinstance(source := fields.get("source"), dict) and "version" in source
        if has_source and "after" in fields and "after" not in self._schemas:
            raise ValueError("the record is an envelope, not a flat row")
        deleted = fields.get(envelope.DELETED_FIELD) == "true" and envelope.DELETED_FIELD not in self._schemas
        return None if deleted else fields

    @cached_property
    def _read_back(self) -> list[tuple[str, str, object]]:
        """Each column's name, its field's name, and its placeholder as that is read from a record."""
        target = self._context.value_format
        fields: list[tuple[str, str, object]] = []
        for column in self._columns:
            name, schema = column.name, column.mapping.schema
            marker = column.mapping.unavailable(self._settings.placeholder)
            placeholder = target.as_read(schema, marker) if marker else UNAVAILABLE
            fields.append((name, target.field_name(name), placeholder))
        return fields

    def digests(self, values: Iterable[bytes | None]) -> list[int | None]:
        return self._hasher.digests(values) if self._hasher else super().digests(values)

    @cached_property
    def _hasher(self) -> RowHasher | None:
        """The kernel's way to `digests`. Without it, each record goes through `row`, which is slower."""
        columns = {
            column.name: (column.mapping.schema, column.mapping.unavailable(self._settings.placeholder))
            for column in self._columns
        }
        mark = envelope.DELETED_FIELD, "true"
        return self._context.value_format.hasher(columns, flat=self._flat, delete_mark=mark)

    def show_key(self, key: bytes) -> str:
        try:
            fields = self._context.key_format.read(key)
        except ValueError:
            return super().show_key(key)
        return shown(json.dumps(fields, ensure_ascii=False, separators=(",", ":"), default=_json_default))

    def _oversize(self, key: bytes | None, size: int) -> UnpublishableError:
        trim = "" if self._settings.on_oversize == "trim" else ", or set WALFERRY_ON_OVERSIZE=trim"
        return UnpublishableError(
            f"a record of table {self.table} with {'no key' if key is None else f'key {self.show_key(key)}'} "
            f"has {size} bytes, and the limit for topic {self.topic} is {self.size_limit}",
            why="Skipping it would lose the change, so the table's later changes wait too.",
            fix=oversize_fix(size) + trim,
            reason="oversize",
        )

    @property
    def _schemas(self) -> dict[str, Schema]:
        return _schemas_of(self._columns)

    @cached_property
    def _converters(self) -> tuple[Converter, ...]:
        return tuple(self._converter(column, self._context.value_format) for column in self._columns)

    def _converter(self, column: Published, target: Format) -> Converter:
        label, settings = f"{self.table}.{column.name}", self._settings
        fill_unsent = settings.compat == "debezium"
        return column.mapping.converter(label, target, settings.placeholder, fill_unsent=fill_unsent)

    def _layout(self, variant: Variant) -> tuple[Template | None, tuple[tuple[str, Template], ...]]:
        if variant in (Variant.KEY, Variant.KEY_HEADER):
            return self._key_template(in_header=variant == Variant.KEY_HEADER), ()
        settings = self._settings
        metadata = envelope.variant_metadata(settings, self._context.database, self.table, variant)
        schema, value = self._value(variant, metadata)
        headers = envelope.flat_headers(settings, metadata)
        if value is None:
            return None, headers
        target = self._context.value_format
        return target.template(schema, value, f"{self.topic}-value", f"table {self.table}"), headers

    def _value(self, variant: Variant, metadata: envelope.Values) -> tuple[Schema, object]:
        before, after = (
            _template_fields(side, self._columns, self._converters) for side in (Field.BEFORE, Field.AFTER)
        )
        name, rows = self.route.schema_name, (before, after)
        return envelope.variant_value(self._settings, variant, name, self._schemas, rows, metadata)

    def _key_template(self, *, in_header: bool) -> Template:
        target = self._context.formats["json"] if in_header else self._context.key_format
        values = _template_fields(
            Field.AFTER, self._key, [self._converter(each, target) for each in self._key]
        )
        if self.route.tag is not None and not in_header:
            values[self._settings.route_key_field] = self.route.tag
        schema = self._key_struct(in_header=in_header)
        return target.template(schema, values, f"{self.topic}-key", f"table {self.table}")

    def _key_struct(self, *, in_header: bool) -> Schema:
        fields = {column.name: column.mapping.schema for column in self._key}
        if self.route.tag is not None and not in_header:
            fields[self._settings.route_key_field] = STRING
        return Schema("struct", f"{self.route.schema_name}.Key", fields=fields)


def _template_fields(
    side: Field, columns: Iterable[Published], converters: Iterable[Converter]
) -> envelope.Values:
    return {
        column.name: TemplateField(side, column.position, converter) if column.mask is None else column.mask
        for column, converter in zip(columns, converters, strict=True)
    }


@lru_cache(256)
def _schemas_of(columns: tuple[Published, ...]) -> dict[str, Schema]:
    return {column.name: column.mapping.schema for column in columns}


def _json_default(value: Any) -> str:
    return f"\\x{value.hex()}" if isinstance(value, bytes) else str(value)
