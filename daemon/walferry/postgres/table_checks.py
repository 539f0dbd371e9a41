"""Whether the published tables are fit to carry, and what their topics will lack.

It covers the role's rights, replica identities, the rows and columns that PostgreSQL does not send, and the
tables that the pipeline does not carry.
"""

import json
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from psycopg import sql
from psycopg.rows import class_row
from psycopg.sql import Identifier

from walferry.errors import Advice, SetupError
from walferry.fixes import Command, Fix
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection
from walferry.postgres.publishable import HAS_IDENTITY, MOST_NAMED, identity_findings, publishable_tables
from walferry.replication.publications import PlannedTable, covering_publications
from walferry.settings import Settings
from walferry.settings.values import matches_any

# The right to something that was dropped since the snapshot is null.
_UNREADABLE = """
    SELECT c.oid, format('%%I.%%I', nspname, relname), quote_ident(nspname), quote_ident(current_user),
           has_schema_privilege(n.oid, 'USAGE') IS NOT FALSE,
           has_any_column_privilege(c.oid, 'SELECT') IS NOT FALSE AND NOT EXISTS (
               SELECT FROM pg_attribute WHERE attrelid = c.oid AND columns::jsonb ? attname
                                          AND NOT has_column_privilege(c.oid, attnum, 'SELECT')),
           row_security_active(c.oid)
    FROM unnest(%s::oid[], %s::text[]) AS wanted (oid, columns)
    JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
"""
_UPDATING_PUBLICATIONS = """
    SELECT pubname, coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false) FROM pg_publication p
    WHERE pubname = ANY(%s) AND (pubupdate OR pubdelete)
"""

_CHILD_TABLES = """
    SELECT c.oid, nspname || '.' || c.relname AS name, format('%%I.%%I', nspname, c.relname) AS quoted,
           inhparent AS parent, c.relispartition AS is_partition, c.relkind = 'f' AS is_foreign,
           c.relpersistence = 'u' AS is_unlogged, {pending} AS is_detaching,
           {has_identity} AS has_identity, inhparent::regclass::text AS parent_quoted,
           ARRAY(SELECT nspname || '.' || relname FROM pg_class JOIN pg_namespace s ON s.oid = relnamespace
                 WHERE pg_class.oid = inhparent
                    OR pg_class.oid IN (SELECT relid FROM pg_partition_ancestors(inhparent))) AS lineage
    FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p', 'f') AND c.relpersistence <> 't'
      AND (NOT c.relispartition OR c.relkind = 'f' OR (c.relkind, c.relpersistence) = ('r', 'u') OR {pending})
    ORDER BY 2, inhseqno
"""


_RELATIONS = """
    SELECT c.oid, nspname || '.' || relname AS name, inhparent AS parent,
           relkind IN ('r', 'p') AS is_table, relpersistence = 'p' AS is_logged
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    LEFT JOIN pg_inherits ON inhrelid = c.oid AND relispartition
    WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND relpersistence <> 't' AND c.oid >= 16384
    ORDER BY nspname, relname
"""


class _Access(NamedTuple):
    """What our role may do with a carried table, or with one of its partitions. Names are quoted for SQL."""

    carried_oid: int
    table: str
    schema: str
    role: str
    may_use_schema: bool
    may_select: bool
    has_row_security: bool

    @property
    def is_granted(self) -> bool:
        return self.may_use_schema and self.may_select


def check_readable(connection: Connection, tables: Sequence[SourceTable]) -> Iterator[SetupError]:
    """The problems of `unreadable`, with one in place of many missing grants."""
    accesses = _accesses(connection, tables)
    denied = [access for access in accesses if not access.is_granted]
    if len(denied) > MOST_NAMED:
        role, schemas = denied[0].role, ", ".join(sorted({access.schema for access in denied}))
        grants = f"GRANT pg_read_all_data TO {role};"
        if connection.info.server_version < 140000:
            grants = f"GRANT USAGE ON SCHEMA {schemas} TO {role};"
            grants += f" GRANT SELECT ON ALL TABLES IN SCHEMA {schemas} TO {role};"
        yield SetupError(
            f"role {role} may not read {len(denied)} tables, such as {denied[0].table}",
            fix=Fix(
                "run: ",
                Command(grants, "sql"),
                " or, for the published tables alone, the script of `walferry setup`",
            ),
            reason="rights",
        )
    else:
        yield from map(_missing_grant, denied)
    yield from (_hidden_rows(access) for access in accesses if access.has_row_security)


def unreadable(connection: Connection, tables: Sequence[SourceTable]) -> Iterator[tuple[int, SetupError]]:
    """Each problem, with the oid of the carried table that it belongs to."""
    for access in _accesses(connection, tables):
        if not access.is_granted:
            yield access.carried_oid, _missing_grant(access)
        if access.has_row_security:
            yield access.carried_oid, _hidden_rows(access)


def _accesses(connection: Connection, tables: Sequence[SourceTable]) -> list[_Access]:
    """A copy reads the leaves. Reading a value again goes through the table itself."""
    wanted = {
        oid: each.published
        for each in tables
        for oid in (each.published.oid, *(leaf.oid for leaf in each.published.leaves))
    }
    columns = [json.dumps(each.columns) for each in wanted.values()]
    rows = connection.execute(_UNREADABLE, [list(wanted), columns])
    return [_Access(wanted[oid].oid, *rest) for oid, *rest in rows]


def _missing_grant(access: _Access) -> SetupError:
    grants = []
    if not access.may_use_schema:
        grants.append(f"GRANT USAGE ON SCHEMA {access.schema} TO {access.role};")
    if not access.may_select:
        grants.append(f"GRANT SELECT ON {access.table} TO {access.role};")
    what = f"role {access.role} may not read {access.table}"
    return SetupError(what, fix=Fix("run: ", Command(" ".join(grants), "sql")), reason="rights")


def _hidden_rows(access: _Access) -> SetupError:
    return SetupError(
        f"row security hides rows of {access.table} from role {access.role}",
        why="The stream sends every row, and a copy would silently lack some.",
        fix=Fix("run: ", Command(f"ALTER ROLE {access.role} BYPASSRLS;", "sql")),
        reason="rights",
    )


def check_identities(connection: Connection, publications: Collection[str]) -> Iterator[Advice]:
    """It covers excluded tables too, since PostgreSQL knows nothing of our settings."""
    doubtful = publishable_tables(connection, only_doubtful=True)
    if not doubtful:
        return
    rows = connection.execute(_UPDATING_PUBLICATIONS, [list(publications)])
    sends_generated: dict[str, bool] = dict(rows.fetchall())
    covering = covering_publications(connection, list(sends_generated), [table.oid for table in doubtful])
    published = [table for table in doubtful if covering.get(table.oid)]
    why = "PostgreSQL rejects UPDATE and DELETE on such a table while it is published, even if excluded."
    for what, fix in identity_findings(published):
        yield Advice(what, why=why, fix=fix)
    for table in published:
        for name in covering[table.oid]:
            if table.needs_generated_columns and not sends_generated[name]:
                quoted = sql.Identifier(name).as_string(connection)
                yield Advice(
                    f"the replica identity of {table.quoted} needs a generated column that is not published",
                    why=why,
                    fix=f"add a primary key, or run: ALTER PUBLICATION {quoted}"
                    " SET (publish_generated_columns = stored);",
                )


class _ChildTable(NamedTuple):
    """A table whose rows a query on its parent may return, and that the stream may not send."""

    oid: int
    name: str
    quoted: str
    parent: int
    is_partition: bool
    is_foreign: bool
    is_unlogged: bool
    is_detaching: bool
    has_identity: bool
    parent_quoted: str
    lineage: list[str]

    @property
    def selecting_names(self) -> list[str]:
        """The names by which WALFERRY_TABLES can ask for its rows."""
        return [*self.lineage, self.name] if self.is_partition else self.lineage


def unsent_columns(table: PlannedTable, server_version: int) -> Iterator[Advice]:
    """The table's generated columns that PostgreSQL leaves out of the stream, and that its topic so lacks."""
    for column in table.unsent_columns:
        what = f"generated column {table.schema}.{table.name}.{column.name} is not published"
        if not column.is_stored:
            yield Advice(
                what, why="PostgreSQL never sends a virtual column.", fix="have consumers compute it"
            )
        elif server_version < 180000:
            why = "PostgreSQL sends generated columns only from version 18 on."
            yield Advice(what, why=why, fix="have consumers compute it, or upgrade PostgreSQL")
        else:
            statements = " ".join(
                f"ALTER PUBLICATION {Identifier(name).as_string()} SET (publish_generated_columns = stored);"
                for name in table.publications
            )
            yield Advice(what, why="Its publication leaves generated columns out.", fix=f"run: {statements}")


def left_out(connection: Connection, settings: Settings, publications: Collection[str]) -> Iterator[Advice]:
    """The tables below a carried table whose rows do not reach its topic."""
    pending = "inhdetachpending" if connection.info.server_version >= 140000 else "false"
    query = _CHILD_TABLES.format(pending=pending, has_identity=HAS_IDENTITY)
    children = [
        child
        for child in connection.cursor(row_factory=class_row(_ChildTable)).execute(query, [])
        if any(map(settings.selects, child.selecting_names))
        and not matches_any(settings.exclude_tables, child.name)
    ]
    if not children:
        return
    oids = {oid for child in children for oid in (child.oid, child.parent)}
    covering = covering_publications(connection, list(publications), oids)
    for child in children:
        if covering.get(child.parent) and (child.is_partition or not covering.get(child.oid)):
            yield _left_out_advice(child, covering[child.parent][0], settings)


def _left_out_advice(child: _ChildTable, publication: str, settings: Settings) -> Advice:
    table, parent = child.quoted, child.parent_quoted
    if child.is_detaching:
        return Advice(
            f"partition {table} is being detached from {parent}, so its rows no longer count as that table's",
            why="A DETACH PARTITION CONCURRENTLY is still waiting, or it was interrupted.",
            fix=f"if it was interrupted, run: ALTER TABLE {parent} DETACH PARTITION {table} FINALIZE;",
        )
    what = (
        f"the rows of {table}, a {'partition' if child.is_partition else 'child'} of {parent}, are not sent"
    )
    accept = f"to accept that, add {child.name} to WALFERRY_EXCLUDE_TABLES"
    if child.is_foreign:
        why = "It is a foreign table, whose changes are not in this server's WAL."
        return Advice(what, why=why, fix=f"move its rows to an ordinary table, or {accept}")
    # Without an identity, publishing it would make PostgreSQL reject its updates and deletes.
    steps = [] if child.has_identity else [f"ALTER TABLE {table} REPLICA IDENTITY FULL;"]
    if child.is_unlogged:
        steps.append(f"ALTER TABLE {table} SET LOGGED;")
        why = "It is UNLOGGED, so its changes are not in the WAL."
        return Advice(what, why=why, fix=f"run: {' '.join(steps)} or, {accept}")
    steps.append(f"ALTER PUBLICATION {Identifier(publication).as_string()} ADD TABLE ONLY {table};")
    selecting = "" if settings.selects(child.name) else f"add {child.name} to WALFERRY_TABLES, and "
    why = "A publication takes in only the children that a table has when it is added."
    return Advice(what, why=why, fix=f"{selecting}run: {' '.join(steps)} or, {accept}")


class NamedRelation(NamedTuple):
    """A table, a view or a foreign table. Only a partition has a `parent`."""

    oid: int
    name: str
    parent: int | None
    is_table: bool
    is_logged: bool


class Inventory:
    """All the tables of the database, and how each stands to those that the pipeline carries."""

    def __init__(self, relations: Iterable[NamedRelation], carried: Collection[int]) -> None:
        self.relations = {relation.oid: relation for relation in relations}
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
            yield parent
            oid = parent


def read_inventory(connection: Connection, carried: Collection[int]) -> Inventory:
    return Inventory(
        connection.cursor(row_factory=class_row(NamedRelation)).execute(_RELATIONS).fetchall(), carried
    )
