"""What decides the bytes of a table's keys. When it changes, every row needs a record under its new key.

The checkpoint stores a digest of this shape. Take care when you add to it: if the digest changes for a table
whose keys stay the same, every pipeline copies that table again at its next upgrade.
"""

from walferry.records import Plan
from walferry.records.table import Column
from walferry.records.types.privacy import length_for
from walferry.settings import Settings
from walferry.settings.values import matches_any

_SAME_IN_EVERY_MODE = ("bool", "int2", "int4", "int8", "text", "varchar", "uuid")


def key_shape(plan: Plan, settings: Settings, *, with_types: bool = True) -> list[object]:
    """`with_types=False` leaves out the types, which can change and keep the keys, as `int` to `bigint`."""
    if not plan.key or plan.route is None:
        return []
    columns = {column.name: column for column in plan.table.columns}
    shape: list[object] = [
        _column(plan.table.private_name(name), columns[name], settings, with_types) for name in plan.key
    ]
    if plan.route.tag is not None:
        shape += [settings.route_key_field, plan.route.tag]
    if settings.key_format != "json":  # the key holds its schema, or that schema's id
        shape += [settings.key_format, settings.compat, plan.route.schema_name]
    return [*shape, *plan.key_steps]


def _column(label: str, column: Column, settings: Settings, with_types: bool) -> list[object]:
    modifier = column.type.modifier if with_types else None
    shape: list[object] = [column.name, column.type.name if with_types else None]
    if column.type.name not in _SAME_IN_EVERY_MODE:
        shape += [modifier, settings.compat, settings.unknown_types]
        shape += [settings.decimal_mode, settings.time_mode, settings.interval_mode, settings.binary_mode]
        shape += [settings.hstore_mode, settings.json_mode, settings.array_mode]
    if matches_any(settings.hash_columns, label):
        # A digest of the secret reveals nothing new, since the topic's keys already let a guess be tested.
        secret = settings.hash_key.get_secret_value() if settings.hash_key else ""
        shape += [settings.hash_method, settings.hash_algorithm, secret, modifier]
    return [*shape, length_for(settings.mask_columns, label), length_for(settings.truncate_columns, label)]
