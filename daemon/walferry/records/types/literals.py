"""Parses PostgreSQL's text of the rarer types. Each function raises ValueError for text of another form."""

import base64
import binascii
import json
import math
import re
import sys
from collections.abc import Mapping, Sequence
from decimal import Decimal

from walferry.records._kernel import twos_complement

_INTERVAL = re.compile(
    rb"(?:([+-]?\d{1,10}) years? ?)?(?:([+-]?\d{1,10}) mons? ?)?(?:([+-]?\d{1,10}) days? ?)?"
    rb"(?:([+-]?)(\d{2,10}):(\d\d):(\d\d)(?:\.(\d{1,6}))?)?"
)
_TIME_WITH_ZONE = re.compile(rb"(\d\d):(\d\d):(\d\d)(\.\d{1,6})?([+-])(\d\d)(?::(\d\d))?(?::(\d\d))?")
_QUOTED = rb'"((?:[^"\\]++|\\.)*+)"'
_HSTORE_PAIR = re.compile(_QUOTED + rb"=>(?:NULL|" + _QUOTED + rb")(?:, |\Z)", re.DOTALL)


def _groups(pattern: re.Pattern[bytes] | bytes, text: bytes) -> tuple[bytes, ...]:
    match = re.fullmatch(pattern, text)
    if match is None:
        raise ValueError("not of its type's form")
    return match.groups(b"")


def money(text: bytes) -> bytes:
    """Turns money in the C locale, such as `-$1,234.50`, into the text of a numeric."""
    return text.translate(None, b"$,")


def money_in(text: bytes, places: int, scale: int) -> bytes:
    """Like `money`, for a currency with `places` decimal places. The result has `scale` of them."""
    return f"{Decimal(money(text).decode()).scaleb(2 - places):.{scale}f}".encode()


def nearest_double(text: bytes) -> bytes:
    """A numeric beyond a double's range becomes the largest double."""
    return repr(max(-sys.float_info.max, min(float(money(text)), sys.float_info.max))).encode()


def variable_scale_decimal(text: bytes) -> dict[str, object]:
    whole, fraction = _groups(rb"(-?\d{1,131072})(?:\.(\d{1,16383}))?", text)
    fraction = fraction.rstrip(b"0")
    return {"scale": len(fraction), "value": twos_complement(int(Decimal((whole + fraction).decode())))}


def interval_parts(text: bytes) -> tuple[int, int, int, int, int, int]:
    """Years, months, days, hours, minutes and microseconds."""
    years, months, days, minus, hours, minutes, seconds, fraction = _groups(_INTERVAL, text)
    sign = -1 if minus == b"-" else 1
    micros = int(seconds + fraction.ljust(6, b"0"))
    return (
        int(years or 0),
        int(months or 0),
        int(days or 0),
        sign * int(hours or 0),
        sign * int(minutes or 0),
        sign * micros,
    )


def interval_iso(text: bytes) -> bytes:
    *parts, micros = interval_parts(text)
    seconds = (b"%d.%06d" % divmod(abs(micros), 10**6)).rstrip(b"0").rstrip(b".")
    return b"P%dY%dM%dDT%dH%dM" % tuple(parts) + (b"-" if micros < 0 else b"") + seconds + b"S"


def interval_micros(text: bytes) -> bytes:
    """Debezium's approximation, in its floating point: a month is a twelfth of 365.25 days."""
    years, months, days, hours, minutes, micros = interval_parts(text)
    all_days = (years * 12 + months) * (365.25 / 12) + days
    seconds = ((all_days * 24 + hours) * 60 + minutes) * 60 + micros / 1e6
    return b"%d" % max(-(2**63), min(int(seconds * 1e6), 2**63 - 1))


def time_in_utc(text: bytes) -> bytes:
    hours, minutes, seconds, fraction, sign, *zone = _groups(_TIME_WITH_ZONE, text)
    offset = sum(int(part or 0) * unit for part, unit in zip(zone, (3600, 60, 1), strict=True))
    local = int(hours) * 3600 + int(minutes) * 60 + int(seconds)
    utc = (local + offset if sign == b"-" else local - offset) % 86400
    return b"%02d:%02d:%02d%sZ" % (utc // 3600, utc // 60 % 60, utc % 60, fraction)


def time_with_z(text: bytes) -> bytes:
    return text + b"Z"


def as_bytea(data: bytes) -> bytes:
    return b"\\x" + data.hex().encode()


def bytea_hex(text: bytes) -> bytes:
    return text.removeprefix(b"\\x")


def bytea(text: bytes) -> bytes:
    return binascii.a2b_hex(bytea_hex(text))


def bytea_base64(text: bytes) -> bytes:
    return base64.b64encode(bytea(text))


def bytea_base64_url_safe(text: bytes) -> bytes:
    return base64.urlsafe_b64encode(bytea(text))


def bit(text: bytes) -> bytes:
    return b"t" if text == b"1" else b"f"


def bits(text: bytes) -> bytes:
    """Little-endian, without the zero bytes at the high end."""
    number = int(_groups(rb"([01]*)", text)[0] or b"0", 2)
    return as_bytea(number.to_bytes((number.bit_length() + 7) // 8, "little"))


def hstore(text: bytes) -> dict[str, str | None]:
    """Parses an hstore. The keys are in a Java HashMap's order, so that its JSON equals Debezium's."""
    pairs: dict[str, str | None] = {}
    position = 0
    while position < len(text):
        match = _HSTORE_PAIR.match(text, position)
        if match is None:
            raise ValueError("not an hstore")
        pairs[_unquoted(match[1])] = None if match[2] is None else _unquoted(match[2])
        position = match.end()
    buckets = max(16, 1 << (math.ceil(len(pairs) / 0.75) - 1).bit_length())
    return {key: pairs[key] for key in sorted(pairs, key=lambda key: _java_hash(key) % buckets)}


def utf16_units(text: str) -> Sequence[int]:
    """A string as Java sees it."""
    return memoryview(text.encode("utf-16")).cast("H")[1:]  # without the byte order mark


def _java_hash(text: str) -> int:
    code = 0
    for unit in utf16_units(text):
        code = (31 * code + unit) % 2**32
    return code ^ code >> 16


def _unquoted(text: bytes) -> str:
    return re.sub(rb"\\(.)", rb"\1", text, flags=re.DOTALL).decode()


def hstore_json(text: bytes) -> bytes:
    return _json_object(hstore(text)).encode()


def hstore_marker(placeholder: str) -> str:
    return _json_object({placeholder: placeholder})


def _json_object(pairs: Mapping[str, str | None]) -> str:
    return json.dumps(pairs, ensure_ascii=False, separators=(",", ":"))


def vector_as_array(text: bytes) -> bytes:
    return b"{%s}" % text[1:-1]


def sparse_vector(text: bytes) -> dict[str, object]:
    entries, dimensions = _groups(rb"\{(.*)\}/(\d{1,10})", text)
    pairs = (entry.split(b":") for entry in entries.split(b",") if entry)
    return {"dimensions": int(dimensions), "vector": {int(index): float(value) for index, value in pairs}}
