"""Lets a column of a PostgreSQL target change its type under the user's views.

PostgreSQL refuses that while a view uses the column. So the views are dropped and made again in the same
transaction, with their owners, options, comments and grants. If one cannot be made again as it was, the
transaction fails, and nothing is lost.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psycopg

from walferry.consumer import SetupError
from walferry.mirror.databases.database import TargetDatabase

# Each view comes after all that it reads. A materialized view is left out, as is one with a trigger or a rule
# of its own, or whose owner the mirror's role cannot act for. PostgreSQL's error then names it.
_VIEWS = """
    WITH RECURSIVE users (oid, depth) AS (
        SELECT ev_class, 1 FROM unnest($1::text[], $2::text[]) AS changed (relation, name)
        JOIN pg_attribute ON attrelid = relation::regclass AND attname = name
        JOIN pg_depend ON (refclassid, refobjid, refobjsubid) = ('pg_class'::regclass, attrelid, attnum)
        JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid)
        UNION
        SELECT ev_class, depth + 1 FROM users u
        JOIN pg_depend ON (refclassid, refobjid) = ('pg_class'::regclass, u.oid)
        JOIN pg_rewrite r ON (classid, objid) = ('pg_rewrite'::regclass, r.oid) AND ev_class <> u.oid
        WHERE depth < 100)
    SELECT c.oid, format('%s.%I', relnamespace::regnamespace, relname) FROM users JOIN pg_class c USING (oid)
    WHERE relkind = 'v' AND pg_has_role(relowner, 'USAGE') AND NOT relhastriggers
      AND (SELECT count(*) FROM pg_rewrite WHERE ev_class = c.oid) = 1
    GROUP BY c.oid, relnamespace, relname ORDER BY max(depth), c.oid"""
_GRANTEE = "CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END"
_OPTION = "CASE WHEN is_grantable THEN 'WITH GRANT OPTION' END"
_DEFINITION = """
    SELECT format('CREATE VIEW %s %s AS %s', $2::text, 'WITH (' || array_to_string(reloptions, ', ') || ')',
                  pg_get_viewdef(oid)),
           format('ALTER VIEW %s OWNER TO %s', $2::text, relowner::regrole)
    FROM pg_class WHERE oid = $1::oid"""
_GRANTS_AND_COMMENTS = f"""
    SELECT format('GRANT %s ON %s TO %s %s', privilege_type, $2::text, {_GRANTEE}, {_OPTION})
    FROM pg_class, aclexplode(relacl) WHERE oid = $1::oid AND grantee <> relowner
    UNION ALL
    SELECT format('GRANT %s (%I) ON %s TO %s %s', privilege_type, attname, $2::text, {_GRANTEE}, {_OPTION})
    FROM pg_attribute, aclexplode(attacl) WHERE attrelid = $1::oid
    UNION ALL
    SELECT format('ALTER VIEW %s ALTER %I SET DEFAULT %s', $2::text, attname, pg_get_expr(adbin, adrelid))
    FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum) WHERE adrelid = $1::oid
    UNION ALL
    SELECT format('COMMENT ON %s IS %L',
                  coalesce('COLUMN ' || $2::text || '.' || quote_ident(attname), 'VIEW ' || $2::text),
                  description)
    FROM pg_description LEFT JOIN pg_attribute ON (attrelid, attnum) = (objoid, objsubid)
    WHERE (classoid, objoid) = ('pg_class'::regclass, $1::oid)"""
# ALTER DEFAULT PRIVILEGES may open a new view to more roles than could read the old one.
_DEFAULT_GRANTS = f"""
    SELECT DISTINCT format('REVOKE ALL ON %s FROM %s', $1::text, {_GRANTEE})
    FROM pg_class, aclexplode(relacl) WHERE oid = $1::text::regclass AND grantee <> relowner"""


@contextmanager
def views_remade(database: TargetDatabase, columns: Sequence[tuple[str, str]]) -> Iterator[None]:
    """Within the block, no view uses these columns. Each is given as its table in SQL, and its name."""
    views = []
    for oid, name in database.execute(
        _VIEWS, [[table for table, _ in columns], [column for _, column in columns]]
    ):
        [definition] = database.execute(_DEFINITION, [oid, name])
        views.append((name, definition, database.execute(_GRANTS_AND_COMMENTS, [oid, name])))
    for name, _, _ in reversed(views):
        database.execute(f"DROP VIEW {name}")
    yield
    for name, definition, grants in views:
        try:
            for statement in definition:
                database.execute(statement)
            for (statement,) in database.execute(_DEFAULT_GRANTS, [name]) + grants:
                database.execute(statement)
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            raise SetupError(
                f"view {name} cannot be made again for the new type: {error.diag.message_primary}",
                fix="drop that view in the target, let the mirror pass the migration, and create it again",
            ) from None
