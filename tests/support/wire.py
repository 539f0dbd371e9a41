"""Builds tables and pgoutput frames by hand, and runs them through an encoder."""

import json
import struct

from walferry.kafka.registry import Registry
from walferry.records import Column, Encoder, PgType, Planner, SchemaStore, Table
from walferry.records.formats.store import Unregistered, header, unregistered
from walferry.settings.records import RecordSettings

UNCHANGED = object()
BEGIN = (77, 9000, 1709205255123456)  # xid, commit LSN, commit time
COMMIT = 9048


def pg_type(name, modifier=-1):
    if name.endswith("[]"):
        element = pg_type(name[:-2], modifier)
        return PgType(0, f"_{element.name}", modifier=modifier, element=element)
    return PgType(0, name, modifier=modifier, delimiter=";" if name == "box" else ",")


def numeric(precision, scale):
    return pg_type("numeric", (precision << 16 | scale & 0x7FF) + 4)


def table(name="public.t", key=("id",), *, full=False, oid=1, **types):
    types = types or {"id": "int4", "v": "text"}
    columns = tuple(
        Column(column, pg_type(kind) if isinstance(kind, str) else kind, full or column in key, column in key)
        for column, kind in types.items()
    )
    return Table(oid, *name.split(".", 1), columns, key, key, "f" if full else "d")


def _cell(value):
    if value is None or value is UNCHANGED:
        return b"n" if value is None else b"u"
    data = value if isinstance(value, bytes) else str(value).encode()
    return b"t" + struct.pack("!I", len(data)) + data


def _tuple(tag, values):
    return b"" if values is None else tag + struct.pack("!H", len(values)) + b"".join(map(_cell, values))


def frame(operation, *, new=None, key=None, old=None, lsn=100, oid=1):
    header = struct.pack("!cQQqcI", b"w", lsn, lsn, 0, operation, oid)
    return header + _tuple(b"K", key) + _tuple(b"O", old) + _tuple(b"N", new)


def insert(*values, **where):
    return frame(b"I", new=values, **where)


def update(*values, **where):
    return frame(b"U", new=values, **where)


def delete(**where):
    return frame(b"D", **where)


class DictRegistry:
    """Stands in for the HTTP client of a registry that accepts every schema."""

    def __init__(self):
        self.schemas = []
        self.subjects = {}

    def versions(self, subject, _type):
        return reversed(self.subjects.get(subject, []))

    def add(self, schema):
        if schema.text not in self.schemas:
            self.schemas.append(schema.text)
        self.subjects.setdefault(schema.subject, []).append(schema.text)
        return self.find(schema)

    def find(self, schema):
        known = schema.text in self.subjects.get(schema.subject, ())
        return self.schemas.index(schema.text) + 1 if known else None

    def fetch(self, schema_id):
        return self.schemas[schema_id - 1] if 0 < schema_id <= len(self.schemas) else None


class CompletingRegistry(Registry):
    def complete(self, records):
        """The records as they are written once their schemas are registered."""

        def framed(data):
            if not isinstance(data, Unregistered):
                return data
            return header(self.schemas.get(data.schema).id) + data.body

        if not (schemas := unregistered(records)):
            return records
        self.register_schemas(schemas)
        return [(topic, framed(key), framed(value), headers) for topic, key, value, headers in records]


class RegisteringPlanner(Planner):
    """Registers each plan, as the pipeline does, and remembers no ids from other tests."""

    def __init__(self, settings, client, read_only):
        self.registry = CompletingRegistry(settings, read_only=read_only)
        self.registry.schemas, self.registry._client = SchemaStore(), client
        super().__init__(settings, "db", self.registry.schemas)

    def plan(self, *arguments, **options):
        plan = super().plan(*arguments, **options)
        if self.settings.uses_registry:
            self.registry.register(plan)
        return plan


class RegisteringEncoder(Encoder):
    def __init__(self, plans, *, defers=False):
        super().__init__(plans, defers=defers)
        self.registry = plans.registry


def planner(registry=None, *, read_only=False, **settings):
    given = RecordSettings(**{"topic_prefix": "shop", "schema_registry_url": "http://unused"} | settings)
    return RegisteringPlanner(given, registry or DictRegistry(), read_only)


def encoder(*tables, registry=None, defers=False, **settings):
    """An encoder at the start of a transaction."""
    plans = planner(registry, **settings)
    stream = RegisteringEncoder(plans, defers=defers)
    stream.plans.update({each.oid: plans.plan(each) for each in tables or [table()]})
    stream.begin(*BEGIN)
    return stream


def run(stream, *frames):
    out = []
    assert stream.rows(list(frames), 0, out) == len(frames)
    return out


def brief(records):
    """Each record's key and, unless it is a tombstone, its op and images."""
    values = [record[2] and json.loads(record[2]) for record in records]
    return [
        (
            record[1] and json.loads(record[1]),
            *((value["op"], value["before"], value["after"]) if value else ()),
        )
        for record, value in zip(records, values, strict=True)
    ]
