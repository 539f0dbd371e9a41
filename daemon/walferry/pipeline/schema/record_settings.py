"""Which settings decide one table's records. A change to one of them is a migration of that table. No I/O.

The checkpoint stores what these functions give. It is made from the settings, and not from the code that
follows them, so that a new release does not look like a migration. Take care with `key_shape`, of which only
a digest is stored: if that changes for a table whose keys stay the same, every pipeline copies the table
again at its next upgrade.
"""

from collections.abc import Iterator
from functools import lru_cache

from walferry.records import PgType, Plan
from walferry.records.plans.columns import Published
from walferry.records.table import Column
from walferry.records.types.privacy import length_for
from walferry.records.types.types import TypeTable, type_name
from walferry.settings import Settings
from walferry.settings.records import RecordSettings
from walferry.settings.values import matches_any

LARGE_VALUES = "unchanged large values"

_REMEMBERED_TYPES = 256
_SAME_IN_EVERY_MODE = ("bool", "int2", "int4", "int8", "text", "varchar", "uuid")
_OF_EVERY_TABLE = ("compat", "format", "envelope", "flat_deletes", "flat_fields", "flat_headers")
_MODE_OF_TYPE = {
    **dict.fromkeys(("numeric", "money"), "decimal_mode"),
    **dict.fromkeys(("date", "time", "timetz", "timestamp", "timestamptz"), "time_mode"),
    **dict.fromkeys(("json", "jsonb"), "json_mode"),
    "interval": "interval_mode",
    "bytea": "binary_mode",
    "hstore": "hstore_mode",
}


def value_settings(plan: Plan, settings: Settings) -> dict[str, object]:
    """Each thing beside the catalog that decides the table's values, under the name that messages give it."""
    names = set(_OF_EVERY_TABLE)
    if settings.flat_fields or settings.flat_headers:
        names.add("flat_prefix")
    found: dict[str, object] = {}
    for column in plan.published:
        if column.hidden:
            found[f"the way in which column {column.name} is hidden"] = _hiding(column, settings)
        if "masked" not in column.mapping.schema.parameters:
            names.update(_modes(plan.table.columns[column.position].type, settings))
    for call in plan.function_calls:
        for name, argument in (call.arguments or {}).items():
            if isinstance(argument.value, str):  # `add` may have filled in the table's name
                found[f"the field {name} that {call.function.reference} takes"] = argument.value
        if call.column:
            found[f"the type of field {call.column.name}"] = call.function.result.pg_type.name
            names.update(_modes(call.function.result.pg_type, settings))
    return {f"WALFERRY_{name.upper()}": getattr(settings, name) for name in sorted(names)} | found


def omissions(plan: Plan, settings: Settings) -> frozenset[str]:
    """What the settings keep out of the table's topic. When that ends, the topic must be mended."""
    found = {f"{operation}s" for operation in settings.skip_operations}
    found |= {f"changes from origin {pattern}" for pattern in settings.skip_origins}
    if settings.on_truncate == "skip":
        found.add("truncates")
    if plan.key and not plan.rereads:  # a keyless table's updates are sent whole
        found.add(LARGE_VALUES)
    return frozenset(found)


def _modes(pg_type: PgType, settings: Settings) -> Iterator[str]:
    if pg_type.element:
        yield "array_mode"
    if _is_unknown(pg_type):
        yield "unknown_types"
        if settings.unknown_types == "bytes":
            yield "binary_mode"
    if mode := _MODE_OF_TYPE.get(type_name(pg_type.element or pg_type)):
        yield mode


@lru_cache(_REMEMBERED_TYPES)
def _is_unknown(pg_type: PgType) -> bool:
    return TypeTable(RecordSettings.model_construct(unknown_types="drop")).mapping(pg_type) is None


def _hiding(column: Published, settings: Settings) -> list[object]:
    parameters = column.mapping.schema.parameters
    if column.mask is not None:
        return ["masked", len(column.mask)]
    if "masked" in parameters:
        return ["hashed", *_hashing(settings)]
    return ["shortened", parameters.get("truncateLength")]


def _hashing(settings: Settings) -> list[object]:
    # A digest of the secret reveals nothing new, since the topic's hashes already let a guess be tested.
    secret = settings.hash_key.get_secret_value() if settings.hash_key else ""
    return [settings.hash_method, settings.hash_algorithm, secret]


def key_shape(plan: Plan, settings: Settings, *, with_types: bool = True) -> list[object]:
    """What decides the bytes of the table's keys. When it changes, every row needs a record under a new key.

    `with_types=False` leaves out the types, which can change and keep the keys, as `int` to `bigint`.
    """
    if not plan.key or plan.route is None:
        return []
    columns = {column.name: column for column in plan.table.columns}
    shape: list[object] = [
        _key_column(plan.table.private_name(name), columns[name], settings, with_types) for name in plan.key
    ]
    if plan.route.tag is not None:
        shape += [settings.route_key_field, plan.route.tag]
    if settings.key_format != "json":  # the key holds its schema, or that schema's id
        shape += [settings.key_format, settings.compat, plan.route.schema_name]
    return [*shape, *plan.key_steps]


def _key_column(label: str, column: Column, settings: Settings, with_types: bool) -> list[object]:
    modifier = column.type.modifier if with_types else None
    shape: list[object] = [column.name, column.type.name if with_types else None]
    if column.type.name not in _SAME_IN_EVERY_MODE:
        shape += [modifier, settings.compat, settings.unknown_types]
        shape += [settings.decimal_mode, settings.time_mode, settings.interval_mode, settings.binary_mode]
        shape += [settings.hstore_mode, settings.json_mode, settings.array_mode]
    if matches_any(settings.hash_columns, label):
        shape += [*_hashing(settings), modifier]
    return [*shape, length_for(settings.mask_columns, label), length_for(settings.truncate_columns, label)]
