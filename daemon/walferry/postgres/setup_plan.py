"""Decides, from the catalog, what `walferry setup` must prepare. `setup_script` writes it down as SQL."""

import difflib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from psycopg.rows import class_row

from walferry.errors import Advice, SetupError
from walferry.postgres.connections import Connection
from walferry.postgres.publishable import PublishableTable, families, publishable_tables
from walferry.replication.publications import covering_publications
from walferry.settings import SourceSettings
from walferry.settings.source import NAME_BYTES
from walferry.settings.values import Pattern, matches_any

_SERVER = """
    SELECT quote_ident(current_database()) AS database, quote_ident(current_user) AS administrator,
           quote_ident(%(role)s) AS role, quote_ident(%(publication)s) AS publication,
           current_setting('server_version_num')::int / 10000 AS major,
           current_setting('is_superuser')::bool AS is_superuser,
           to_regrole('rds_replication') IS NOT NULL AS is_rds,
           ARRAY(SELECT unnest(ARRAY[CASE WHEN rolcanlogin THEN 'LOGIN' END,
                                     CASE WHEN rolreplication OR rolsuper THEN 'REPLICATION' END,
                                     CASE WHEN rolbypassrls OR rolsuper THEN 'BYPASSRLS' END])
                 FROM pg_roles WHERE rolname = %(role)s) AS role_attributes
"""
# The owner of `public` is pg_database_owner, which stands for the database's owner and creates nothing.
_SCHEMAS = """
    SELECT n.oid, nspname AS name, quote_ident(nspname) AS quoted,
           CASE WHEN pg_has_role(owner, 'USAGE') THEN owner::regrole::text END AS owner
    FROM pg_namespace n JOIN pg_database ON datname = current_database(),
         LATERAL (SELECT CASE WHEN nspowner = to_regrole('pg_database_owner') THEN datdba
                              ELSE nspowner END AS owner) AS o
    WHERE nspname !~ '^pg_' AND nspname <> 'information_schema' ORDER BY nspname
"""
_PUBLICATION = """
    SELECT puballtables AS has_all_tables, pubupdate OR pubdelete AS needs_identities,
           coalesce(to_jsonb(p) ->> 'pubgencols' = 's', false) AS sends_generated_columns,
           {schemas} AS schema_oids
    FROM pg_publication p WHERE pubname = %s
"""
_WRITTEN_TABLE = """
    SELECT min(c.oid::regclass::text) FROM pg_roles r, pg_class c
    WHERE rolname = %s AND NOT (rolreplication OR rolsuper) AND relkind IN ('r', 'p') AND c.oid >= 16384
      AND has_table_privilege(r.oid, c.oid, 'INSERT, UPDATE, DELETE')
      AND NOT has_table_privilege('public', c.oid, 'INSERT, UPDATE, DELETE')
"""
_PUBLISHED_SCHEMAS = "ARRAY(SELECT pnnspid FROM pg_publication_namespace WHERE pnpubid = p.oid)"


class Server(NamedTuple):
    """The server and the administrator's session. The names are quoted for SQL."""

    database: str
    administrator: str
    role: str
    publication: str
    major: int
    is_superuser: bool
    is_rds: bool
    role_attributes: list[str | None]


class Schema(NamedTuple):
    """A schema that users may have tables in."""

    oid: int
    name: str
    quoted: str
    owner: str | None  # if the administrator may act for it


class Publication(NamedTuple):
    """What a publication takes in by itself, and what it sends."""

    has_all_tables: bool
    needs_identities: bool
    sends_generated_columns: bool
    schema_oids: list[int]


@dataclass(frozen=True)
class SetupPlan:
    """The publication as it will be, and the tables that it will have."""

    server: Server
    publication_name: str
    publication: Publication
    is_new: bool
    schemas: list[Schema]
    tables: list[PublishableTable]
    """With their partitions."""
    to_list: list[PublishableTable]
    """Those that the publication must gain by name."""
    warnings: list[Advice]


def plan_setup(
    connection: Connection, settings: SourceSettings, role: str, patterns: Sequence[Pattern]
) -> SetupPlan:
    """With no pattern, it prepares what the publication has. If there is none yet, it prepares everything."""
    _check_names(role, settings.publications)
    [name] = settings.publications
    with connection.transaction():
        names = {"role": role, "publication": name}
        [server] = connection.cursor(row_factory=class_row(Server)).execute(_SERVER, names)
        schemas = connection.cursor(row_factory=class_row(Schema)).execute(_SCHEMAS).fetchall()
        query = _PUBLICATION.format(schemas=_PUBLISHED_SCHEMAS if server.major >= 15 else "'{}'::oid[]")
        existing = connection.cursor(row_factory=class_row(Publication)).execute(query, [name]).fetchone()
        tables = publishable_tables(connection)
        covering = covering_publications(connection, [name], [t.oid for t in tables]) if existing else {}
    if not patterns and not existing:
        patterns = [Pattern("*")]
    _check_patterns(patterns, tables, schemas)

    published = [table for table in tables if covering.get(table.oid)]
    sends_generated = existing.sends_generated_columns if existing else server.major >= 18
    wanted, warnings = [], []
    for family in families(tables, lambda table: matches_any(patterns, str(table)), settings.exclude_tables):
        if obstacle := _obstacle(family, server, sends_generated=sends_generated):
            warnings.append(obstacle)
        elif not covering.get(family[0].oid):
            wanted.append(family)
    oids = {table.oid for family in (published, *wanted) for table in family}
    taken = [table for table in tables if table.oid in oids]

    others = [table for table in tables if table.oid not in oids]
    publication = existing or _new_publication(server, patterns, schemas, others)
    whole = {schema.name for schema in schemas if schema.oid in publication.schema_oids}
    to_list = [root for root, *_ in wanted if not publication.has_all_tables and root.schema not in whole]
    if owners := sorted({table.owner for table in taken if not table.is_ours}):
        warnings.append(
            Advice(
                f"the script will fail for {server.administrator}, which does not own all of the tables",
                fix=f"run: GRANT {', '.join(owners)} TO {server.administrator};"
                " and then `walferry setup` again",
            )
        )
    return SetupPlan(server, name, publication, existing is None, schemas, taken, to_list, warnings)


def _new_publication(
    server: Server, patterns: Collection[Pattern], schemas: list[Schema], others: list[PublishableTable]
) -> Publication:
    """It takes in later tables by itself where it can: only a superuser may ask, and none can be left out."""
    has_all_tables = server.is_superuser and _asks_for_all(patterns) and not others
    whole = []
    if server.is_superuser and server.major >= 15 and not has_all_tables:
        incomplete = {table.schema for table in others}
        whole = [s.oid for s in schemas if _asks_for_schema(patterns, s) and s.name not in incomplete]
    return Publication(has_all_tables, True, server.major >= 18, whole)


def _asks_for_all(patterns: Collection[Pattern]) -> bool:
    return any(pattern.text in ("*", "*.*") for pattern in patterns)


def _asks_for_schema(patterns: Collection[Pattern], schema: Schema) -> bool:
    wildcards = [pattern for pattern in patterns if pattern.text.endswith(".*")]
    globs = [pattern for pattern in wildcards if not pattern.text.startswith("re:")]
    return _asks_for_all(patterns) or matches_any(globs, f"{schema.name}.")


def _obstacle(family: list[PublishableTable], server: Server, *, sends_generated: bool) -> Advice | None:
    """Why no replica identity would keep the application's statements working on this table."""
    what = f"{family[0].quoted} is left out, since PostgreSQL would reject UPDATE and DELETE on it"
    leaves = [table for table in family if table.stores_rows]
    if any(leaf.needs_primary_key for leaf in leaves):
        return Advice(
            what,
            why="A FULL replica identity includes its virtual generated column, which cannot be published.",
            fix="give it a primary key and REPLICA IDENTITY DEFAULT, and run `walferry setup` again",
        )
    if not sends_generated and any(leaf.needs_generated_columns for leaf in leaves):
        return Advice(
            what,
            why="Its replica identity includes a generated column, and the publication sends none.",
            fix=f"run: ALTER PUBLICATION {server.publication} SET (publish_generated_columns = stored);"
            " and then `walferry setup` again",
        )
    return None


def check_default_role(connection: Connection, role: str) -> None:
    """A pipeline is easily named like the application, whose role the script would give far more rights."""
    [(table,)] = connection.execute(_WRITTEN_TABLE, [role])
    if table:
        raise SetupError(
            f"role {role} may write to {table}, so it seems to be the application's",
            why="The script would let it read every published table and the WAL, past any row security.",
            fix="name a new role with --role. If the daemon is meant to use this one, give its name there",
        )


def _check_names(role: str, publications: Sequence[str]) -> None:
    if not 0 < len(role.encode()) <= NAME_BYTES or role.startswith("pg_") or role in ("public", "none"):
        raise SetupError(
            f"PostgreSQL allows no role named {role!r}",
            fix=f"give --role a name of up to {NAME_BYTES} bytes that does not start with pg_",
        )
    if len(publications) > 1:
        raise SetupError(
            "`walferry setup` prepares one publication at a time",
            fix="name only one in WALFERRY_PUBLICATIONS",
        )


def _check_patterns(
    patterns: Sequence[Pattern], tables: list[PublishableTable], schemas: list[Schema]
) -> None:
    names, problems = [str(table) for table in tables], []
    for pattern in patterns:
        if not any(map(pattern.matches, names)) and not any(_asks_for_schema([pattern], s) for s in schemas):
            choices = [*names, *(f"{schema.name}.*" for schema in schemas)]
            nearest = difflib.get_close_matches(pattern.text, choices, 1) or ["public.orders"]
            problems.append(
                SetupError(
                    f"{pattern} matches no table of this database that can be published",
                    why="Views, foreign tables and unlogged tables cannot be.",
                    fix=f"write schema.table without SQL's quotes, as in {nearest[0]}, or 'schema.*'",
                )
            )
    if problems:
        raise SetupError.of_all(problems)
