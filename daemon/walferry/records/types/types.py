"""The table of types: which TypeMapping each PostgreSQL type gets under the settings, in every format."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace

from walferry.records._kernel import Kind
from walferry.records.formats.schemas import (
    BOOLEAN,
    BYTES,
    DOUBLE,
    FLOAT,
    INT16,
    INT32,
    INT64,
    STRING,
    Schema,
)
from walferry.records.table import PgType
from walferry.records.types import geometry, literals, losses
from walferry.records.types.mapping import REFUSED, UUID_NAME, Loss, TypeMapping
from walferry.records.types.money import with_true_amounts
from walferry.settings.records import RecordSettings

_MICROSECOND, _MILLISECOND, _DAY = 1, 1000, 86_400_000_000
_NOT_FINITE = (b"NaN", b"Infinity", b"-Infinity")
_FLOAT_SPECIALS = {text: float(text) for text in _NOT_FINITE}
_VARLENA_HEADER = 4  # PostgreSQL adds it to the modifiers of numeric, char and varchar


def _debezium(kind: str, name: str, **parameters: str) -> Schema:
    return Schema(kind, f"io.debezium.{name}", 1, parameters=parameters)


def _connect(kind: str, name: str, logical: str) -> Schema:
    return Schema(kind, f"org.apache.kafka.connect.data.{name}", 1, logical={"logicalType": logical})


def _struct(name: str, doc: str, **fields: Schema) -> Schema:
    return replace(_debezium("struct", name), doc=doc, fields=fields)


def _infinities(future: object, past: object) -> Mapping[bytes, object]:
    return {b"infinity": future, b"-infinity": past}


def _array(element: TypeMapping, delimiter: str = ",") -> TypeMapping:
    return TypeMapping(
        Schema("array", members=(element.schema,)), Kind.ARRAY, element=element, delimiter=delimiter
    )


def _vector(element: TypeMapping, name: str = "") -> TypeMapping:
    array = replace(_array(element), prepare=literals.vector_as_array)
    return (
        array.described(replace(array.schema, name=f"io.debezium.data.{name}", version=1)) if name else array
    )


TEXT = TypeMapping(STRING)
_FLOAT = TypeMapping(FLOAT, Kind.FLOAT, specials=_FLOAT_SPECIALS)
_DOUBLE = TypeMapping(DOUBLE, Kind.DOUBLE, specials=_FLOAT_SPECIALS)
_JSON = _debezium("string", "data.Json")
_INFINITE_TEXT = _infinities("infinity", "-infinity")
_INFINITE_INT32 = _infinities(2**31 - 1, -(2**31))
_INFINITE_INT64 = _infinities(2**63 - 1, -(2**63))
_INFINITE_JDBC = _infinities(9223372036825200000, -9223372036832400000)
_INFINITE_JDBC_TEXT = _infinities("+292278994-08-16T23:00:00Z", "-292275055-05-16T23:00:00Z")
_SPARSE_VECTOR = _struct(
    "data.SparseDoubleVector",
    "Sparse double vector",
    dimensions=INT16,
    vector=Schema("map", members=(INT16, DOUBLE)),
)

CHARACTER_TYPES = ("text", "varchar", "bpchar", "name", "char", "citext")
_EXTENSION_TYPES = {"citext", "ltree", "hstore", "vector", "halfvec", "sparsevec", "geometry", "geography"}

_FIXED_MAPPINGS = {
    **dict.fromkeys(CHARACTER_TYPES, TEXT),
    **dict.fromkeys(("inet", "cidr", "macaddr", "macaddr8"), TEXT),
    **dict.fromkeys(("int4range", "int8range", "numrange", "daterange", "tsrange", "tstzrange"), TEXT),
    "bool": TypeMapping(BOOLEAN, Kind.BOOLEAN),
    "int2": TypeMapping(INT16, Kind.INTEGER),
    "int4": TypeMapping(INT32, Kind.INTEGER),
    "int8": TypeMapping(INT64, Kind.INTEGER),
    "oid": TypeMapping(INT64, Kind.INTEGER),
    "float4": _FLOAT,
    "float8": _DOUBLE,
    "xml": TypeMapping(_debezium("string", "data.Xml")),
    "ltree": TypeMapping(_debezium("string", "data.Ltree")),
    "tsvector": TypeMapping(_debezium("string", "data.Tsvector")),
}
_OWN_MAPPINGS = {
    **dict.fromkeys(("bit", "varbit", "sparsevec", *geometry.MAPPINGS), TEXT),
    "uuid": TypeMapping(Schema("string", UUID_NAME, 1, logical={"logicalType": "uuid"})),
    "vector": _vector(_FLOAT),
    "halfvec": _vector(_FLOAT),
}
_DEBEZIUM_MAPPINGS = {
    "uuid": TypeMapping(Schema("string", UUID_NAME, 1)),
    **geometry.MAPPINGS,
    "vector": _vector(_DOUBLE, "DoubleVector"),
    "halfvec": _vector(_FLOAT, "FloatVector"),
    "sparsevec": TypeMapping(_SPARSE_VECTOR, Kind.VERBATIM, parse=literals.sparse_vector),
}
_BINARY_MAPPINGS = {
    "bytes": TypeMapping(BYTES, Kind.BYTEA),
    "hex": TypeMapping(STRING, prepare=literals.bytea_hex),
    "base64": TypeMapping(STRING, prepare=literals.bytea_base64),
    "base64-url-safe": TypeMapping(STRING, prepare=literals.bytea_base64_url_safe),
}
_HSTORE_MAPPINGS = {
    "text": TEXT,
    "json": TypeMapping(_JSON, prepare=literals.hstore_json, marker=literals.hstore_marker),
    "map": TypeMapping(
        Schema("map", members=(STRING, STRING.or_null())), Kind.VERBATIM, parse=literals.hstore
    ),
}
_NO_ARRAYS_IN_DEBEZIUM = {
    *("money", "name", "interval", "bit", "varbit", "xml", "tsvector"),
    *("point", "circle", "line", "box", "lseg", "path", "polygon"),
    *("vector", "halfvec", "sparsevec"),
}
_NOT_WRITTEN_AS_ARRAYS = {"int2vector", "oidvector"}
_FORMATS_WITH_LOGICAL_TYPES = ("json-with-schema", "avro")


def type_name(pg_type: PgType) -> str:
    """The name under which this module knows the type. It is empty for a user's own type."""
    known = pg_type.builtin or (pg_type.kind == "b" and pg_type.name in _EXTENSION_TYPES)
    return pg_type.name if known else ""


def character_limit(pg_type: PgType) -> int | None:
    limited = type_name(pg_type) in ("varchar", "bpchar") and pg_type.modifier > _VARLENA_HEADER
    return pg_type.modifier - _VARLENA_HEADER if limited else None


def precision_and_scale(modifier: int) -> tuple[int, int] | tuple[None, None]:
    """A numeric's precision and scale, widened since Avro allows no scale below 0 or above the precision."""
    if modifier < _VARLENA_HEADER:
        return None, None
    precision, packed_scale = divmod(modifier - _VARLENA_HEADER, 1 << 16)
    scale = ((packed_scale & 0x7FF) ^ 0x400) - 0x400  # eleven bits, signed
    return max(precision - min(scale, 0), scale), max(scale, 0)


def _in_milliseconds(mapping: TypeMapping, places: int) -> TypeMapping:
    return mapping if 0 <= places <= 3 else mapping.losing(losses.MICROSECONDS)


def _with_true_amounts(mapping: TypeMapping | None, pg_type: PgType) -> TypeMapping | None:
    if mapping is None or not pg_type.money_parts:
        return mapping
    innermost = pg_type
    while innermost.element:
        innermost = innermost.element
    if mapping.element and not innermost.money_parts:  # its elements are written as money, and not as text
        return mapping
    prepare = mapping.prepare or bytes
    return replace(mapping, prepare=lambda text: prepare(with_true_amounts(pg_type, text)))


class TypeTable:
    """Gives the mapping of each PostgreSQL type under one pipeline's settings."""

    def __init__(self, settings: RecordSettings) -> None:
        self._settings = settings
        self._compat = settings.compat == "debezium"
        self._known: dict[PgType, TypeMapping | None] = {}
        self.binary = _BINARY_MAPPINGS[settings.binary_mode]
        json = TypeMapping(_JSON, Kind.VERBATIM if settings.json_mode == "embedded" else Kind.TEXT)
        self._by_name = (
            _FIXED_MAPPINGS
            | (_DEBEZIUM_MAPPINGS if self._compat else _OWN_MAPPINGS)
            | {"json": json, "jsonb": json, "bytea": self.binary}
            | {"hstore": _HSTORE_MAPPINGS[settings.hstore_mode]}
        )
        self._by_modifier: dict[str, Callable[[int], TypeMapping]] = {
            "numeric": self._numeric,
            "money": self._money,
            "date": self._date,
            "time": self._time,
            "timetz": self._time_with_zone,
            "timestamp": self._timestamp,
            "timestamptz": self._timestamp_with_zone,
            "interval": self._interval,
            "bit": self._bits,
            "varbit": self._varying_bits,
        }

    def mapping(self, pg_type: PgType) -> TypeMapping | None:
        """None if the settings drop columns of this type."""
        known = self._known
        if pg_type not in known:
            known[pg_type] = _with_true_amounts(self._mapping(pg_type) or self._unknown(), pg_type)
        return known[pg_type]

    def meaning(self, pg_type: PgType) -> tuple[object, ...]:
        """What a record's schema says that the type's values stand for, such as a moment in UTC."""
        mapping = self.mapping(pg_type)
        if mapping is None or self._settings.format not in _FORMATS_WITH_LOGICAL_TYPES:
            return ()
        schemas = (mapping.schema, *mapping.schema.members)
        return tuple((each.name, each.logical.get("logicalType")) for each in schemas)

    def forget(self) -> None:
        """Lets go of the mappings made so far, whose types may have been dropped."""
        self._known = {}

    def _mapping(self, pg_type: PgType) -> TypeMapping | None:
        name = type_name(pg_type)
        if name in self._by_name:
            return self._by_name[name]
        if name in self._by_modifier:
            return self._by_modifier[name](pg_type.modifier)
        if pg_type.kind == "e":
            # Labels in a key's schema would change its bytes whenever one is added.
            return (
                TypeMapping(_debezium("string", "data.Enum", allowed=",".join(pg_type.labels)))
                if self._compat
                else TEXT
            )
        if pg_type.element and name not in _NOT_WRITTEN_AS_ARRAYS:
            return self._array_of(pg_type.element)
        return None

    def _array_of(self, pg_type: PgType) -> TypeMapping | None:
        element = self._mapping(pg_type)
        if self._settings.unknown_types != "text" and (
            not element or type_name(pg_type) in _NO_ARRAYS_IN_DEBEZIUM
        ):
            return None
        if self._settings.array_mode == "text":
            return TEXT
        if element and self._compat and pg_type.kind == "e":
            array = replace(_array(element.losing(losses.EMPTY_LABEL)), holds_nulls=False)
        elif element and element.is_embedded:
            array = _array(element.losing(losses.EMBEDDED_ELEMENT).or_null())
        else:
            array = _array((element or TEXT).or_null(), pg_type.delimiter)
        return array.losing(losses.ARRAY_BOUNDS)

    def _unknown(self) -> TypeMapping | None:
        if self._settings.unknown_types != "bytes":
            return TEXT if self._settings.unknown_types == "text" else None
        prepare = self.binary.prepare or bytes
        return replace(self.binary, prepare=lambda text: prepare(literals.as_bytea(text)))

    def _numeric(self, modifier: int) -> TypeMapping:
        return self._decimal(*precision_and_scale(modifier))

    def _money(self, places: int) -> TypeMapping:
        """The modifier is the currency's number of decimal places, unless that is the usual two."""
        scale = 2 if places < 0 else places
        if self._compat:
            scale = max(scale, 2)
        mapping = self._decimal(None if self._compat else 19, scale)
        prepare = mapping.prepare or literals.money
        if places < 0:
            return replace(mapping, prepare=prepare)

        def amount(text: bytes) -> bytes:
            return literals.money_in(text, places, scale)

        def of_amount(loss: Loss) -> Loss:
            return loss._replace(alters=lambda text: loss.alters(amount(text)))

        rounding = tuple(map(of_amount, mapping.losses))
        return replace(mapping, prepare=lambda text: prepare(amount(text)), losses=rounding)

    def _decimal(self, precision: int | None, scale: int | None) -> TypeMapping:
        mode = self._settings.decimal_mode
        if mode == "double":
            double = replace(_DOUBLE, prepare=literals.nearest_double)
            is_exact = precision is not None and precision <= sys.float_info.dig
            return double if is_exact else double.losing(losses.DIGITS)
        if mode == "string" or (mode == "logical" and scale is None):
            names = ("NAN", "POSITIVE_INFINITY", "NEGATIVE_INFINITY")
            specials = dict(zip(_NOT_FINITE, names, strict=True)) if self._compat else {}
            return TypeMapping(STRING, specials=specials, zero=f"{0:.{scale or 0}f}")
        unwritable = dict.fromkeys(_NOT_FINITE, None if self._compat else REFUSED)
        if scale is None:
            schema = _struct("data.VariableScaleDecimal", "Variable scaled decimal", scale=INT32, value=BYTES)
            parse = literals.variable_scale_decimal
            return TypeMapping(schema, Kind.VERBATIM, parse=parse, specials=unwritable, zero=parse(b"0"))
        schema = replace(
            _connect("bytes", "Decimal", "decimal"),
            parameters={"scale": str(scale)}
            | ({"connect.decimal.precision": str(precision)} if precision else {}),
            logical={"scale": scale, "precision": precision or 64, "logicalType": "decimal"},
        )
        return TypeMapping(schema, Kind.DECIMAL, scale, specials=unwritable, zero=b"\0")

    def _counted(self, kind: str, name: str, logical: str) -> Schema:
        schema = _debezium(kind, f"time.{name}")
        return (
            replace(schema, logical={"logicalType": logical})
            if self._settings.time_mode == "logical"
            else schema
        )

    def _moment_text(self, name: str, zero: str, infinities: Mapping[bytes, object]) -> TypeMapping:
        if self._settings.time_mode == "iso":
            return TypeMapping(STRING, Kind.MOMENT_TEXT, specials=_INFINITE_TEXT, zero=zero)
        return TypeMapping(
            _debezium("string", f"time.{name}"), Kind.ZONED_TEXT, specials=infinities, zero=f"{zero}Z"
        )

    def _date(self, _modifier: int) -> TypeMapping:
        mode = self._settings.time_mode
        if mode in ("iso", "isostring"):
            return self._moment_text("IsoDate", "1970-01-01", _INFINITE_TEXT)
        schema = (
            _connect("int32", "Date", "date") if mode == "connect" else self._counted("int32", "Date", "date")
        )
        return TypeMapping(schema, Kind.MOMENT_COUNT, _DAY, specials=_INFINITE_INT32)

    def _time(self, places: int) -> TypeMapping:
        match self._settings.time_mode:
            case "iso":
                return TypeMapping(STRING, zero="00:00:00")
            case "isostring":
                return TypeMapping(
                    _debezium("string", "time.IsoTime"), prepare=literals.time_with_z, zero="00:00:00Z"
                )
            case "connect":
                schema = _connect("int32", "Time", "time-millis")
                return _in_milliseconds(TypeMapping(schema, Kind.CLOCK_COUNT, _MILLISECOND), places)
            case "adaptive" if 0 <= places <= 3:
                return TypeMapping(_debezium("int32", "time.Time"), Kind.CLOCK_COUNT, _MILLISECOND)
        return TypeMapping(self._counted("int64", "MicroTime", "time-micros"), Kind.CLOCK_COUNT, _MICROSECOND)

    def _time_with_zone(self, _places: int) -> TypeMapping:
        if self._settings.time_mode in ("iso", "logical"):
            return TEXT
        return TypeMapping(
            _debezium("string", "time.ZonedTime"), prepare=literals.time_in_utc, zero="00:00:00Z"
        ).losing(losses.TIME_ZONE)

    def _timestamp(self, places: int) -> TypeMapping:
        match self._settings.time_mode:
            case "iso" | "isostring":
                return self._moment_text("IsoTimestamp", "1970-01-01T00:00:00", _INFINITE_JDBC_TEXT)
            case "logical":
                return self._logical_timestamp("local-timestamp-micros")
            case "connect":
                schema, unit = _connect("int64", "Timestamp", "timestamp-millis"), _MILLISECOND
            case _ if 0 <= places <= 3:
                schema, unit = _debezium("int64", "time.Timestamp"), _MILLISECOND
            case _:
                schema, unit = _debezium("int64", "time.MicroTimestamp"), _MICROSECOND
        if unit == _MICROSECOND:
            return TypeMapping(schema, Kind.MOMENT_COUNT, unit, specials=_INFINITE_INT64)
        return _in_milliseconds(TypeMapping(schema, Kind.MOMENT_COUNT, unit, specials=_INFINITE_JDBC), places)

    def _timestamp_with_zone(self, places: int) -> TypeMapping:
        if self._settings.time_mode == "logical":
            return self._logical_timestamp("timestamp-micros")
        schema = _debezium("string", "time.ZonedTimestamp")
        places = places if 0 <= places <= 6 else 6
        return TypeMapping(
            schema, Kind.ZONED_TEXT, places, specials=_INFINITE_TEXT, zero="1970-01-01T00:00:00Z"
        )

    def _logical_timestamp(self, logical: str) -> TypeMapping:
        schema = self._counted("int64", "MicroTimestamp", logical)
        return TypeMapping(schema, Kind.MOMENT_COUNT, _MICROSECOND, specials=_INFINITE_INT64)

    def _interval(self, _modifier: int) -> TypeMapping:
        if self._settings.interval_mode == "numeric":
            schema = _debezium("int64", "time.MicroDuration")
            return TypeMapping(
                schema, Kind.INTEGER, prepare=literals.interval_micros, specials=_INFINITE_INT64
            ).losing(losses.INTERVAL)
        schema = _debezium("string", "time.Interval")
        return TypeMapping(
            schema, prepare=literals.interval_iso, specials=_INFINITE_TEXT, zero="P0Y0M0DT0H0M0S"
        )

    def _bits(self, length: int) -> TypeMapping:
        if length == 1:
            return TypeMapping(BOOLEAN, Kind.BOOLEAN, prepare=literals.bit)
        schema = _debezium("bytes", "data.Bits", length=str(length if length > 0 else 2**31 - 1))
        return TypeMapping(schema, Kind.BYTEA, prepare=literals.bits)

    def _varying_bits(self, length: int) -> TypeMapping:
        return self._bits(length).losing(losses.NO_BITS if length == 1 else losses.LEADING_ZEROS)
