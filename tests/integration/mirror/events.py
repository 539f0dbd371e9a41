"""Tables and changes as `walferry.consumer` would give them, and a target to apply them to without Kafka."""

import itertools
import re
from contextlib import closing

from walferry.consumer import (
    UNAVAILABLE,
    Change,
    ColumnSchema,
    ColumnType,
    ConsumerProgress,
    Rebuild,
    SchemaChange,
    TableSchema,
)
from walferry.mirror.applying import Applier
from walferry.mirror.databases import database_at
from walferry.mirror.health import MirrorHealth
from walferry.mirror.options import MirrorOptions
from walferry.mirror.target.transactions import Target

_PLACES = itertools.count()


def kind(sql):
    if isinstance(sql, ColumnType):
        return sql
    if sql.endswith("[]"):
        element = kind(sql.removesuffix("[]"))
        return ColumnType(f"{element.name}[]", sql, kind="array", element=element)
    if digits := re.fullmatch(r"numeric\((\d+),(\d+)\)", sql):
        return ColumnType("numeric", sql, precision=int(digits[1]), scale=int(digits[2]))
    return ColumnType(sql.partition("(")[0], sql)


def table(name, columns, key=("id",), *, oid=1, schema="public"):
    """`columns` maps each name to a type, or to its number and a type."""
    numbered = (
        (column, *(spec if isinstance(spec, tuple) else (number, spec)))
        for number, (column, spec) in enumerate(columns.items(), 1)
    )
    described = tuple(ColumnSchema(number, column, kind(sql)) for column, number, sql in numbered)
    return TableSchema(oid, schema, name, described, tuple(key), "topic")


def new(of):
    return SchemaChange(None, of)


def insert(of, *values):
    return Change(of, "insert", values, partial=UNAVAILABLE in values)


def update(of, *values, old_key=None, old=None):
    return Change(of, "update", values, old, old_key, partial=UNAVAILABLE in values)


def delete(of, *values):
    """Takes the key, or the whole row of a table that has none."""
    return Change(of, "delete", None, None, values) if of.key else Change(of, "delete", None, values)


def reload(of, *changes):
    """What the consumer answers when the mirror asks for a Rebuild. The changes may be of any definition."""
    events, current = [Rebuild(of, "it was asked for")], of
    for change in changes:
        if change.table != current:
            events.append(SchemaChange(current, change.table))
        events.append(change)
        current = change.table
    return events if current == of else [*events, SchemaChange(current, of)]


def apply(url, *batches, pipeline="shop", followed=range(10), inconsistent=(), **options):
    """Commits each batch, in a session of its own as after a restart. Errors are those that a user sees.

    It returns the ids of the tables for which the mirror asks for a Rebuild.
    """
    tables = {oid: table("unknown", {}, key=(), oid=oid) for oid in followed}
    progress = ConsumerProgress(reasons=dict.fromkeys(inconsistent, "it is being copied"))
    with (
        closing(database_at(url)) as database,
        closing(Target(database, pipeline, MirrorOptions(**options))) as target,
    ):
        try:
            database.connect()
            target.load()
            if options:
                target.resume(dict.fromkeys(followed))
            with Applier(target, MirrorHealth(table_label=False)) as applier:
                for events in batches:
                    applier.apply(events)
                    for event in events:
                        definition = event.new if isinstance(event, SchemaChange) else event.table
                        if definition and definition.id in tables:
                            tables[definition.id] = definition
                    applier.commit(f"place {next(_PLACES)}", dict(tables), progress)
        except database.error as error:
            raise database.explain(error) from error
    return [oid for oid, _ in applier.take_reloads()]


def reasons(target):
    """What readers of the target are told about each table that is inconsistent."""
    return dict(
        target.rows(
            "SELECT table_name, inconsistent FROM walferry.mirror_tables WHERE inconsistent IS NOT NULL"
        )
    )
