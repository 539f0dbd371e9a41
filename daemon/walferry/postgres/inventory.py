"""All the tables of the database, and how each stands to those that the pipeline carries."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

from psycopg.rows import class_row

from walferry.postgres.connections import Connection

_RELATIONS = """
    SELECT c.oid, nspname || '.' || relname AS name, inhparent AS parent,
           relkind IN ('r', 'p') AS is_table, relpersistence = 'p' AS is_logged
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    LEFT JOIN pg_inherits ON inhrelid = c.oid AND relispartition
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't' AND c.oid >= 16384
    ORDER BY nspname, relname
"""


class NamedRelation(NamedTuple):
    oid: int
    name: str
    parent: int | None
    is_table: bool
    is_logged: bool


class Inventory:
    def __init__(self, connection: Connection, carried: Collection[int]) -> None:
        rows = connection.cursor(row_factory=class_row(NamedRelation)).execute(_RELATIONS)
        self.relations = {relation.oid: relation for relation in rows}
        self._carried = self.relations.keys() & carried
        # The partitioned tables whose partitions are carried under their own names, each with one of those.
        self._split = {above: oid for oid in sorted(self._carried) for above in self._ancestors(oid)}

    def carried_as(self, oid: int) -> str | None:
        """A name under which rows of this relation are carried: its own, a root's or a partition's."""
        root = next((each for each in (oid, *self._ancestors(oid)) if each in self._carried), None)
        carrier = root or self._split.get(oid)
        return self.relations[carrier].name if carrier else None

    def not_carried(self) -> Iterator[NamedRelation]:
        """A partitioned table stands for its partitions."""
        for oid, relation in self.relations.items():
            is_topmost = relation.parent is None or relation.parent in self._split
            if relation.is_table and is_topmost and not self.carried_as(oid):
                yield relation

    def _ancestors(self, oid: int) -> Iterator[int]:
        while (parent := self.relations[oid].parent) in self.relations:
            yield (oid := parent)
