"""The plan of a table whose keys or values the steps change."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from walferry.errors import SetupError
from walferry.records._kernel import RowHasher, Template, Variant
from walferry.records.formats.schemas import Schema
from walferry.records.formats.serializing import serialize
from walferry.records.plans import envelope
from walferry.records.plans.columns import Columns
from walferry.records.plans.keys import set_identity
from walferry.records.plans.plan import Record
from walferry.records.plans.table_plan import TablePlan
from walferry.records.plans.topics import Route
from walferry.records.transforms import binding, casts, keys
from walferry.records.transforms.drafts import Drafts
from walferry.records.transforms.parts import Cell
from walferry.records.transforms.reading import RowReader


class TransformedPlan(TablePlan):
    def __init__(self, drafts: Drafts, route: Route) -> None:
        self._drafts = drafts
        super().__init__(drafts.table, route, drafts.context)

    def _settle(self, columns: Columns) -> None:
        created = self._drafts[Variant.CREATE]
        self.key_steps, self.value_steps = tuple(created.key_steps), tuple(created.value_steps)
        self._new_row, self._old_row = created.value, self._drafts[Variant.DELETE].value
        if self._new_row.value is None:
            raise SetupError(
                f"after WALFERRY_TRANSFORMS, a new row of {self.table} has no value",
                why="Every insert would be published as a tombstone.",
                fix="extract a field that an insert has, such as `after`",
                reason="table",
            )
        binding.final_schema(self._new_row.schema, self._context.value_format, self.table)
        self._deletes_by_tombstone = self._old_row.value is None
        self._reader = RowReader(self._drafts)

        first_key = self.key
        self._final_key = created.key and keys.key_of(created.key, self.table, self._context)
        key_cells = self._final_key.cells if self._final_key else []
        self.key = tuple(dict.fromkeys(cell.column.name for cell in key_cells if cell.mask is None))
        # The header of a row that moves holds the key from before the steps, if there was one.
        self._key = self._key or tuple(columns.published[name] for name in self.key)
        self.key_may_repeat &= self.key == first_key
        self._settle_tag()

        cells = [*key_cells, *(cell for _, _, cell in self._new_row.cells())]
        in_clear = dict.fromkeys(cell.column.name for cell in cells if cell.mask is None)
        self._needed = tuple(in_clear)
        written = {cell.column.name for cell in cells}
        self._columns = tuple(column for column in self._columns if column.name in written)
        gone = tuple(f"column {self.table}.{name} " for name in columns.published.keys() - in_clear.keys())
        columns.warnings[:] = [warning for warning in columns.warnings if not warning.startswith(gone)]

        self._judge_deletes(columns.warnings)
        if self.key:
            self._settle_deletes(first_key)
            columns.warnings += self._stale_key_warnings(first_key)
            for why, warning in (*self._key_faults(first_key, key_cells), *self._value_faults()):
                self.incomparable = self.incomparable or f"WALFERRY_TRANSFORMS {why}"
                columns.warnings.append(warning)

    def _settle_tag(self) -> None:
        """In a shared topic, each table's keys must hold constants of its own, in the same fields."""
        constants = self._final_key.constants if self._final_key and self.route.routed else {}
        tag = ", ".join(map(str, constants.values())) if constants else None
        self.route = replace(self.route, tag=tag, tag_fields=tuple(".".join(path) for path in constants))

    def _settle_deletes(self, first_key: tuple[str, ...]) -> None:
        drafts = (self._drafts[variant] for variant in (Variant.CREATE, Variant.READ, Variant.UPDATE))
        created, *others = (draft.key and draft.key.outline() for draft in drafts)
        if any(other != created for other in others):
            what = f"{self._key_named} differs by operation"
            raise SetupError(what, fix="make the key from columns", reason="table")
        facts = self.table.key_facts
        self._changes = self._operations & {"update", "delete"}
        self._changes &= facts.operations if facts else self._changes
        identity = {each.name for each in self.table.columns if each.in_identity}
        self._unsent = [name for name in self.key if identity and name not in identity]
        if self._unsent:
            # A tombstone under a key that was made up would delete some other row.
            self._tombstones = False
            self._operations -= {"delete"} if self._deletes_by_tombstone else set()
        if self._settings.compat == "debezium":
            # Debezium decides that a row has moved before any transform sees its key.
            self._moved_by = (Variant.KEY_HEADER,) if first_key else ()

    @property
    def _key_named(self) -> str:
        return f"the key {'+'.join(self.key)} that WALFERRY_TRANSFORMS gives {self.table}"

    def _stale_key_warnings(self, first_key: tuple[str, ...]) -> Iterator[str]:
        is_followed = Variant.KEY in self._moved_by or set(self.key) <= set(first_key)
        if "update" in self._changes and not self._unsent and not is_followed:
            yield (
                f"an update that changes {self._key_named} leaves the old key in the topic, as in Debezium; "
                f"to have it deleted, set WALFERRY_KEY_COLUMNS={self.table}={'+'.join(self.key)}"
            )

    def _key_faults(self, first_key: tuple[str, ...], cells: list[Cell]) -> Iterator[tuple[str, str]]:
        """Each way in which the key keeps the topic from equalling the table, as a reason and a warning."""
        table, facts = self.table, self.table.key_facts
        faithful = {cell.column.name for cell in cells if cell.is_faithful}
        unique = [first_key, table.key, *(facts.unique if facts else ())]
        if not any(columns and faithful.issuperset(columns) for columns in unique):
            yield (
                "gives it a key that is not unique",
                f"{self._key_named} is not known to be unique. Rows that share it replace and delete each "
                "other's records, and a compacted topic keeps one; choose columns with a unique index",
            )
        lacking = [
            f"ALTER TABLE {partitions[0]} REPLICA IDENTITY FULL; and likewise for any other partition"
            for identity, partitions in (facts.partition_identities if facts else ())
            if not identity.issuperset(self.key)
        ]
        if self._changes and (self._unsent or lacking):
            yield (
                "gives it a key that its deletes do not carry",
                f"PostgreSQL does not send the old value of {self._key_named}, so deleted rows' records "
                f"stay in the topic; run: {set_identity(table, 'FULL') if self._unsent else lacking[0]}",
            )

    def _value_faults(self) -> Iterator[tuple[str, str]]:
        if not self._new_row.cells():
            yield (
                "leaves no column in its values",
                f"after WALFERRY_TRANSFORMS, no column of {self.table} is left in its records' values",
            )
        if "delete" in self._changes and not (self._tombstones or self._reader.shows_deletes):
            yield (
                "leaves nothing that marks a delete",
                f"after WALFERRY_TRANSFORMS, a delete from {self.table} looks like any other row; "
                "keep the field that marks it, or set WALFERRY_TOMBSTONES=true",
            )

    @property
    def records_truncates(self) -> bool:
        return super().records_truncates and self._drafts[Variant.TRUNCATE].value.value is not None

    def truncated(self, lsn: int) -> list[Record]:
        has_value = not self._flat and self._drafts[Variant.COPY_TRUNCATE].value.value is not None
        return super().truncated(lsn) if has_value else []

    @property
    def key_schema(self) -> str:
        return self._final_key.schema if self._final_key else ""

    def _key_template(self, *, in_header: bool) -> Template:
        if in_header or self._final_key is None:
            return super()._key_template(in_header=True)
        return self._final_key.template(self.route.topic)

    def _value(self, variant: Variant, metadata: envelope.Values) -> tuple[Schema, object]:
        return binding.bound(
            self._drafts[variant].value, self._context.value_format, self.table, self._settings
        )

    def owns(self, key: bytes) -> bool:
        return self.route.tag is None or self._final_key is None or self._final_key.has_our_constants(key)

    def deleted(self, key: bytes, lsn: int) -> list[Record]:
        if "delete" in self._settings.skip_operations:
            return []
        before: list[bytes | None] = [None] * len(self.table.columns)
        try:
            values = self._key_values(key)
            for _, schema, cell in self._old_row.cells():
                if cell.column.name in values and cell.mask is None:
                    if before[cell.column.position] is not None:
                        raise ValueError("the column is split over several fields")
                    value = cell.converted(values[cell.column.name])
                    before[cell.column.position] = serialize(
                        schema, value, self._context.value_format.dialect
                    )
        except (ValueError, TypeError, KeyError, AttributeError):
            return self._swept_old_key(key, lsn)  # the key is an older one, or tells too little
        return self._swept(key, before, lsn)

    def _key_values(self, key: bytes) -> dict[str, object]:
        """What the key's columns held, before any step."""
        if self._final_key is None:
            raise ValueError("the table has no key")
        found = {}
        for cell, value in zip(self._final_key.cells, self._final_key.values(key), strict=True):
            kind = cell.column.mapping.schema.type
            is_text = isinstance(self._final_key, keys.PlainKey) or cell.conversions
            if not cell.is_faithful or (is_text and kind not in ("string", *casts.BITS)):
                raise ValueError("the cast cannot be undone")
            found[cell.column.name] = int(str(value)) if is_text and kind != "string" else value
        return found

    def row(self, value: bytes | None) -> dict[str, object] | None:
        return None if value is None else self._reader.row(value)

    @cached_property
    def _hasher(self) -> RowHasher | None:
        return self._reader.hasher()
