"""Reading some columns of some rows again, by key."""

from collections.abc import Iterator, Sequence
from itertools import chain

from psycopg import errors, sql

from walferry.records.table import Table
from walferry.replication.copying import copy_fields, copy_lines
from walferry.source.catalog import SourceTable
from walferry.source.connections import Connection
from walferry.source.scanning import reading_table

Values = dict[str, bytes | None]


def readable_columns(source: SourceTable, then: Table, columns: Sequence[str]) -> list[str]:
    """Those that are still as the changes knew them, in a table whose rows can still be found."""
    today = {column.name: column.type.oid for column in source.table.columns}
    intact = {column.name for column in then.columns if today.get(column.name) == column.type.oid}
    return [name for name in columns if name in intact] if today.keys() >= set(then.key) else []


def look_up(
    connection: Connection,
    source: SourceTable,
    key: Sequence[str],
    columns: Sequence[str],
    keys: Sequence[tuple[bytes, ...]],
) -> Iterator[tuple[int, Values]]:
    """For each of `keys` that has a published row: its index, and the values as text, in order."""
    # The lock comes before the snapshot, or a table that is rewritten in between would read as empty.
    locking = sql.SQL("SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SELECT FROM {} LIMIT 0")
    try:
        with reading_table(), connection.transaction():
            connection.execute(locking.format(_relation(source)))
            for line in chain.from_iterable(copy_lines(connection, _query(source, key, columns, keys))):
                number, *texts = copy_fields(str(line, "utf-8"))
                values = [None if text is None else text.encode() for text in texts]
                yield int(number or 0) - 1, dict(zip(columns, values, strict=True))
    except (errors.InvalidTextRepresentation, errors.NumericValueOutOfRange):
        # The key's type, or its enum's labels, changed since. No row has a key that the type cannot hold.
        half = len(keys) // 2
        for start, part in ((0, keys[:half]), (half, keys[half:])) if half else ():
            yield from ((start + n, row) for n, row in look_up(connection, source, key, columns, part))


def _is_partitioned(source: SourceTable) -> bool:
    return all(leaf.oid != source.published.oid for leaf in source.published.leaves)


def _relation(source: SourceTable) -> sql.Composed:
    name = sql.Identifier(source.published.schema, source.published.name)
    return sql.SQL("{}" if _is_partitioned(source) else "ONLY {}").format(name)


def _query(
    source: SourceTable, key: Sequence[str], columns: Sequence[str], keys: Sequence[tuple[bytes, ...]]
) -> sql.Composed:
    published, definition = source.published, source.definition
    parts = [sql.Identifier(f"walferry_key_{index}") for index in range(len(key))]
    matches = [
        sql.SQL("t.{name}::{type} OPERATOR({schema}.=) wanted.{part}::{type}").format(
            name=sql.Identifier(name),
            type=sql.SQL(definition.attributes[name].type_sql),
            schema=sql.Identifier(definition.operator_schemas.get(name, "pg_catalog")),
            part=part,
        )
        for name, part in zip(key, parts, strict=True)
    ]
    if not _is_partitioned(source):  # another table may have taken its name
        matches.append(sql.SQL("t.tableoid = {}").format(published.oid))
    # LIMIT keeps the planner to one index probe for each key, in the keys' order.
    return sql.SQL(
        "SELECT wanted.walferry_number, found.*"
        " FROM unnest({arrays}) WITH ORDINALITY AS wanted ({parts}, walferry_number),"
        " LATERAL (SELECT {columns} FROM {table} t WHERE {matches} AND ({filter}) LIMIT 1) AS found"
        " ORDER BY 1"
    ).format(
        arrays=sql.SQL(", ").join(
            sql.SQL("{}::text[]").format([text.decode() for text in texts])
            for texts in zip(*keys, strict=True)
        ),
        parts=sql.SQL(", ").join(parts),
        columns=sql.SQL(", ").join(sql.Identifier("t", name) for name in columns),
        table=_relation(source),
        matches=sql.SQL(" AND ").join(matches),
        filter=sql.SQL(published.row_filter or "true"),
    )
