"""The steps that reshape one key or value. Each gives the schema that Connect's transform does."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from operator import itemgetter

from walferry.records.formats.schemas import INT32, STRING, Schema
from walferry.records.transforms import casts
from walferry.records.transforms.layout import Cell, Part, Unfit
from walferry.settings.steps import Step

_NULLS = {
    "string": STRING,
    "int32": INT32,
    "timestamp": Schema(
        "int64", "org.apache.kafka.connect.data.Timestamp", 1, logical={"logicalType": "timestamp-millis"}
    ),
}

Fields = Iterable[tuple[str, Part]]


def reshaped(part: Part, step: Step) -> Part:
    if step.acts_on_fields:
        return _struct(_ON_FIELDS[step.verb](part.fields, step), part)
    match step.verb:
        case "extract":
            return field(part, step.names[0])
        case "wrap":
            # A tombstone stays one.
            return Part.struct({step.names[0]: part}, Part(Schema("struct"), part.value))
        case "flatten":
            [delimiter] = step.names or ["."]
            return _struct(_flat_fields(part, delimiter, optional=part.schema.optional), part)
        case "cast":
            return casts.cast(part, step.names[0], keeps_name=True)
    name, version = step.pairs.get("name", part.schema.name), step.pairs.get("version", part.schema.version)
    return Part(replace(part.schema, name=name, version=int(version)), part.value)


def field(part: Part, name: str) -> Part:
    fields = part.fields
    if name not in fields:
        raise Unfit(f"it has no field {name!r} by then, only {', '.join(fields)}")
    return fields[name]


def with_field(part: Part, name: str, added: Part) -> Part:
    return _struct([*part.fields.items(), (name, added)], part)


def _struct(fields: Fields, like: Part) -> Part:
    found: dict[str, Part] = {}
    for name, part in fields:
        if name in found:
            raise Unfit(f"two fields would be called {name!r}", "rename or drop one of them first")
        found[name] = part
    return Part.struct(found, like)


def _flat_fields(
    part: Part, delimiter: str, *, optional: bool, start: str = ""
) -> Iterator[tuple[str, Part]]:
    for name, each in _members(part).items():
        schema = replace(each.schema, optional=optional or each.schema.optional)
        if schema.type == "struct":
            yield from _flat_fields(each, delimiter, optional=schema.optional, start=start + name + delimiter)
        else:  # `before` and `after` hold the same columns, whose numbers would clash in one message
            yield start + name, Part(replace(schema, number=0) if start else schema, each.value)


def _members(part: Part) -> dict[str, Part]:
    """The part's fields. A column that is written as a struct, like an unscaled numeric, is split up."""
    if not isinstance(cell := part.value, Cell) or part.schema.type != "struct":
        return part.fields
    if any(schema.optional or schema.type == "map" for schema in part.schema.fields.values()):
        raise Unfit(f"column {cell.column.name} cannot be flattened", "drop it in an earlier step")
    return {
        name: Part(schema, replace(casts.derived(cell, schema, itemgetter(name)), is_faithful=False))
        for name, schema in part.schema.fields.items()
    }


def _rename(fields: dict[str, Part], step: Step) -> Fields:
    names = step.pairs
    return [(names.get(name, name), part) for name, part in fields.items()]


def _select(fields: dict[str, Part], step: Step) -> Fields:
    return [(name, part) for name, part in fields.items() if (name in step.names) == (step.verb == "keep")]


def _add(fields: dict[str, Part], step: Step) -> Fields:
    added = [
        (name.rstrip("!?"), Part(replace(STRING, optional=not name.endswith("!")), text))
        for name, text in step.pairs.items()
    ]
    return [*fields.items(), *added]


def _add_null(fields: dict[str, Part], step: Step) -> Fields:
    added = [(name, Part(_NULLS[kind.lower()].or_null(), None)) for name, kind in step.pairs.items()]
    return [*fields.items(), *added]


def _mask(fields: dict[str, Part], step: Step) -> Fields:
    masks = dict(step.arguments)
    return [
        (name, casts.masked(part, masks[name]) if name in masks else part) for name, part in fields.items()
    ]


def _cast(fields: dict[str, Part], step: Step) -> Fields:
    types = step.pairs
    return [(name, casts.cast(part, types[name]) if name in types else part) for name, part in fields.items()]


_ON_FIELDS: dict[str, Callable[[dict[str, Part], Step], Fields]] = {
    "rename": _rename,
    "drop": _select,
    "keep": _select,
    "add": _add,
    "add-null": _add_null,
    "mask": _mask,
    "cast": _cast,
}
