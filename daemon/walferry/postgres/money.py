"""Warns of `money` whose decimal point records cannot put right.

PostgreSQL stores a count of the currency's smallest unit, and `lc_monetary` says where the point goes.
Our sessions print money in the C locale, which always shows two places, so records move that point.
"""

from collections.abc import Iterator, Mapping

from walferry.errors import Advice
from walferry.postgres.catalog import SourceTable
from walferry.postgres.connections import Connection
from walferry.postgres.types import MONEY_OID, Types, money_modifier, read_types
from walferry.settings import Settings

_PUBLISHED_AS_TEXT = ("c", "r", "m")  # composites, ranges and multiranges


def check_money(
    connection: Connection, settings: Settings, tables: Mapping[int, SourceTable]
) -> Iterator[Advice]:
    """Inside a value that is published as PostgreSQL's text, the point stays where the C locale puts it."""
    if (places := money_modifier(connection)) == -1:
        return
    arrays_are_text = settings.array_mode == "text" or settings.unknown_types == "bytes"
    columns = {
        f"{source.table}.{column.name}": column.type.oid
        for source in tables.values()
        for column in source.table.columns
    }
    types = read_types(connection, columns.values())
    for column, oid in sorted(columns.items()):
        if oid in types and _has_money_in_text(types, oid, arrays_are_text):
            yield Advice(
                f"column {column} is published as text, in which money has 2 decimal places and not {places}",
                why="Its amounts differ from those that psql shows under the database's lc_monetary.",
                fix=f"have consumers multiply those amounts by {10.0 ** (2 - places):g}, or store numeric",
            )


def _has_money_in_text(types: Types, oid: int, arrays_are_text: bool) -> bool:
    outer = types[oid]
    if outer.kind in _PUBLISHED_AS_TEXT or (outer.element and arrays_are_text):
        return any(each.oid == MONEY_OID for each in types.within(oid))
    return any(_has_money_in_text(types, part, arrays_are_text) for part in outer.parts)
