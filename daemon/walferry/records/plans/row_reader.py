"""Finds the row in a record's value, so that a topic can be compared with its table.

A field that lies among the row's fields, but that today's records do not have, counts as a part of the row.
So a record that still holds a dropped or an excluded column differs from its row.
"""

from collections import Counter
from functools import cached_property

from walferry.records._kernel import RowHasher, RowShape, Variant
from walferry.records.formats.schemas import STRING, Schema
from walferry.records.plans.envelope import DELETED_FIELD
from walferry.records.plans.plan import UNAVAILABLE
from walferry.records.transforms.binding import field_path, look_up
from walferry.records.transforms.chain import TableLayout
from walferry.records.transforms.layout import Part, Path

_ENVELOPE_START = [("before",), ("after",), ("source", "version")]  # by which the kernel knows an envelope
_WITH_A_ROW = (Variant.CREATE, Variant.READ, Variant.UPDATE, Variant.UPDATE_WITH_BEFORE)


class RowReader:
    """Reads the values of one table's records."""

    def __init__(self, layout: TableLayout) -> None:
        self._target = target = layout.context.value_format
        created, placeholder = layout.record(Variant.CREATE).value, layout.context.settings.placeholder
        cells = created.cells()
        self._has_fields = isinstance(created.value, dict)
        self._names = [cell.column.name for _, _, cell in cells]
        self._markers: dict[Path, tuple[Schema, object]] = {}
        """Each field of the new row, with its schema and what stands for an unchanged value, if anything."""
        for path, schema, cell in cells:
            marker = cell.mapping.described(schema).unavailable(placeholder) if cell.mask is None else None
            self._markers[field_path(path, target)] = schema, marker
        paths = [field_path(path, target) for path, _ in created.leaves()]
        holders = {path[:-1] for path in self._markers if path}
        self._known_fields = {
            holder: dict.fromkeys([*_names_in(holder, paths), DELETED_FIELD]) for holder in holders
        }
        """The names of the fields in each struct that holds a part of the row, in their order."""

        self._delete_mark: tuple[Path, str] | None = None
        """A field, such as `op`, with a constant that a delete has and that no record of a row has."""
        self._delete_gaps: list[Path] = []
        """Where a delete has a null in place of the new row, if nothing else shows that it is one."""
        self.shows_deletes = True
        """Whether a delete's own record can be told from a row."""
        self._is_envelope = holders == {("after",)} and _is_envelope(paths)
        if self._is_envelope:
            self._delete_gaps = [("after",)]
            return
        self._learn_deletes(layout)
        is_marked = self._delete_mark or self._delete_gaps or (DELETED_FIELD,) in paths
        if holders == {()} and not is_marked:
            self._delete_mark = (DELETED_FIELD,), "true"  # from a time of FLAT_DELETES=rewrite

    def _learn_deletes(self, layout: TableLayout) -> None:
        deleted = layout.record(Variant.DELETE).value
        if deleted.value is None:
            return
        rows = [layout.record(variant).value for variant in _WITH_A_ROW]
        if mark := _distinguishing_constant(deleted, rows):
            self._delete_mark = field_path(mark[0], self._target), mark[1]
        elif any(field_path(path, self._target) in self._markers for path, _, _ in deleted.cells()):
            self.shows_deletes = False  # it has its old row where other records have the new one
        else:
            holders = {path[:length] for path in self._markers for length in range(len(path) + 1)}
            paths = (field_path(path, self._target) for path, _ in deleted.leaves())
            self._delete_gaps = [path for path in paths if path in holders]

    def row(self, value: bytes | None) -> dict[str, object] | None:
        """As `Plan.row` gives it. Raises ValueError for a record in another format."""
        if value is None:
            return None
        found = self._read(value)
        if found is None and self._has_fields:
            return None
        if self._delete_mark and look_up(found, self._delete_mark[0]) == self._delete_mark[1]:
            return None
        if self._delete_gaps and all(look_up(found, path) is None for path in self._delete_gaps):
            return None
        row: dict[str, object] = {}
        for name, path, placeholder in self._read_back:
            if (cell := look_up(found, path)) is not None:
                row[name] = UNAVAILABLE if cell == placeholder else cell
        for holder, known in self._known_fields.items():
            fields = look_up(found, holder) or {}
            row |= {name: fields[name] for name in sorted(fields.keys() - known) if fields[name] is not None}
        return row

    def _read(self, value: bytes) -> object:
        if self._is_envelope:
            return self._target.read_envelope(value)
        found = self._target.read(value)
        if found is None:
            return None
        if self._has_fields and not isinstance(found, dict):
            raise ValueError("the record holds no row")
        if () in self._known_fields and "after" in found and "after" not in self._known_fields[()]:
            source = found.get("source")
            if isinstance(source, dict) and "version" in source:
                raise ValueError("the record is an envelope, not a flat row")
        return found

    @cached_property
    def hasher(self) -> RowHasher:
        """Gives two records one digest exactly if `row` reads the same row from them."""
        target, mark = self._target, self._delete_mark
        placeholders = {
            path: target.hash_of(schema, marker) if marker else 0
            for path, (schema, marker) in self._markers.items()
        }
        shape = RowShape(
            placeholders,
            known=[(*holder, name) for holder, names in self._known_fields.items() for name in names],
            delete_mark=(mark[0], target.hash_of(STRING, mark[1])) if mark else None,
            delete_gaps=self._delete_gaps,
            is_envelope=self._is_envelope,
        )
        return target.hasher(shape)

    @cached_property
    def _read_back(self) -> list[tuple[str, Path, object]]:
        """Each column's name, where the new row has it, and its placeholder as that is read from a record."""
        uses = Counter(self._names)
        fields = []
        for name, (path, (schema, marker)) in zip(self._names, self._markers.items(), strict=True):
            placeholder = self._target.as_read(schema, marker) if marker else None
            fields.append((name if uses[name] == 1 else path[-1], path, placeholder))
        return fields


def _names_in(holder: Path, paths: list[Path]) -> list[str]:
    return [path[len(holder)] for path in paths if path[: len(holder)] == holder]


def _is_envelope(paths: list[Path]) -> bool:
    outer = [("after",) if path[0] == "after" else path for path in paths]
    return list(dict.fromkeys(outer))[:3] == _ENVELOPE_START


def _distinguishing_constant(deleted: Part, rows: list[Part]) -> tuple[Path, str] | None:
    others = [dict(row.leaves()) for row in rows]
    for path, leaf in deleted.leaves():
        is_shared = any(path in row and row[path].value == leaf.value for row in others)
        if isinstance(leaf.value, str) and not is_shared:
            return path, leaf.value
    return None
