"""Tables that make up random writes and migrations for themselves, which fit them as they are now.

In the SQL here, {t} is the table's name and {n} an integer. A table's types, columns and relatives all have
its name in theirs, so that nothing which is done to one table says anything about another.
"""

import itertools

import psycopg

MARK = "MARKED"
"""The value of each table's column {t}_secret, which the pipeline is told to hide."""


def _one_of(*values):
    return f"(ARRAY[{', '.join(values)}])[1 + {{n}} % {len(values)}]"


_LABEL = "(enum_range(NULL::{t}_enum))[1 + {n} % cardinality(enum_range(NULL::{t}_enum))]"
_PAIR = "jsonb_populate_record(NULL::{t}_pair, jsonb_build_object('n', {n}, 'label', " + _LABEL + "))"
_HOURS = "+ {n} * interval '1:00:00.000001'"
_TEXTS = ("''", "'NULL'", r"""E'größe "1"\t\\N\n'""", "'{a, b} '", "'🍮'", "'v' || {n}", "NULL")
BUILT_IN = {
    "integer": "{n}",
    "bigint": _one_of("{n}", "{n}", "9223372036854775807"),
    "numeric(8,2)": _one_of("{n} / 4.0", "-{n}", "{n} / 8.0", "'NaN'"),
    "numeric(12,3)": "{n} / 8.0",
    "numeric": _one_of("{n}", "{n} * 1.10", "{n} + 1e-40"),
    "double precision": _one_of("{n} / 3::float8", "1e300", "'NaN'", "'-Infinity'"),
    "boolean": "{n} % 2 = 0",
    "character varying(40)": _one_of(*_TEXTS),
    "text": "repeat(md5({n}::text), 1 + {n} % 2 * 80)",
    "bytea": r"'\x005c'::bytea || int4send({n})",
    "inet": _one_of("'192.0.2.0'::inet + {n} % 200", "'192.0.2.7/24'"),
    "jsonb": "jsonb_build_object('n', {n} * 1.10, 'none', NULL)",
    "date": _one_of("'1969-12-01'::date + {n}", "'infinity'"),
    "timestamp without time zone": f"'2024-01-01'::timestamp {_HOURS}",
    "timestamp with time zone": _one_of(f"'2024-01-01Z'::timestamptz {_HOURS}", "'-infinity'"),
    "integer[]": "(" + _one_of("'{}'", "'{1,NULL}'", "'{{1,2},{3,4}}'", "ARRAY[{n}]::text") + ")",
    "bigint[]": "ARRAY[{n}]",
    "text[]": f"ARRAY[{_one_of(*_TEXTS)}, 'last']",
}
VALUES = BUILT_IN | {
    "{t}_enum": _LABEL,
    "{t}_enum[]": f"ARRAY[{_LABEL}]",
    "{t}_domain": _LABEL,
    "{t}_pair": _PAIR,
    "{t}_pair[]": f"ARRAY[{_PAIR}]",
}
# No two integers give the same key, though neighbours come as close as the type allows.
KEYS = {
    "integer": "{n}",
    "bigint": "9007199254740992 + {n}",
    "numeric(20,0)": "9007199254740992 + {n}",
    "text": """'ß"' || {n} / 2 || repeat(' ', {n} % 2)""",
    "bytea": "int4send({n})",
    "inet": "set_masklen('10.0.0.0'::inet + {n} / 2, 32 - {n} % 2)",
    "timestamp with time zone": "'2024-01-01Z'::timestamptz + {n} * interval '1 microsecond'",
    "uuid": "md5({n}::text)",
}
# Changes of type that keep a value's meaning, or seem to.
CONVERSIONS = {
    "integer": ["bigint", "bigint USING {c} * 100::bigint", "text", "numeric(12,3)"],
    "numeric(8,2)": ["numeric(12,3)", "numeric(10,2)", "numeric", "integer USING nullif({c}, 'NaN')"],
    "numeric(12,3)": ["numeric(8,2)", "double precision"],
    "character varying(40)": ["text", "character varying(40) USING upper({c})"],
    "inet": ["text USING host({c})", "text"],
    "timestamp without time zone": ["timestamptz", "timestamptz USING {c} AT TIME ZONE 'Asia/Tokyo'", "date"],
    "integer[]": ["bigint[]", "text[]"],
    "{t}_enum": ["text"],
}

_TYPES = """
    CREATE TYPE {t}_enum AS ENUM ('one', 'two'); CREATE DOMAIN {t}_domain AS {t}_enum;
    CREATE TYPE {t}_pair AS (n int, label {t}_enum)
"""
_HALF = "FOR VALUES WITH (MODULUS 2, REMAINDER {})".format
_WHOLE = "FOR VALUES WITH (MODULUS 1, REMAINDER 0)"
LAYOUTS = {
    "plain": "CREATE TABLE {t} ({columns}, PRIMARY KEY ({t}_id))",
    "full": "CREATE TABLE {t} ({columns}, PRIMARY KEY ({t}_id)); ALTER TABLE {t} REPLICA IDENTITY FULL",
    "partitioned": f"""
        CREATE TABLE {{t}} ({{columns}}, PRIMARY KEY ({{t}}_id)) PARTITION BY HASH ({{t}}_id);
        CREATE TABLE {{t}}_0 PARTITION OF {{t}} {_HALF(0)};
        CREATE TABLE {{t}}_1 PARTITION OF {{t}} {_HALF(1)}""",
    "child": """
        CREATE TABLE {t}_parent ({columns}, PRIMARY KEY ({t}_id));
        CREATE TABLE {t} (PRIMARY KEY ({t}_id)) INHERITS ({t}_parent)""",
    "keyed by an enum": "CREATE TABLE {t} ({columns}, PRIMARY KEY ({t}_label, {t}_number))",
    "keyless": "CREATE TABLE {t} ({columns}); ALTER TABLE {t} REPLICA IDENTITY FULL",
}
_COLUMNS = """
    SELECT attname, format_type(atttypid, atttypmod) FROM pg_attribute
    WHERE attrelid = %s::regclass AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
"""
_LABELS = "SELECT enumlabel FROM pg_enum WHERE enumtypid = %s::regtype"
_PRIMARY_KEY = "SELECT conname FROM pg_constraint WHERE conrelid = %s::regclass AND contype = 'p'"
# PostgreSQL refuses some of what the dice ask for, such as retyping the column that a table is split by.
_REFUSALS = (
    psycopg.ProgrammingError,
    psycopg.NotSupportedError,
    psycopg.DataError,
    psycopg.IntegrityError,
    psycopg.errors.DependentObjectsStillExist,
    psycopg.errors.ObjectNotInPrerequisiteState,
)


class RandomTable:
    """One table. Its first column is its usual key, and its second is a unique integer that stays."""

    def __init__(self, connection, name, layout, dice):
        self.name, self.layout, self.history = name, layout, []
        self.has_moved_secret = False
        """Since the daemon last caught up."""
        self._connection, self._dice, self._numbers = connection, dice, itertools.count(1)
        self._alter = "ALTER TABLE {t}_parent" if layout == "child" else "ALTER TABLE {t}"
        self._identity = "FULL" if layout in ("full", "keyless") else "DEFAULT"
        self._leaf = "{t}_0" if layout == "partitioned" else "{t}"

    def create(self):
        dice = self._dice
        kinds = ["text", *dice.sample(list(CONVERSIONS), 3), dice.choice(list(VALUES))]
        columns = [
            f"{{t}}_id {dice.choice(list(KEYS))} NOT NULL, {{t}}_number int NOT NULL",
            "{t}_label {t}_enum, {t}_secret text",
            *(f"{{t}}_{letter} {kind}" for letter, kind in zip("abcde", kinds, strict=True)),
        ]
        self._execute(_TYPES)
        self._execute(LAYOUTS[self.layout].replace("{columns}", ", ".join(columns)))
        self._execute(f"{self._alter} ALTER {{t}}_a SET STORAGE EXTERNAL")
        self._read_columns()
        self._execute(self._insert(8))

    def run(self, statements, *, together=True):
        """Runs them in one transaction or in one each. If PostgreSQL would refuse one, it runs none."""
        try:
            if len(statements) == 1:
                self._execute(statements[0])
            else:
                with self._connection.transaction(force_rollback=not together):
                    self._execute("; ".join(statements))
        except _REFUSALS:
            return False
        if len(statements) > 1 and not together:
            for statement in statements:
                self._execute(statement)
        told = ["BEGIN", *statements, "COMMIT"] if together and len(statements) > 1 else statements
        self.history += [" ".join(each.replace("{t}", self.name).split()) + ";" for each in told]
        self._read_columns()
        return True

    def write(self, into="{t}"):
        dice, (column, kind) = self._dice, self._column()
        some = f"WHERE {{t}}_number % 4 = {dice.randrange(4)}"
        update = f"UPDATE {into} SET {column} = {self._value(kind, self._varying())} {some}"
        key, key_kind = self._columns[0]
        rekeyed = self._key(key_kind, f"{{t}}_number + {next(self._numbers) * 1000}")
        move = f"UPDATE {into} SET {key} = {rekeyed} {some}"
        delete = f"DELETE FROM {into} {some} AND {{t}}_number % 3 = 0"
        return dice.choice([update, update, move, delete, self._insert(2, into)])

    def migrations(self):
        """The statements of one migration of each kind that suits this table."""
        kinds = self._of_columns() | self._of_types() | self._of_the_table() | self._undone()
        if self.layout != "keyless":
            kinds |= self._of_the_key()
        if self.layout == "partitioned":
            kinds |= self._of_partitions()
        if self.layout not in ("partitioned", "child"):
            kinds["become a partition and back"] = self._as_a_partition("{t}")
            # Nothing tells where the secret went in a table that is gone, so its successor gets more hidden.
            if not self.has_moved_secret:
                kinds |= self._rebuilds()
        return kinds | self._of_the_secret()

    def _of_columns(self):
        dice, alter, new = self._dice, self._alter, self._new_name()
        (column, kind), (second, _) = dice.sample(self._ordinary(), 2)
        another, built_in = dice.choice(list(VALUES)), dice.choice(list(BUILT_IN))
        convertible = [each for each in self._ordinary() if each[1] in CONVERSIONS]
        converted, its_kind = dice.choice(convertible or [(column, "integer")])
        conversion = dice.choice(CONVERSIONS[its_kind]).replace("{c}", converted)
        retype = f"{alter} ALTER {column} DROP DEFAULT, ALTER {column} TYPE"
        return {
            "add": [f"{alter} ADD {new} {another}"],
            "add with a default": [f"{alter} ADD {new} {built_in} DEFAULT {self._value(built_in)}"],
            "add with a volatile default": [f"{alter} ADD {new} timestamptz DEFAULT clock_timestamp()"],
            "drop": [f"{alter} DROP {column}" if len(self._ordinary()) > 2 else f"{alter} ADD {new} int"],
            "rename": [self._rename(column, new)],
            "swap": self._swap(column, second),
            "retype": [f"{retype} {built_in}"],
            "convert": [f"{alter} ALTER {converted} DROP DEFAULT, ALTER {converted} TYPE {conversion}"],
            "retype using": [f"{retype} {another} USING {self._value(another, self._varying())}"],
            "rewrite using": [f"{retype} {kind} USING {self._value(kind, self._varying())}"],
            "default": [f"{alter} ALTER {column} SET DEFAULT NULL"],
        }

    def _of_types(self):
        new, label = self._new_name(), self._label()
        attribute, _ = self._dice.choice(self._query(_COLUMNS, "_pair"))
        return {
            "add a label": [f"ALTER TYPE {{t}}_enum ADD VALUE '{new}' BEFORE '{label}'"],
            "rename a label": [self._relabel(label, new)],
            "add an attribute": [f"ALTER TYPE {{t}}_pair ADD ATTRIBUTE {new} int"],
            "drop an attribute": [
                f"ALTER TYPE {{t}}_pair ADD ATTRIBUTE {new} int, DROP ATTRIBUTE {attribute}"
            ],
        }

    def _of_the_table(self):
        return {
            "vacuum full": ["VACUUM FULL {t}"],
            "truncate": [f"TRUNCATE {self._leaf}", self._insert(4)],
        }

    def _of_the_key(self):
        dice, (key, kind) = self._dice, self._columns[0]
        [(constraint,)] = self._query(_PRIMARY_KEY)
        drop_key = f"ALTER TABLE {{t}} DROP CONSTRAINT {constraint}"
        new_key = dice.choice([key, "{t}_number", f"{{t}}_number, {key}"])
        new_kind, shift = dice.choice(list(KEYS)), dice.choice([0, next(self._numbers) * 1000])
        using = self._key(new_kind, f"{{t}}_number + {shift}")
        conversion = f"host({key}) || '/' || {{t}}_number" if kind == "inet" else f"{key}::text"
        return {
            "rename the key": [self._rename(key, self._new_name())],
            "retype the key": [f"{self._alter} ALTER {key} TYPE {new_kind} USING {using}"],
            "make the key text": [f"{self._alter} ALTER {key} TYPE text USING {conversion}"],
            "change the key": [f"{drop_key}, ADD PRIMARY KEY ({new_key})"],
            "lose the key and regain it": [
                f"ALTER TABLE {self._leaf} REPLICA IDENTITY FULL; {drop_key}; {self._insert(1)};"
                f" ALTER TABLE {{t}} ADD PRIMARY KEY ({key})"
            ],
        }

    def _undone(self):
        """Each does a thing, writes, and undoes the thing."""
        alter, leaf, new, label = self._alter, self._leaf, self._new_name(), self._label()
        (column, kind), (second, _) = self._dice.sample(self._ordinary(), 2)
        touch = self._touch()
        retype = f"{alter} ALTER {column} DROP DEFAULT, ALTER {column} TYPE"
        return {
            "add and drop": [f"{alter} ADD {new} int DEFAULT 1", touch, f"{alter} DROP {new}"],
            "rename and back": [self._rename(column, new), touch, self._rename(new, column)],
            "swap and back": [*self._swap(column, second), touch, *self._swap(column, second)],
            "retype and back": [f"{retype} text", touch, f"{retype} {kind} USING {column}::{kind}"],
            "relabel and back": [self._relabel(label, new), touch, self._relabel(new, label)],
            "unlogged and back": [
                f"ALTER TABLE {leaf} SET UNLOGGED",
                self.write(),
                f"ALTER TABLE {leaf} SET LOGGED",
            ],
            "truncate, unlogged and back": [
                f"TRUNCATE {leaf}",
                f"ALTER TABLE {leaf} SET UNLOGGED",
                self._insert(4),
                f"ALTER TABLE {leaf} SET LOGGED",
            ],
            "rename the table and back": [
                "ALTER TABLE {t} RENAME TO away_{t}",
                self.write("away_{t}"),
                "ALTER TABLE away_{t} RENAME TO {t}",
            ],
            "move to another schema and back": [
                "ALTER TABLE {t} SET SCHEMA elsewhere",
                self.write("elsewhere.{t}"),
                "ALTER TABLE elsewhere.{t} SET SCHEMA public",
            ],
        }

    def _of_partitions(self):
        detach = "ALTER TABLE {t} DETACH PARTITION {t}_0"
        attach = f"ALTER TABLE {{t}} ATTACH PARTITION {{t}}_0 {_HALF(0)}"
        return {
            "detach and attach": [detach, "DELETE FROM {t}_0 WHERE {t}_number % 3 = 1", attach],
            "archive a partition and back": [detach, *self._as_a_partition("{t}_0"), attach],
            "replace a partition": [
                "DROP TABLE {t}_0",
                f"CREATE TABLE {{t}}_0 PARTITION OF {{t}} {_HALF(0)}",
                self._insert(4),
            ],
        }

    def _rebuilds(self):
        (column, _), new = self._column(), self._new_name()
        shadow = [
            "CREATE TABLE {t}_new (LIKE {t} INCLUDING ALL)",
            f"ALTER TABLE {{t}}_new REPLICA IDENTITY {self._identity}",
        ]
        fill = ["INSERT INTO {t}_new SELECT * FROM {t} WHERE {t}_number % 7 > 0"]
        swap = ["DROP TABLE {t}", "ALTER TABLE {t}_new RENAME TO {t}"]
        return {
            "rebuild": [*shadow, *fill, *swap],
            "rebuild with a renamed column": [
                *shadow,
                f"ALTER TABLE {{t}}_new RENAME {column} TO {new}",
                *fill,
                *swap,
            ],
        }

    def _of_the_secret(self):
        """Each leaves the marked value only in columns that are called {t}_secret."""
        alter, (column, _), new = self._alter, self._column(), self._new_name()
        kinds = {
            "rename the secret and back": [
                self._rename("{t}_secret", new),
                self._touch(),
                self._rename(new, "{t}_secret"),
            ],
            "back up with a column less": [
                "DROP TABLE IF EXISTS {t}_backup",
                "CREATE TABLE {t}_backup AS TABLE {t} WITH NO DATA",
                f"ALTER TABLE {{t}}_backup DROP {column}",
                "INSERT INTO {t}_backup ({t}_number, {t}_secret) SELECT {t}_number, {t}_secret FROM {t}",
            ],
            "back up between two changes": [
                "DROP TABLE IF EXISTS {t}_backup",
                f"{alter} ADD {new} int",
                "CREATE TABLE {t}_backup AS TABLE {t}",
                f"{alter} DROP {new}",
            ],
        }
        if len(self._ordinary()) > 2:
            kinds["give the secret another column's name"] = [
                f"{alter} DROP {column}",
                self._rename("{t}_secret", column),
                f"{alter} ADD {{t}}_secret text",
                f"UPDATE {{t}} SET {{t}}_secret = {column}",
                f"{alter} DROP {column}",
            ]
        return kinds

    def _as_a_partition(self, table):
        return [
            f"CREATE TABLE {{t}}_root (LIKE {table} INCLUDING ALL) PARTITION BY HASH ({self._split_by()})",
            f"ALTER TABLE {{t}}_root REPLICA IDENTITY {self._identity}",
            f"ALTER TABLE {{t}}_root ATTACH PARTITION {table} {_WHOLE}",
            self._touch("{t}_root"),
            "DELETE FROM {t}_root WHERE {t}_number % 5 = 0",
            f"ALTER TABLE {{t}}_root DETACH PARTITION {table}",
            "DROP TABLE {t}_root",
        ]

    def _split_by(self):
        return "{t}_number" if self.layout == "keyed by an enum" else self._columns[0][0]

    def _rename(self, old, new):
        return f"{self._alter} RENAME {old} TO {new}"

    def _swap(self, one, other):
        return [self._rename(one, "aside"), self._rename(other, one), self._rename("aside", other)]

    def _relabel(self, old, new):
        return f"ALTER TYPE {{t}}_enum RENAME VALUE '{old}' TO '{new}'"

    def _touch(self, table="{t}"):
        return f"UPDATE {table} SET {{t}}_number = {{t}}_number WHERE {{t}}_number % 2 = 0"

    def _insert(self, rows, into="{t}"):
        numbers = ", ".join(f"({next(self._numbers)})" for _ in range(rows))
        (key, key_kind), _, *others = self._columns
        values = {key: self._key(key_kind, "n"), "{t}_number": "n"}
        values |= {name: self._value(kind, f"n + {place}") for place, (name, kind) in enumerate(others)}
        values["{t}_secret"] = f"'{MARK}'"
        listed = f"({', '.join(values)}) SELECT {', '.join(values.values())}"
        return f"INSERT INTO {into} {listed} FROM (VALUES {numbers}) numbers (n)"

    def _key(self, kind, number):
        return f"({KEYS[kind].replace('{n}', f'({number})')})::{kind}"

    def _value(self, kind, number=None):
        number = number or self._dice.randrange(100)
        return f"({VALUES.get(kind, 'NULL').replace('{n}', f'({number})')})::{kind}"

    def _varying(self):
        return f"{{t}}_number + {self._dice.randrange(100)}"

    def _new_name(self):
        return f"{{t}}_c{next(self._numbers)}"

    def _label(self):
        (label,) = self._dice.choice(sorted(self._query(_LABELS, "_enum")))
        return label

    def _column(self):
        return self._dice.choice(self._ordinary())

    def _ordinary(self):
        return [each for each in self._columns[2:] if each[0] not in ("{t}_label", "{t}_secret")]

    def _read_columns(self):
        found = self._query(_COLUMNS)
        self._columns = [tuple(each.replace(f"{self.name}_", "{t}_") for each in column) for column in found]

    def _query(self, query, suffix=""):
        return self._connection.execute(query, [self.name + suffix]).fetchall()

    def _execute(self, statement):
        self._connection.execute(statement.replace("{t}", self.name))
