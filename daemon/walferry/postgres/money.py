"""How many decimal places `money` has.

PostgreSQL stores a count of the currency's smallest unit, and `lc_monetary` says where the point goes.
Our sessions print money in the C locale, which always shows two places, so records move that point.
"""

from collections.abc import Collection, Iterator

from walferry.errors import Advice
from walferry.postgres.connections import Connection
from walferry.settings import Settings

MONEY_OID = 790

_INSIDE_TEXT = """
    WITH RECURSIVE parts (part, whole, is_text) AS (
        SELECT typbasetype, oid, false FROM pg_type WHERE typtype = 'd'
        UNION ALL SELECT oid, typarray, %(arrays)s FROM pg_type WHERE typarray <> 0
        UNION ALL SELECT rngsubtype, rngtypid, true FROM pg_range
        UNION ALL SELECT rngsubtype, (to_jsonb(r) ->> 'rngmultitypid')::oid, true FROM pg_range r
        UNION ALL SELECT atttypid, reltype, true FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    ), holders (oid, is_text) AS (
        SELECT 'money'::regtype::oid, false
        UNION SELECT whole, holders.is_text OR parts.is_text FROM holders JOIN parts ON part = oid
    )
    SELECT DISTINCT attrelid::regclass || '.' || attname FROM pg_attribute JOIN holders ON oid = atttypid
    WHERE is_text AND attrelid = ANY(%(tables)s::oid[]) ORDER BY 1
"""


def money_modifier(connection: Connection) -> int:
    """The places that psql shows, as a type modifier: -1 stands for the usual two."""
    with connection.transaction(force_rollback=True):
        connection.execute("SET LOCAL lc_monetary TO DEFAULT")
        [(places,)] = connection.execute("SELECT scale(1::money::numeric)")
    return -1 if places == 2 else int(places)


def check_money(connection: Connection, settings: Settings, tables: Collection[int]) -> Iterator[Advice]:
    """Inside a value that is published as PostgreSQL's text, the point stays where the C locale puts it."""
    if (places := money_modifier(connection)) == -1:
        return
    arrays = settings.array_mode == "text" or settings.unknown_types == "bytes"
    for (column,) in connection.execute(_INSIDE_TEXT, {"arrays": arrays, "tables": list(tables)}):
        yield Advice(
            f"column {column} is published as text, in which money has 2 decimal places and not {places}",
            why="Its amounts differ from those that psql shows under the database's lc_monetary.",
            fix=f"have consumers multiply those amounts by {10.0 ** (2 - places):g}, or store numeric",
        )
