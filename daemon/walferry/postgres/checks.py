"""Whether a server, and the tables that it publishes, are fit to stream from."""

import json
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from psycopg import errors, sql

from walferry.errors import Advice, SetupError
from walferry.fixes import Command, Fix, alter_system
from walferry.postgres import server
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection, Connections
from walferry.postgres.failures import POOLER_FIX
from walferry.postgres.publishable import MOST_NAMED, identity_findings, publishable_tables
from walferry.postgres.releases import check_version
from walferry.replication import Slot
from walferry.replication.publications import covering_publications
from walferry.settings import Settings

Finding = SetupError | Advice

_POOLER_TRIES = 3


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

_SET_WAL_LEVEL = Command("ALTER SYSTEM SET wal_level = logical;", "sql")


def setting(connection: Connection, name: str) -> str | None:
    [(value,)] = connection.execute("SELECT current_setting(%s, true)", [name])
    return None if value is None else str(value)


def check_server(connection: Connection, settings: Settings) -> Iterator[Finding]:
    yield from check_version(connection.info.server_version)
    if _shares_sessions(connection, settings):
        yield SetupError(
            "a connection pooler stands between walferry and PostgreSQL",
            why="Replication, locks and snapshots each need a server connection of their own.",
            fix=POOLER_FIX,
            reason="server",
        )
    level = setting(connection, "wal_level")
    if not has_logical_wal(level, setting(connection, "effective_wal_level")):
        yield SetupError(
            f"wal_level is {level}",
            why="Only a logical WAL holds the changes of rows.",
            fix=Fix(
                "run: ",
                _SET_WAL_LEVEL,
                " and restart PostgreSQL"
                " (on RDS set rds.logical_replication = 1, on Cloud SQL cloudsql.logical_decoding = on, on"
                " Azure the server parameter wal_level; on Neon, enable logical replication for the project)",
            ),
            reason="server",
        )
    yield from check_not_synchronous(connection)
    yield from _check_slot(connection, settings)
    yield from _check_standby(connection)
    if (idle := setting(connection, "idle_replication_slot_timeout")) not in (None, "0"):
        yield Advice(
            f"idle_replication_slot_timeout is {idle}",
            why="If walferry is down or blocked for that long, its slot is lost and a reset follows.",
            fix=Fix(
                "unless that is longer than any outage, run: ",
                alter_system("idle_replication_slot_timeout", "0"),
            ),
        )
    if setting(connection, "max_slot_wal_keep_size") == "-1":
        yield Advice(
            "max_slot_wal_keep_size is unlimited",
            why="While walferry is down or blocked, its slot can fill the server's disk.",
            fix=Fix(
                "run, with a size that the disk can spare: ", alter_system("max_slot_wal_keep_size", "'50GB'")
            ),
        )


def _shares_sessions(connection: Connection, settings: Settings) -> bool:
    """A proxy that gives each client a backend of its own does no harm. A pooler lends ours to others."""
    ours = server.backend_pid(connection)
    if ours == connection.info.backend_pid:
        return False
    with Connections(settings) as connections:
        other = connections.sql()
        for _ in range(_POOLER_TRIES):
            with other.transaction():
                if server.backend_pid(other) == ours or server.backend_pid(connection) != ours:
                    return True
    return False


def try_plugin(connection: Connection) -> None:
    """Raises if output_plugin_libraries forbids pgoutput, a setting that an ordinary role may not read.

    The server loads the plugin before a new slot waits for anything, so a moment of a temporary one tells.
    """
    if setting(connection, "wal_level") != "logical":
        return
    name = f"walferry_trial_{secrets.token_hex(8)}"
    # The other checks say if no slot is free, or if this server cannot decode.
    expected = (errors.QueryCanceled, errors.LockNotAvailable, errors.ConfigurationLimitExceeded)
    with suppress(*expected, errors.ObjectNotInPrerequisiteState, errors.FeatureNotSupported):
        connection.execute(
            sql.SQL(
                "SET LOCAL statement_timeout = '500ms'; SELECT pg_drop_replication_slot(slot_name)"
                " FROM pg_create_logical_replication_slot({}, 'pgoutput', true)"
            ).format(name)
        )


def has_logical_wal(level: str | None, effective: str | None) -> bool:
    """A server that has an effective level raises it from replica when the first logical slot is made."""
    return level == "logical" or (level == "replica" and effective is not None)


def check_not_synchronous(connection: Connection) -> Iterator[SetupError]:
    [(listed, ours, in_recovery)] = connection.execute(
        "SELECT current_setting('synchronous_standby_names'), current_setting('application_name'),"
        " pg_is_in_recovery()"
    )
    if not in_recovery and {"*", ours.lower()} & standby_names(listed):
        yield SetupError(
            f"synchronous_standby_names ({listed}) matches walferry's connection ({ours})",
            why="Commits would wait for Kafka, and count walferry as a copy of the database.",
            fix="list the real standbys by name: ALTER SYSTEM SET synchronous_standby_names = 'standby1';",
            reason="server",
        )


def standby_names(listed: str) -> set[str]:
    names = re.findall(r'"((?:[^"]|"")*)"|([^\s,()"]+)', listed.lower())
    return {quoted.replace('""', '"') or bare for quoted, bare in names}


def _check_slot(connection: Connection, settings: Settings) -> Iterator[Finding]:
    slot, database = server.slot(connection, settings.slot), server.database(connection)
    [(slots, standbys)] = connection.execute(
        "SELECT count(*), count(*) FILTER (WHERE slot_type = 'physical') FROM pg_replication_slots"
        " WHERE plugin IS DISTINCT FROM 'pgrepack'"  # from PostgreSQL 19 on, REPACK has slots of its own
    )
    if slot is None and slots >= int(setting(connection, "max_replication_slots") or 0):
        yield SetupError(
            f"all {slots} replication slots are in use",
            fix=Fix(
                "drop an unused one with pg_drop_replication_slot, or run: ",
                Command(f"ALTER SYSTEM SET max_replication_slots = {slots + 5};", "sql"),
                " and restart PostgreSQL",
            ),
            reason="server",
        )
    if slot and (slot.plugin, slot.database) != ("pgoutput", database.name):
        kind = f"a {slot.plugin} slot of database {slot.database}" if slot.plugin else "a physical slot"
        yield SetupError(
            f"slot {settings.slot} is {kind}",
            why=f"walferry needs a pgoutput slot of database {database.name}.",
            fix="set WALFERRY_NAME or WALFERRY_SLOT to another name",
            reason="server",
        )
    if standbys and not database.in_recovery:
        yield from _check_failover(connection, settings.slot, slot)


def _check_failover(connection: Connection, name: str, slot: Slot | None) -> Iterator[Advice]:
    if connection.info.server_version < 170000:
        yield Advice(
            "a promotion of this server's standby would lose the slot",
            fix="upgrade to PostgreSQL 17 for failover slots; until then, run `walferry reset` after one",
        )
        return
    if slot and not slot.failover:
        yield Advice(
            f"slot {name} is not synchronised to standbys",
            fix=f"with walferry stopped, on a replication connection, run: "
            f"ALTER_REPLICATION_SLOT {name} (FAILOVER);",
        )
    if not setting(connection, "synchronized_standby_slots"):
        yield Advice(
            "synchronized_standby_slots is empty",
            why="walferry can publish a commit that the standby lacks, and a failover is then a gap.",
            fix="run: ALTER SYSTEM SET synchronized_standby_slots = '<slot of the standby>';"
            " and set sync_replication_slots = on and hot_standby_feedback = on on the standby",
        )


def _check_standby(connection: Connection) -> Iterator[Finding]:
    if not server.database(connection).in_recovery:
        return
    if connection.info.server_version < 160000:
        yield SetupError(
            "this server is a standby, and only PostgreSQL 16 and later decode there",
            fix="point WALFERRY_POSTGRES_URL at the primary",
            reason="server",
        )
    elif setting(connection, "effective_wal_level") == "replica":
        yield SetupError(
            "this server is a standby, and its primary does not write a logical WAL",
            why="Only a slot on the primary raises effective_wal_level by itself.",
            fix=Fix("run, on the primary: ", _SET_WAL_LEVEL, " and restart it"),
            reason="server",
        )
    elif setting(connection, "hot_standby_feedback") == "off":
        yield Advice(
            "hot_standby_feedback is off on this standby",
            why="A vacuum on the primary can invalidate the slot.",
            fix=Fix("run: ", alter_system("hot_standby_feedback", "on")),
        )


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
