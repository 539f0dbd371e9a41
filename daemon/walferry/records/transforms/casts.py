"""What becomes of one field under `cast` and `mask`, by the rules of Connect's Cast and MaskField."""

import base64
import json
import math
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

from walferry.errors import UnpublishableError
from walferry.records._kernel import Kind, json_float
from walferry.records.formats.framing import Format
from walferry.records.formats.schemas import Schema
from walferry.records.formats.serializing import TemplateField
from walferry.records.transforms.layout import Cell, Conversion, Part, Unfit
from walferry.records.types import literals
from walferry.records.types.mapping import REFUSED, Loss, TypeMapping

BITS = {"int8": 8, "int16": 16, "int32": 32, "int64": 64}
DECIMAL = "org.apache.kafka.connect.data.Decimal"
MILLISECONDS_IN = {
    "org.apache.kafka.connect.data.Date": 86_400_000,
    "org.apache.kafka.connect.data.Time": 1,
    "org.apache.kafka.connect.data.Timestamp": 1,
}
_FLOATS = {"float32": "float", "float64": "double"}
_DAY = 86_400_000


def cast(part: Part, type_name: str, *, keeps_name: bool = False) -> Part:
    source, target = part.schema, _FLOATS.get(type_name.lower(), type_name.lower())
    is_binary = source.type == "bytes" and source.name != DECIMAL
    if source.type in ("struct", "array", "map") or (is_binary and target != "string"):
        hint = "; set WALFERRY_DECIMAL_MODE=string or double" if source.name.endswith("Decimal") else ""
        raise Unfit(f"a field of the type {source.type} cannot become {type_name}{hint}")
    convert = partial(_cast_value, source, target)
    schema = Schema(target, optional=source.optional, number=source.number)
    if keeps_name:
        schema = replace(source, type=target, logical={})
    try:
        schema = replace(schema, default=None if source.default is None else convert(source.default))
        if isinstance(part.value, Cell):
            return Part(schema, _cast_cell(part.value, source, schema, convert))
        if not isinstance(part.value, TemplateField):
            return Part(schema, None if part.value is None else convert(part.value))
    except ValueError:
        raise Unfit(f"the field's default, mask or constant is no {type_name}") from None
    if target != source.type:
        raise Unfit("a position or a time from the envelope cannot be cast")
    return Part(schema, part.value)


def _cast_cell(cell: Cell, source: Schema, schema: Schema, convert: Conversion) -> Cell:
    cell = replace(cell, mapping=cell.mapping.unembedded())
    widens = source.type in BITS and BITS.get(schema.type, 0) >= BITS[source.type]
    is_same = widens or source.type == schema.type
    changed = derived(cell, schema, convert)
    if is_same and cell.mapping.kind != Kind.VERBATIM:
        changed = replace(changed, mapping=cell.mapping.described(schema))
    elif direct := _direct(cell.mapping, schema):
        changed = replace(
            changed, mapping=replace(changed.mapping, kind=direct[0], prepare=direct[1], parse=None)
        )
    if is_same or (schema.type == "string" and source.name not in MILLISECONDS_IN):
        return changed
    return replace(changed, mapping=changed.mapping.losing(_loss(cell, source, schema, convert)))


def _loss(cell: Cell, source: Schema, schema: Schema, convert: Conversion) -> Loss:
    """A cast alters a value unless its result is the same number, or prints as the same text."""
    as_json = cell.mapping.converter(cell.column.name, Format(), "-")

    def alters(text: bytes) -> bool:
        try:
            value = json.loads(as_json.convert(text))
            if source.name in MILLISECONDS_IN and schema.type == "string":
                return bool(value < 0)  # Connect prints only the time of day of those
            if source.name == DECIMAL:
                return _decimal(source, value) != _number(convert(value))
            if source.type == "string":
                return bool(_text(schema, convert(value)) != value)
            return _number(value) != _number(convert(value))
        except (ValueError, TypeError, UnpublishableError):
            return True

    return Loss(
        alters, f"a value that its cast to {schema.type} alters", "take that cast out of WALFERRY_TRANSFORMS"
    )


def _number(value: Any) -> Decimal:
    """A float stands for the number that is its shortest form."""
    return Decimal(repr(value) if isinstance(value, float) else value)


def _decimal(source: Schema, value: str | bytes) -> Decimal:
    data = base64.b64decode(value) if isinstance(value, str) else value
    return Decimal(f"{int.from_bytes(data, signed=True)}E-{source.parameters['scale']}")


def _direct(mapping: TypeMapping, target: Schema) -> tuple[Kind, Callable[[bytes], bytes] | None] | None:
    """How the kernel can write the commonest casts of a number straight from PostgreSQL's text."""
    if mapping.prepare or mapping.kind not in (Kind.INTEGER, Kind.DECIMAL):
        return None
    if target.type == "double":
        return Kind.DOUBLE, literals.nearest_double
    # Java prints a decimal with an exponent only if it has more than six places.
    return (Kind.TEXT, None) if target.type == "string" and mapping.scale <= 6 else None


def derived(cell: Cell, schema: Schema, convert: Conversion) -> Cell:
    """A cell that Python computes for each row, by applying `convert` to the value of `cell`."""
    mapping, name = cell.mapping, cell.column.name
    as_json = mapping.converter(name, Format(), "-")

    def parse(text: bytes) -> object:
        with suppress(ValueError):  # its message may quote the cell
            return convert(json.loads(as_json.convert(text)))
        raise UnpublishableError(
            f"column {name} holds a value that cannot be cast to {schema.type}",
            why="Skipping it would lose the change, so nothing after it is published.",
            fix="take that cast out of WALFERRY_TRANSFORMS",
            reason="unrepresentable",
        )

    def attempt(value: object, otherwise: object) -> object:
        try:
            return value if value is None or value is REFUSED else convert(value)
        except ValueError:
            return otherwise

    specials = {text: attempt(value, REFUSED) for text, value in mapping.specials.items()}
    zero = attempt(mapping.stand_in, None)
    return replace(
        cell,
        mapping=TypeMapping(
            schema, Kind.VERBATIM, parse=parse, specials=specials, zero=zero, losses=mapping.losses
        ),
        mask=None if cell.mask is None else convert(cell.mask),
        conversions=(*cell.conversions, convert),
    )


def masked(part: Part, replacement: str | None) -> Part:
    schema = part.schema
    if replacement is None:
        mask = b"\0" if schema.name == DECIMAL else TypeMapping(replace(schema, default=None)).stand_in
    elif schema.type in ("string", "float", "double", *BITS):
        try:
            mask = _cast_value(Schema("string"), schema.type, replacement)
        except ValueError:
            raise Unfit(f"{replacement!r} is no {schema.type}, as the masked field is") from None
    else:
        raise Unfit(f"only text and numbers take a replacement, not {schema.type}", "leave out the = part")
    if schema.type == "string":  # a reader would refuse a mask that claims to be a UUID
        schema = replace(schema, logical={})
    if not isinstance(part.value, Cell):
        return Part(schema, None if part.value is None else mask)
    conversions = (*part.value.conversions, lambda _value: mask)
    return Part(schema, replace(part.value, mask=mask, conversions=conversions, is_faithful=False))


def _cast_value(source: Schema, target: str, value: Any) -> object:
    """Raises ValueError for text that is not of the target's form."""
    if source.type == "bytes":
        if source.name != DECIMAL:
            return value if isinstance(value, str) else base64.b64encode(value).decode()
        value = _decimal(source, value)
    elif source.type in _FLOATS.values():
        value = float(value)
    if target == "string":
        return _text(source, value)
    if source.type == "float":
        value = _single(value)
    if target == "boolean":
        return value.lower() == "true" if isinstance(value, str) else _whole(value, 64) != 0
    if target in BITS:
        return _whole(value, BITS[target])
    if isinstance(value, str) and not re.fullmatch(
        r"\s*[+-]?(NaN|Infinity|[0-9.]+([eE][+-]?[0-9]+)?)\s*", value
    ):
        raise ValueError
    return float(value) if target == "double" else _shortest_single(float(value))


def _text(source: Schema, value: object) -> str:
    if isinstance(value, float):
        text = json.dumps(value)
        return json_float(text.encode()).decode() if math.isfinite(value) else text
    if isinstance(value, int) and source.name in MILLISECONDS_IN:
        return _moment(value * MILLISECONDS_IN[source.name])
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _moment(milliseconds: int) -> str:
    """Connect chooses the form by the value, not by its type."""
    try:
        text = (datetime(1970, 1, 1) + timedelta(milliseconds=milliseconds)).isoformat(
            timespec="milliseconds"
        )
    except OverflowError:
        raise ValueError from None
    day, _, clock = text.partition("T")
    if milliseconds < _DAY:
        return f"{clock}Z"
    return f"{text}Z" if milliseconds % _DAY else day


def _whole(value: str | float | Decimal, bits: int) -> int:
    """As in Java, a float stops at the ends of its range, and a number that is too large wraps around."""
    half = 1 << bits - 1
    if isinstance(value, str) and not (re.fullmatch(r"[+-]?[0-9]+", value) and -half <= int(value) < half):
        raise ValueError
    if isinstance(value, float):
        end = 1 << max(bits, 32) - 1
        value = 0 if math.isnan(value) else max(-end, min(end - 1, value))
    return (int(value) + half) % (2 * half) - half


def _single(number: float) -> float:
    try:
        return float(struct.unpack("<f", struct.pack("<f", number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def _shortest_single(number: float) -> float:
    single = _single(number)
    rounded = (float(f"{single:.{digits}g}") for digits in range(1, 10))
    return next((each for each in rounded if _single(each) == single), single)
