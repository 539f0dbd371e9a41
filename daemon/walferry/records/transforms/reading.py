"""Finds the row in a value that the steps have reshaped, so that its topic can be compared with its table."""

from functools import cached_property

from walferry.records._kernel import RowHasher, Variant
from walferry.records.formats.schemas import Schema
from walferry.records.plans.plan import UNAVAILABLE
from walferry.records.transforms.binding import look_up
from walferry.records.transforms.drafts import Drafts
from walferry.records.transforms.parts import Path

_ENVELOPE_START = [("before",), ("after",), ("source", "version")]  # by which the kernel knows an envelope
_WITH_A_ROW = (Variant.CREATE, Variant.READ, Variant.UPDATE, Variant.UPDATE_WITH_BEFORE)


class RowReader:
    def __init__(self, drafts: Drafts) -> None:
        self._drafts = drafts
        self._created, self._deleted = drafts[Variant.CREATE].value, drafts[Variant.DELETE].value
        self._target, self._placeholder = drafts.context.value_format, drafts.context.settings.placeholder

    def row(self, value: bytes) -> dict[str, object] | None:
        found = self._target.read(value)
        if isinstance(self._created.value, dict) and not isinstance(found, dict):
            raise ValueError("the record holds no row")
        if self._delete_mark and look_up(found, self._delete_mark[0], self._target) == self._delete_mark[1]:
            return None
        if self._delete_gaps and all(
            look_up(found, path, self._target) is None for path in self._delete_gaps
        ):
            return None
        return {
            name: UNAVAILABLE if cell == placeholder else cell
            for name, path, placeholder in self._read_back
            if (cell := look_up(found, path, self._target)) is not None
        }

    def hasher(self) -> RowHasher | None:
        """None unless the row's fields are the value's own, or are still in an envelope's `after`."""
        if () in self._markers:
            return None
        columns = {path[-1]: each for path, each in self._markers.items()}
        places = {path[:-1] for path in self._markers}
        if places == {("after",)} and self._is_envelope:
            return self._target.hasher(columns, flat=False, delete_mark=None)
        if places != {()} or self._delete_gaps:
            return None
        match self._delete_mark:
            case None:
                return self._target.hasher(columns, flat=True, delete_mark=None)
            case ((name,), text) if name not in columns:
                return self._target.hasher(columns, flat=True, delete_mark=(name, text))
        return None

    @property
    def shows_deletes(self) -> bool:
        """Whether a delete's own record can be told from a row."""
        return bool(self._delete_mark) or not self._shares_paths

    @property
    def _is_envelope(self) -> bool:
        paths = [("after",) if path[0] == "after" else path for path, _ in self._created.leaves()]
        return list(dict.fromkeys(paths))[:3] == _ENVELOPE_START

    @cached_property
    def _delete_gaps(self) -> list[Path]:
        """Where a delete has a null in place of the new row, if nothing else shows that it is one."""
        if self._delete_mark or self._deleted.value is None or self._shares_paths:
            return []
        holders = {path[:length] for path in self._markers for length in range(len(path) + 1)}
        return [path for path, _ in self._deleted.leaves() if path in holders]

    @cached_property
    def _delete_mark(self) -> tuple[Path, str] | None:
        """A field, such as `op`, with a constant that a delete has and that no record of a row has."""
        rows = [dict(self._drafts[variant].value.leaves()) for variant in _WITH_A_ROW]
        return next(
            (
                (path, leaf.value)
                for path, leaf in self._deleted.leaves()
                if isinstance(leaf.value, str)
                and all(path not in row or row[path].value != leaf.value for row in rows)
            ),
            None,
        )

    @cached_property
    def _shares_paths(self) -> bool:
        """Whether a delete has its old row where other records have the new one."""
        return any(path in self._markers for path, _, _ in self._deleted.cells())

    @cached_property
    def _markers(self) -> dict[Path, tuple[Schema, object]]:
        """Each field of the new row, with its schema and what stands for an unchanged value, if anything."""
        return {
            path: (
                schema,
                cell.mask is None and cell.mapping.described(schema).unavailable(self._placeholder),
            )
            for path, schema, cell in self._created.cells()
        }

    @cached_property
    def _read_back(self) -> list[tuple[str, Path, object]]:
        """Each column's name, where the new row has it, and its placeholder as that is read from a record."""
        names = [cell.column.name for _, _, cell in self._created.cells()]
        return [
            (
                name if names.count(name) == 1 else path[-1],
                path,
                self._target.as_read(schema, marker) if marker else None,
            )
            for name, (path, (schema, marker)) in zip(names, self._markers.items(), strict=True)
        ]
