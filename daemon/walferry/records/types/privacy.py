"""The type mappings for hashed, masked and shortened columns, which replace those of their own types."""

import enum
import hashlib
import hmac
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from walferry.records._kernel import Kind
from walferry.records.formats.schemas import STRING
from walferry.records.table import PgType
from walferry.records.types.literals import utf16_units
from walferry.records.types.mapping import TypeMapping
from walferry.records.types.types import character_limit
from walferry.settings.records import RecordSettings
from walferry.settings.steps import HIDING_VERBS
from walferry.settings.values import Pattern, matches_any

MASKED = replace(STRING, parameters={"masked": "true"})


class Treatment(enum.IntEnum):
    """How a column is hidden. A higher value hides more."""

    CLEAR = 0
    SHORTENED = 1
    HASHED = 2
    MASKED = 3
    EXCLUDED = 4


def length_for(pairs: Iterable[tuple[Pattern, str]], column: str) -> int | None:
    return next((int(length) for pattern, length in pairs if pattern.matches(column)), None)


def treatment(settings: RecordSettings, column: str) -> Treatment:
    """What the privacy settings do to a column of this name, as schema.table.column."""
    if matches_any(settings.exclude_columns, column):
        return Treatment.EXCLUDED
    if length_for(settings.mask_columns, column) is not None:
        return Treatment.MASKED
    if matches_any(settings.hash_columns, column):
        return Treatment.HASHED
    return Treatment.CLEAR if length_for(settings.truncate_columns, column) is None else Treatment.SHORTENED


def hides_any(settings: RecordSettings) -> bool:
    return any(step.verb in HIDING_VERBS for step in settings.transforms) or any(
        (settings.exclude_columns, settings.mask_columns, settings.hash_columns, settings.truncate_columns)
    )


def hashed(settings: RecordSettings, pg_type: PgType) -> TypeMapping:
    """The mapping for a hashed column. It hashes PostgreSQL's text, so equal values still join."""
    key = settings.hash_key.get_secret_value().encode() if settings.hash_key else b""
    algorithm = settings.hash_algorithm.replace("sha-", "sha").replace("-", "_")
    if settings.hash_method == "hmac":
        return TypeMapping(MASKED, prepare=partial(_hmac, key, algorithm))
    digest = partial(_salted, key, algorithm, settings.hash_method == "salted-v1", character_limit(pg_type))
    return TypeMapping(MASKED, prepare=digest, zero=digest(b"").decode())


def _hmac(key: bytes, algorithm: str, text: bytes) -> bytes:
    return hmac.digest(key, text, algorithm).hex().encode()


def _salted(salt: bytes, algorithm: str, serialized: bool, limit: int | None, text: bytes) -> bytes:
    digest = hashlib.new(algorithm, salt + (_java_serialized(text) if serialized else text))
    return digest.hexdigest()[:limit].encode()


def _java_serialized(text: bytes) -> bytes:
    """What Java's ObjectOutputStream writes for a string. It encodes each half of a surrogate pair alone."""
    data = "".join(map(chr, utf16_units(text.decode()))).encode(errors="surrogatepass")
    length = b"\x74" + len(data).to_bytes(2) if len(data) < 2**16 else b"\x7c" + len(data).to_bytes(8)
    return b"\xac\xed\x00\x05" + length + data


def shortened(mapping: TypeMapping, length: int) -> TypeMapping:
    """The mapping for a text or bytea column that is cut to `length`."""
    schema = replace(mapping.schema, parameters={"truncateLength": str(length)})
    if mapping.kind == Kind.BYTEA or mapping.prepare:
        prepare = mapping.prepare or bytes
        return replace(mapping, schema=schema, prepare=lambda text: prepare(text[: len(b"\\x") + 2 * length]))
    return replace(mapping, schema=schema, prepare=partial(_first_characters, length))


def _first_characters(length: int, text: bytes) -> bytes:
    """Counted as Debezium counts: a character beyond U+FFFF is two."""
    return text.decode().encode("utf-16-le")[: 2 * length].decode("utf-16-le", errors="ignore").encode()
