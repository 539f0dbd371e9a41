"""Which of a table's columns are published, in which form, and which of them make the key."""

import json
import re
from collections.abc import Container
from dataclasses import dataclass, replace
from functools import lru_cache

from walferry.errors import SetupError, UnpublishableError
from walferry.fixes import Fix, sql
from walferry.protocol import ProtocolError
from walferry.records.formats.framing import Format
from walferry.records.plans.keys import KeyVerdict, set_identity
from walferry.records.table import Column, Table
from walferry.records.types import losses, privacy
from walferry.records.types.mapping import TypeMapping
from walferry.records.types.privacy import Treatment
from walferry.records.types.secrets import looks_secret
from walferry.records.types.types import (
    CHARACTER_TYPES,
    TypeTable,
    character_limit,
    precision_and_scale,
    type_name,
)
from walferry.settings.records import RecordSettings
from walferry.settings.values import matches_any
from walferry.sharing import shared

_SHARED_MAPPINGS = 1024
_DISTINCT_DIGITS = 32  # a hash of 128 bits, which two values will not share by chance
_LITERAL = re.compile(r"\(*(?:'((?:[^']|'')*)'|(-?[\d.]+|true|false))(?:\)|::[^:|+*/-]++)*+")
_ZERO_TEXTS = {
    **dict.fromkeys(("int2", "int4", "int8", "float4", "float8", "numeric"), "0"),
    **dict.fromkeys(("timestamp", "timestamptz"), "1970-01-01 00:00:00"),
    **dict.fromkeys(("time", "interval"), "00:00:00"),
    **dict.fromkeys(("json", "jsonb"), "{}"),
    "bool": "f",
    "date": "1970-01-01",
    "uuid": "00000000-0000-0000-0000-000000000000",
}


@dataclass(frozen=True, slots=True)
class Published:
    """A column, or a computed cell, as the settings publish it before any step."""

    name: str
    position: int
    mapping: TypeMapping
    mask: str | None = None  # what stands in place of every value
    hidden: bool = False  # hashed, masked or shortened


def chosen_key_names(table: Table, settings: RecordSettings) -> list[str] | None:
    """The names that KEY_COLUMNS gives for the table's key, if it gives any."""
    for pattern, names in settings.key_columns:
        if pattern.matches(str(table)):
            return [name.strip() for name in re.split("[+,]", names)]
    return None


class Columns:
    """Applies the privacy settings and the type mappings to a table's columns, and chooses its key."""

    def __init__(self, table: Table, settings: RecordSettings, types: TypeTable) -> None:
        self._table = table
        self._settings = settings
        self._types = types
        self._compat = settings.compat == "debezium"
        self._warnings: list[tuple[str | None, str]] = [(None, each) for each in table.hiding.warnings]
        """Each with the published column that it is about, if it is about one."""
        self.key_may_repeat = False
        self._may_hide = privacy.hides_any(settings) or bool(table.hiding.hidden_as or table.hiding.withheld)
        found = (self._publish(position, column) for position, column in enumerate(table.columns))
        self.published = {each.name: shared(each) for each in found if each}

    def warnings(self, used: Container[str]) -> list[str]:
        """Those about the table, and about the columns whose values its records use."""
        return [text for column, text in self._warnings if column is None or column in used]

    def _warn(self, text: str, column: str | None = None) -> None:
        self._warnings.append((column, text))

    def _publish(self, position: int, column: Column) -> Published | None:
        settings, private, treatment = self._settings, "", Treatment.CLEAR
        if self._may_hide:
            private = self._table.private_name(column.name)
            treatment = privacy.treatment(settings, private)
            if self._is_left_out(column):
                return None
        if treatment is Treatment.MASKED:
            mask = "*" * (privacy.length_for(settings.mask_columns, private) or 0)
            return Published(
                column.name, position, self._nullable(TypeMapping(privacy.MASKED), column), mask, True
            )
        if treatment is Treatment.HASHED:
            mapping = privacy.hashed(settings, column.type)
            digits = character_limit(column.type) or _DISTINCT_DIGITS  # Debezium cuts a hash to its column
            if settings.hash_method != "hmac" and digits < _DISTINCT_DIGITS:
                mapping = mapping.losing(losses.SHORT_HASH)
            return Published(column.name, position, self._nullable(mapping, column), hidden=True)

        label = f"{self._table}.{column.name}"
        clear = self._types.mapping(column.type)
        if clear is None:
            self._warn(
                f"column {label} is dropped, as Debezium drops its type {column.type.name}; "
                "to publish it, set WALFERRY_UNKNOWN_TYPES=text"
            )
            return None
        if not clear.holds_nulls:
            self._warn(
                f"column {label} is published as null whenever its array holds a NULL, as Debezium does "
                "with an array of an enum; to keep such arrays, set WALFERRY_ARRAY_MODE=text",
                column.name,
            )
        length = privacy.length_for(settings.truncate_columns, private) if treatment else None
        if length is not None and type_name(column.type) not in (*CHARACTER_TYPES, "bytea"):
            self._warn(
                f"WALFERRY_TRUNCATE_COLUMNS leaves {label} whole: it is neither text nor bytea",
                column.name,
            )
            length = None
        mapping = clear
        if length is not None:
            loss = losses.shortening(length, is_bytea=type_name(column.type) == "bytea")
            mapping = privacy.shortened(clear, length).losing(loss)
        if self._compat and column.default:
            mapping = mapping.described(replace(mapping.schema, default=_default(mapping, column)))
        return Published(column.name, position, self._nullable(mapping, column), hidden=length is not None)

    def _is_left_out(self, column: Column) -> bool:
        hiding = self._table.hiding
        treatment = privacy.treatment(self._settings, self._table.private_name(column.name))
        if hiding.leaves_out(column.name) or treatment is Treatment.EXCLUDED:
            return True
        # It holds a hidden column's values. Leave it out if that column's pattern no longer hides them.
        can_shorten = type_name(column.type) in (*CHARACTER_TYPES, "bytea")
        is_whole = treatment is Treatment.CLEAR or (treatment is Treatment.SHORTENED and not can_shorten)
        return is_whole and column.name in hiding.hidden_as

    def _nullable(self, mapping: TypeMapping, column: Column) -> TypeMapping:
        """Makes the column optional, so that a registry accepts adding or dropping it.

        Under COMPAT=debezium, NOT NULL and key columns stay required, as in Debezium's schemas.
        """
        is_required = self._compat and (column.not_null or column.name in self._table.key)
        return _as_field(mapping, column.number, is_optional=mapping.schema.optional or not is_required)

    def key(self) -> tuple[Published, ...]:
        table = self._table
        chosen = chosen_key_names(table, self._settings)
        if chosen is None:
            self._check_debezium_key()
        names = table.key if chosen is None else self._chosen(chosen)
        key = tuple(self._key_column(name) for name in names)
        verdict = KeyVerdict(table, [each.name for each in key], self._settings)
        for warning in verdict.warnings:
            self._warn(warning)
        self.key_may_repeat = verdict.may_repeat
        self._warn_of_secrets(key)
        return tuple(
            shared(replace(each, mapping=_as_key(each.mapping, is_required=each.name in table.key)))
            for each in key
        )

    def find(self, name: str, setting: str) -> Column:
        """The column that a setting names. Letter case is ignored if only one column then matches."""
        columns = self._table.columns
        found = [each for each in columns if each.name == name]
        found = found or [each for each in columns if each.name.lower() == name.lower()]
        if len(found) != 1:
            raise SetupError(
                f"table {self._table} has no published column {name!r}, which WALFERRY_{setting} names",
                fix=f"choose from {', '.join(each.name for each in columns)}",
            )
        return found[0]

    def _chosen(self, names: list[str]) -> tuple[str, ...]:
        columns = [self.find(name, "KEY_COLUMNS") for name in names]
        unsent = [column.name for column in columns if not column.in_identity]
        # Without any replica identity, PostgreSQL lets a publication carry only inserts.
        if unsent and any(column.in_identity for column in self._table.columns):
            raise SetupError(
                f"WALFERRY_KEY_COLUMNS keys {self._table} by {', '.join(unsent)}, "
                "which its deletes do not carry",
                why="A deleted row would stay in the topic for ever.",
                fix=Fix(
                    "choose columns of the replica identity, or run: ", sql(set_identity(self._table, "FULL"))
                ),
            )
        return tuple(dict.fromkeys(column.name for column in columns))

    def _check_debezium_key(self) -> None:
        table = self._table
        theirs = table.primary_key or table.unique_key
        if not self._compat or theirs in ((), table.key):
            return
        deferrable = table.key_facts.deferrable if table.key_facts else ()
        other = table.key or (() if frozenset(theirs) in deferrable else theirs)
        choice = f" or choose the key with WALFERRY_KEY_COLUMNS={table}={'+'.join(other)}" if other else ""
        raise SetupError(
            f"Debezium keys {table} by {', '.join(theirs)}, "
            "which is not a key that the table's replica identity guarantees",
            why="That key could delete the wrong rows, and any other moves the table's records.",
            fix=Fix(
                "make it an immediate primary key and run: ", sql(set_identity(table, "DEFAULT")), choice
            ),
        )

    def _warn_of_secrets(self, key: tuple[Published, ...]) -> None:
        table = self._table
        for each in self.published.values():
            if each.hidden or not looks_secret(table, table.columns[each.position]):
                continue
            label = f"{table}.{each.name}"
            if not matches_any(self._settings.clear_columns, label):
                remedy = (
                    "WALFERRY_HASH_COLUMNS, with a WALFERRY_HASH_KEY, since it is in the key"
                    if each in key
                    else "WALFERRY_EXCLUDE_COLUMNS"
                )
                self._warn(
                    f"column {label} looks like a secret, and is published in clear; add it to {remedy}, "
                    "or to WALFERRY_CLEAR_COLUMNS if that is meant",
                    each.name,
                )

    def _key_column(self, name: str) -> Published:
        label = f"{self._table}.{name}"
        column = self.published.get(name)
        private = self._table.private_name(name)
        if column is None and not self._is_left_out(self.find(name, "KEY_COLUMNS")):
            raise SetupError(
                f"key column {label} has a type that WALFERRY_UNKNOWN_TYPES=drop leaves out",
                fix="set WALFERRY_UNKNOWN_TYPES=text",
            )
        hashed = matches_any(self._settings.hash_columns, private) and self._settings.hash_method == "hmac"
        if column is None or column.mask is not None or (column.hidden and not hashed):
            is_named = private == label and name not in self._table.hiding.withheld
            publish = "narrow the pattern" if is_named else f"add {label} to WALFERRY_CLEAR_COLUMNS"
            raise SetupError(
                f"key column {label} is excluded, masked, shortened or given a salted hash",
                why="Its rows could no longer be told apart, or their keys would show the clear value.",
                fix=f"{publish}, hash the column with WALFERRY_HASH_METHOD=hmac, "
                "or choose another key with WALFERRY_KEY_COLUMNS",
            )
        return column

    def check_field_names(self, names: list[str], target: Format) -> None:
        if clashing := target.clashing(names):
            raise SetupError(
                f"records of {self._table} would have two fields of one name, "
                f"from {', '.join(map(repr, clashing))}",
                why=target.naming_rule,
                fix="rename one, or leave a column out with WALFERRY_EXCLUDE_COLUMNS",
            )


# Tables share these results, since thousands of them can have the same columns.
@lru_cache(_SHARED_MAPPINGS)
def _as_field(mapping: TypeMapping, number: int, *, is_optional: bool) -> TypeMapping:
    return mapping.described(replace(mapping.schema, number=number, optional=is_optional))


@lru_cache(_SHARED_MAPPINGS)
def _as_key(mapping: TypeMapping, *, is_required: bool) -> TypeMapping:
    """It holds nulls, because an array that became null as a whole would give several rows one key."""
    schema = replace(mapping.schema, optional=mapping.schema.optional and not is_required)
    return replace(mapping, schema=schema, holds_nulls=True)


def _default(mapping: TypeMapping, column: Column) -> object:
    """Debezium's schemas hold a column's default if that is a constant, and a zero if it is a call."""
    expression = column.default or "NULL"
    if mapping.schema.type in ("array", "map", "struct") or expression.startswith("NULL"):
        return None
    literal = _LITERAL.fullmatch(expression)
    if literal is None:
        text = _ZERO_TEXTS.get(type_name(column.type), "")
    else:
        text = {"true": "t", "false": "f"}.get(literal[2], literal[2]) or literal[1].replace("''", "'")
    _, scale = precision_and_scale(column.type.modifier)
    if type_name(column.type) == "numeric" and scale and text[-1:].isdigit():
        whole, _point, fraction = text.partition(".")
        text = f"{whole}.{fraction.ljust(scale, '0')}"
    try:
        return json.loads(mapping.converter("", Format(), "-").convert(text.encode()))
    except (ProtocolError, UnpublishableError):
        return None  # a constant of another type, which PostgreSQL casts: Debezium leaves it out too
