"""Random migrations around a marked value. Each step leaves rows in the WAL that hold the mark."""

import random
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import psycopg

MARK = "MARKED"
CLEAR = "ordinary"
HIDINGS = [
    {"exclude_columns": "public.users.ssn"},
    {"hash_columns": "*.ssn", "hash_key": "pepper"},
    {"mask_columns": "public.users.ssn=4"},
    {"truncate_columns": "public.users.ssn=2"},
]
_NAMES = ["ssn", "name", "note", "city", "code", "tax", "nick"]


@dataclass(eq=False)
class _Table:
    name: str
    values: dict[str, str]
    """The SQL for each column's value. One that holds rows has a field for their table's name."""


class Migrations:
    def __init__(self, connection, seed):
        self._connection, self._random, self._numbers = connection, random.Random(seed), count(1)
        self.log = []
        values = {"name": f"'{CLEAR}'", "ssn": f"'{MARK}'", "note": f"'{CLEAR}'"}
        self._tables = [_Table("users", values)]
        self._run("CREATE TABLE users (id int PRIMARY KEY, name text, ssn text, note text)")

    def write_first_table(self):
        self._write(self._tables[0])

    def step(self):
        steps = [self._rename, self._swap, self._add, self._drop, self._retype, self._rename_table]
        steps += [self._rename, self._swap, self._copy, self._hold_rows, self._drop_table, self._shadow]
        table = self._random.choice(self._tables)
        self._random.choice(steps)(table)
        if table in self._tables and self._random.random() < 0.7:
            self._write(table)

    def _run(self, statement):
        self._connection.execute(statement)
        self.log.append(statement)

    def _write(self, table):
        names, values = ", ".join(["id", *table.values]), ["{id}", *table.values.values()]
        row = ", ".join(values).format(
            id=next(self._numbers), **{f"t{id(each)}": each.name for each in self._tables}
        )
        self._run(f"INSERT INTO {table.name} ({names}) VALUES ({row})")

    def _column(self, table):
        return self._random.choice(list(table.values)) if table.values else None

    def _free_name(self, table):
        return self._random.choice([name for name in _NAMES if name not in table.values] or [None])

    def _rename(self, table, old=None, new=None):
        if (old := old or self._column(table)) and (new := new or self._free_name(table)):
            self._run(f"ALTER TABLE {table.name} RENAME {old} TO {new}")
            table.values[new] = table.values.pop(old)

    def _swap(self, table):
        if len(table.values) > 1:
            one, other = self._random.sample(list(table.values), 2)
            for old, new in ((one, "aside"), (other, one), ("aside", other)):
                self._rename(table, old, new)

    def _add(self, table):
        if name := self._free_name(table):
            self._run(f"ALTER TABLE {table.name} ADD {name} text")
            table.values[name] = f"'{CLEAR}'"

    def _drop(self, table):
        if name := self._column(table):
            self._run(f"ALTER TABLE {table.name} DROP {name}")
            del table.values[name]

    def _retype(self, table):
        name = self._column(table)
        if name and table.values[name].startswith("'"):
            with suppress(psycopg.errors.FeatureNotSupported):  # another table holds its rows
                self._run(
                    f"ALTER TABLE {table.name} ALTER {name} TYPE {self._random.choice(['text', 'varchar'])}"
                )

    def _rename_table(self, table):
        taken = [each.name for each in self._tables]
        name = f"table_{next(self._numbers)}" if "users" in taken else "users"
        self._run(f"ALTER TABLE {table.name} RENAME TO {name}")
        table.name = name

    def _copy(self, table):
        """The table is written first, since a copy is known by columns that the log or a look has shown."""
        self._write(table)
        copy = _Table(f"table_{next(self._numbers)}", dict(table.values))
        self._run(
            f"CREATE TABLE {copy.name} AS TABLE {table.name}; ALTER TABLE {copy.name} ADD PRIMARY KEY (id)"
        )
        self._tables.append(copy)

    def _shadow(self, table):
        """A copy with other columns. Those that hold the mark keep their names until it is filled."""
        self._write(table)
        kept = [name for name, sql in table.values.items() if CLEAR not in sql or self._random.random() < 0.5]
        self._random.shuffle(kept)
        shadow = _Table(f"table_{next(self._numbers)}", {name: table.values[name] for name in kept})
        self._run(
            f"CREATE TABLE {shadow.name} AS SELECT {', '.join(['id', *kept])} FROM {table.name};"
            f"ALTER TABLE {shadow.name} ADD PRIMARY KEY (id)"
        )
        self._tables.append(shadow)

    def _hold_rows(self, table):
        self._write(table)
        source = f"{{t{id(table)}}}"
        kind, value = self._random.choice(
            [
                ("", f"(SELECT r FROM {source} r ORDER BY id DESC LIMIT 1)"),
                ("[]", f"ARRAY(SELECT r FROM {source} r)"),
            ]
        )
        holder = _Table(f"table_{next(self._numbers)}", {"held": value})
        self._run(f"CREATE TABLE {holder.name} (id int PRIMARY KEY, held {table.name}{kind})")
        self._tables.append(holder)
        self._write(holder)

    def _drop_table(self, table):
        if len(self._tables) > 1:
            self._run(f"DROP TABLE {table.name} CASCADE")
            self._tables.remove(table)
            for each in self._tables:
                each.values = {name: sql for name, sql in each.values.items() if f"t{id(table)}" not in sql}
