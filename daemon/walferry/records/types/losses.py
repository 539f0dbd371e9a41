"""The values that some modes cannot write exactly. A row's value may lose them, but its key may not."""

from decimal import Decimal

from walferry.records.types import literals
from walferry.records.types.mapping import Loss

_AS_TEXT = "set WALFERRY_ARRAY_MODE=text"
_AS_ISO = "set WALFERRY_TIME_MODE=iso"
_AS_HASH = "hash the column with WALFERRY_HASH_COLUMNS"


def _has_microseconds(text: bytes) -> bool:
    fraction = text.partition(b".")[2].removesuffix(b" BC")
    return len(fraction) > 3  # PostgreSQL prints no zeros at the end


def _is_rounded(text: bytes) -> bool:
    """A double stands for the one number that is its shortest form."""
    if not text[-1:].isdigit():
        return False
    return Decimal(literals.nearest_double(text).decode()) != Decimal(literals.money(text).decode())


def _is_approximated(text: bytes) -> bool:
    if text.endswith(b"infinity"):
        return False
    years, months, days, hours, minutes, micros = literals.interval_parts(text)
    exact = ((days * 24 + hours) * 60 + minutes) * 60_000_000 + micros
    return bool(years or months) or int(literals.interval_micros(text)) != exact or abs(exact) >= 2**63 - 1


def _is_moved_to_utc(text: bytes) -> bool:
    return not text.endswith(b"+00") or text.startswith(b"24")


ARRAY_BOUNDS = Loss(lambda text: text.startswith(b"["), "an array whose first index is not 1", _AS_TEXT)
EMPTY_LABEL = Loss(lambda text: not text, "an empty label, which also stands for a NULL element", _AS_TEXT)
EMBEDDED_ELEMENT = Loss(
    lambda text: text == b"null" or text.startswith(b"["),
    "a JSON null or a JSON array within an array",
    "set WALFERRY_JSON_MODE=string",
)
MICROSECONDS = Loss(_has_microseconds, "a fraction of a millisecond", _AS_ISO)
TIME_ZONE = Loss(_is_moved_to_utc, "a time of day outside UTC, or 24:00", _AS_ISO)
DIGITS = Loss(_is_rounded, "a number with more digits than a double has", "set WALFERRY_DECIMAL_MODE=string")
INTERVAL = Loss(
    _is_approximated,
    "an interval that is only approximated in microseconds",
    "set WALFERRY_INTERVAL_MODE=string",
)
LEADING_ZEROS = Loss(lambda text: text.startswith(b"0"), "a bit string that starts with a zero", _AS_HASH)
NO_BITS = Loss(lambda text: not text, "an empty bit string", _AS_HASH)


def shortening(length: int, *, is_bytea: bool) -> Loss:
    def is_cut(text: bytes) -> bool:
        return len(literals.bytea(text) if is_bytea else literals.utf16_units(text.decode())) > length

    return Loss(is_cut, "a value that is shortened", "hash the column with WALFERRY_HASH_COLUMNS instead")


SHORT_HASH = Loss(lambda _text: True, "a salted hash that is cut short", "set WALFERRY_HASH_METHOD=hmac")
