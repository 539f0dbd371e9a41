"""Writes a `SetupPlan` as a commented psql script, which is safe to run twice.

The order protects the application. Each identity is set in a transaction of its own, since it locks its
table. The publication comes last, and commits only if every table in it then has an identity.
"""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Iterator

from walferry.errors import escaped
from walferry.postgres.publishable import PUBLISHED_WITHOUT_IDENTITY
from walferry.postgres.setup_plan import SetupPlan

_WIDTH = 105
_QUOTED_NAME = re.compile(r'"(?:[^"]|"")*"')


def setup_script(plan: SetupPlan) -> str:
    parts = (_opening, _identities, _role, _grants, _publication)
    return "\n".join(line for part in parts for line in part(plan)) + "\n"


def _opening(plan: SetupPlan) -> Iterator[str]:
    server = plan.server
    yield _comment(
        f"Prepares database {server.database} for walferry. Read it, and then run it with psql as "
        f"{server.administrator}. It is safe to run again, for example after a lock has timed out."
    )
    for warning in plan.warnings:
        yield "\n" + _comment(f"WARNING: {warning.what}. {warning.why} To mend that, {warning.fix}.")
    yield "\n\\set ON_ERROR_STOP on"
    yield "SET client_encoding = 'UTF8';"
    yield "SET standard_conforming_strings = on;"
    yield _comment("The application's statements queue behind a lock that this script waits for.")
    yield "SET lock_timeout = '2s';"


def _identities(plan: SetupPlan) -> Iterator[str]:
    lacking = [table for table in plan.tables if not table.has_identity]
    if not lacking or not plan.publication.needs_identities:
        return
    yield "\n" + _comment(
        "These tables have no replica identity. Without one, PostgreSQL rejects UPDATE and DELETE on a "
        "published table. Each statement locks its table for a moment, and rewrites nothing."
    )
    if indexed := [table for table in lacking if table.best_identity != "FULL"]:
        yield "\n" + _comment(
            "An existing index costs nothing more, and becomes the records' key. It must not be dropped."
        )
        yield from (_sql(table.identity_statement) for table in indexed)
    if keyless := [table for table in lacking if table.best_identity == "FULL"]:
        yield "\n" + _comment(
            "FULL has a cost: each UPDATE and DELETE also writes the whole old row to the WAL, large values "
            "included. The records have no key, so Kafka cannot compact them. A primary key avoids both."
        )
        yield from (_sql(table.identity_statement) for table in keyless)


def _role(plan: SetupPlan) -> Iterator[str]:
    role, attributes = plan.server.role, plan.server.role_attributes
    yield "\nBEGIN;\n"
    yield _comment(f"The role. This script gives it no password: in psql, type \\password {role}")
    yield _unless_done(f"CREATE ROLE {role} LOGIN;")
    if attributes and "LOGIN" not in attributes:
        yield _sql(f"ALTER ROLE {role} LOGIN;")
    if plan.server.is_rds:
        yield _sql(f"GRANT rds_replication TO {role};")
    elif "REPLICATION" not in attributes:
        yield _sql(f"ALTER ROLE {role} REPLICATION;")
    secured = [table for table in plan.tables if table.has_row_security]
    if secured and "BYPASSRLS" not in attributes:
        yield _comment(f"Row security, as on {secured[0].quoted}, would hide rows from a copy.")
        yield _sql(f"ALTER ROLE {role} BYPASSRLS;")
    yield _sql(f"GRANT CONNECT ON DATABASE {plan.server.database} TO {role};")


def _grants(plan: SetupPlan) -> Iterator[str]:
    server, role = plan.server, plan.server.role
    yield "\n" + _comment(
        "walferry reads tables to copy them, and for large values that an UPDATE leaves out."
    )
    if plan.publication.has_all_tables and server.is_superuser and server.major >= 14:
        yield _comment("This covers later tables too, and every database that the role may connect to.")
        yield _sql(f"GRANT pg_read_all_data TO {role};")
        return
    creators = _creators(plan)
    if schemas := sorted({table.quoted_schema for table in plan.tables} | creators.keys()):
        yield _sql(f"GRANT USAGE ON SCHEMA {', '.join(schemas)} TO {role};")
    if plan.tables:
        yield _sql(f"GRANT SELECT ON{_listed(table.quoted for table in plan.tables)}\nTO {role};")
    if creators:
        yield _comment(
            "A new table or partition inherits no grant. These cover any that the roles named here create."
        )
    if plan.publication.has_all_tables:
        owners = ", ".join(sorted(set().union(*creators.values(), [server.administrator])))
        yield _sql(f"ALTER DEFAULT PRIVILEGES FOR ROLE {owners} GRANT USAGE ON SCHEMAS TO {role};")
        yield _sql(f"ALTER DEFAULT PRIVILEGES FOR ROLE {owners} GRANT SELECT ON TABLES TO {role};")
        return
    for schema, roles in creators.items():
        yield _sql(
            f"ALTER DEFAULT PRIVILEGES FOR ROLE {', '.join(sorted(roles))} IN SCHEMA {schema}"
            f" GRANT SELECT ON TABLES TO {role};"
        )


def _creators(plan: SetupPlan) -> dict[str, set[str]]:
    """The schemas in which a new table may be published without being listed, and who makes tables there."""
    creators: dict[str, set[str]] = defaultdict(set)
    for schema in plan.schemas:
        if plan.publication.has_all_tables or schema.oid in plan.publication.schema_oids:
            creators[schema.quoted] = {plan.server.administrator, schema.owner or plan.server.administrator}
    whole = set(creators)
    for table in plan.tables:
        if table.quoted_schema in whole or table.ancestors or not table.stores_rows:
            creators[table.quoted_schema] |= {plan.server.administrator, table.owner}
    return creators


def _publication(plan: SetupPlan) -> Iterator[str]:
    name, publication = plan.server.publication, plan.publication
    if publication.has_all_tables or publication.schema_oids:
        later = (
            "The publication takes in later tables by itself. PostgreSQL will reject the application's "
            "UPDATE and DELETE on any that has no primary key, until you give it REPLICA IDENTITY FULL."
        )
    else:
        later = (
            "The publication lists its tables, so a later table is not published, and its statements are not "
            "affected. To add one, run `walferry setup` with its name."
        )
    yield "\n" + _comment(later)
    if any(not table.stores_rows for table in plan.tables):
        yield _comment(
            "A later partition is published at once. It inherits a primary key, but not REPLICA IDENTITY "
            "FULL: without either, PostgreSQL will reject UPDATE and DELETE on it."
        )
    if plan.is_new:
        options = "publish_via_partition_root"
        if publication.sends_generated_columns:
            options += ", publish_generated_columns = stored"
        yield _unless_done(f"CREATE PUBLICATION {name}{_contents(plan)}\nWITH ({options});")
    else:
        for table in plan.to_list:
            yield _unless_done(f"ALTER PUBLICATION {name} ADD TABLE ONLY {table.quoted};")
    yield "\n" + _comment(
        "Publish nothing if a table without an identity has appeared since this was written."
    )
    query = PUBLISHED_WITHOUT_IDENTITY.format(publication=_unicode_quoted(plan.publication_name, "'"))
    yield _block(
        f"DECLARE keyless text := (\n{textwrap.indent(query, '    ')});\n"
        "BEGIN\n"
        "    IF keyless IS NOT NULL THEN\n"
        "        RAISE 'table % has no replica identity', keyless USING HINT = 'Run walferry setup again.';\n"
        "    END IF;\n"
        "END"
    )
    yield "\nCOMMIT;"


def _contents(plan: SetupPlan) -> str:
    if plan.publication.has_all_tables:
        return " FOR ALL TABLES"
    whole = [schema.quoted for schema in plan.schemas if schema.oid in plan.publication.schema_oids]
    parts = [f"TABLES IN SCHEMA {', '.join(whole)}"] if whole else []
    if plan.to_list:
        parts.append("TABLE" + _listed(f"ONLY {table.quoted}" for table in plan.to_list))
    return f" FOR {', '.join(parts)}" if parts else ""


def _listed(items: Iterable[str]) -> str:
    return ",".join(f"\n    {item}" for item in items)


def _comment(text: str) -> str:
    lines = textwrap.wrap(escaped(text), _WIDTH, break_long_words=False, break_on_hyphens=False)
    return "\n".join(f"-- {line}" for line in lines)


def _unless_done(statement: str) -> str:
    """PostgreSQL has no IF NOT EXISTS for roles and publications."""
    body = textwrap.indent(_sql(statement), "    ")
    return _block(f"BEGIN\n{body}\nEXCEPTION WHEN duplicate_object THEN NULL; END")


def _block(code: str) -> str:
    tag = "$do$"
    while tag in code:  # a name may have it
        tag = f"{tag[:-1]}_$"
    return f"DO {tag} {code} {tag};"


def _sql(statement: str) -> str:
    """Spells out the characters of quoted names that are invisible, or could steer a terminal."""

    def visible(name: re.Match[str]) -> str:
        return _unicode_quoted(name[0][1:-1].replace('""', '"'), '"')

    return _QUOTED_NAME.sub(visible, statement)


def _unicode_quoted(text: str, quote: str) -> str:
    text = text.replace(quote, quote * 2)
    if text.isprintable():
        return f"{quote}{text}{quote}"
    spelt = "".join(char if char.isprintable() and char != "\\" else f"\\+{ord(char):06X}" for char in text)
    return f"U&{quote}{spelt}{quote}"
