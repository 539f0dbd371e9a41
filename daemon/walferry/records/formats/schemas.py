"""Schemas in Kafka Connect's model, and their conversion to Connect's JSON and to Avro.

The Avro form follows Confluent's converter, including its `connect.*` properties, so that a sink recovers the
same Connect schema from either format.
"""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

Json = dict[str, Any]

_AVRO_PRIMITIVES = {"int16": "int", "int32": "int", "int64": "long"}


@dataclass(frozen=True, slots=True)
class Schema:
    """The type of a key, a value or a field."""

    type: str  # boolean, int16, int32, int64, float, double, string, bytes, array, map or struct
    name: str = ""
    version: int = 0
    optional: bool = False
    doc: str = ""
    parameters: Mapping[str, str] = field(default_factory=dict)
    default: object = None  # as JSON shows it
    fields: Mapping[str, "Schema"] = field(default_factory=dict)
    members: tuple["Schema", ...] = ()  # an array's items, or a map's keys and values
    logical: Mapping[str, object] = field(default_factory=dict)  # Avro's logicalType and its attributes
    number: int = 0  # for Protobuf: the attnum of the column that this field holds, if it holds one

    def or_null(self) -> "Schema":
        return replace(self, optional=True)

    @property
    def null_first(self) -> bool:
        """Whether null comes first in the Avro union. Avro requires a default to be of the first branch."""
        return self.default is None


STRING = Schema("string")
BYTES = Schema("bytes")
BOOLEAN = Schema("boolean")
INT16 = Schema("int16")
INT32 = Schema("int32")
INT64 = Schema("int64")
FLOAT = Schema("float")
DOUBLE = Schema("double")


def connect_schema(schema: Schema) -> Json:
    described: Json = {"type": schema.type}
    if schema.type == "struct":
        described["fields"] = [connect_schema(each) | {"field": name} for name, each in schema.fields.items()]
    names = ("keys", "values") if schema.type == "map" else ("items",)
    described.update(zip(names, map(connect_schema, schema.members), strict=False))
    described["optional"] = schema.optional
    described |= _given(
        name=schema.name, version=schema.version, doc=schema.doc, parameters=schema.parameters
    )
    if schema.default is not None:
        described["default"] = schema.default
    return described


@lru_cache(4096)
def avro_name(name: str) -> str:
    legal = re.sub(r"[^A-Za-z0-9_]", "_", name)
    return legal if re.match(r"[A-Za-z_]", legal) else f"_{legal}"


def avro_schema(schema: Schema, defined: set[str] | None = None) -> object:
    """`defined` collects the names of records, since Avro defines each only once."""
    described = _avro_type(schema, set() if defined is None else defined)
    if not schema.optional:
        return described
    return ["null", described] if schema.null_first else [described, "null"]


def _avro_type(schema: Schema, defined: set[str]) -> object:
    name = schema.name
    described: Json = {"type": _AVRO_PRIMITIVES.get(schema.type, schema.type)}
    if schema.type == "struct":
        name = ".".join(map(avro_name, name.split(".")))
        if name in defined:
            return name
        defined.add(name)
        described = _avro_record(name, schema.fields, defined)
    elif schema.type == "array":
        described["items"] = avro_schema(schema.members[0], defined)
    elif schema.type == "map" and schema.members[0].type == "string":
        described["values"] = avro_schema(schema.members[1], defined)
    elif schema.type == "map":
        described = {"type": "array", "items": avro_schema(map_entry(schema), defined)}

    connect = _given(doc=schema.doc, version=schema.version, parameters=schema.parameters)
    if schema.default is not None:
        connect["default"] = _avro_default(schema)
    connect |= _given(name=name, type="int16" if schema.type == "int16" else "")
    described |= {key: value for key, value in schema.logical.items() if key != "logicalType"}
    described |= {f"connect.{key}": value for key, value in connect.items()}
    described |= _given(logicalType=schema.logical.get("logicalType"))
    return described if len(described) > 1 else described["type"]


def map_entry(schema: Schema) -> Schema:
    """The schema of one entry of a map. In Avro, a map whose keys are not strings is an array of these."""
    keys, values = schema.members
    return Schema("struct", "io.confluent.connect.avro.MapEntry", fields={"key": keys, "value": values})


def _avro_record(name: str, fields: Mapping[str, Schema], defined: set[str]) -> Json:
    namespace, _, short_name = name.rpartition(".")
    described: list[Json] = []
    for field_name, schema in fields.items():
        described.append({"name": avro_name(field_name), "type": avro_schema(schema, defined)})
        if schema.optional or schema.default is not None:
            described[-1]["default"] = _avro_default(schema)
    return {"type": "record", "name": short_name, "namespace": namespace, "fields": described}


def _avro_default(schema: Schema) -> object:
    if schema.type == "bytes" and isinstance(schema.default, str):
        return base64.b64decode(schema.default).decode("latin-1")
    return schema.default


def _given(**properties: object) -> Json:
    return {name: value for name, value in properties.items() if value}
