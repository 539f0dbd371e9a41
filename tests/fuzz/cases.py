"""Damaged input for the kernel. Each case must give readable records, or an error that says why not."""

import ctypes
import random
from collections import Counter
from contextlib import suppress

from tests.support import wire
from walferry.errors import UnpublishableError
from walferry.protocol import ProtocolError
from walferry.records import (
    PRESENT,
    UNREADABLE,
    BucketBuffers,
    Incomplete,
    PgType,
    numbered_rows,
    unpack_bucket,
)

_MOODS = PgType(0, "_mood", False, element=PgType(0, "mood", False, "e", labels=("ok", "NULL")))
SAMPLES = {
    "bool": ["t", "f"],
    "int8": ["0", "-9223372036854775808", "9223372036854775807"],
    "float4": ["1e-45", "3.4028235e+38", "NaN"],
    "float8": ["-0.00012345678901234567", "1.7976931348623157e+308", "5e-324", "100", "-Infinity"],
    "numeric": ["-123456789012345678901234567890.0500", "0", "Infinity"],
    wire.numeric(30, 4): ["-99999999999999.9999", "12345678901234567890.1234", "NaN"],
    "money": ["-$92,233,720,368,547,758.08"],
    "text": ['a\tb\n"c" \\ \x01 é € 🫐', "plain text of some length " * 200, ""],
    "jsonb": ['{"a": [1.10, null, "\\""]}'],
    "bytea": ["\\x", "\\x00ff10", "\\x" + "ab" * 3000],
    "date": ["2024-02-29", "4713-01-01 BC", "5874897-12-31", "infinity"],
    "time": ["24:00:00", "01:02:03.456789"],
    "timetz": ["01:02:03.4+05:30:15"],
    "timestamp": ["294276-12-31 23:59:59.999999", "1969-12-31 23:59:59.9", "-infinity"],
    "timestamptz": ["2024-02-29 11:14:15.1234+00", "0200-01-01 00:00:00+00 BC"],
    "interval": ["-178000000 years +2 mons -3 days +2562047788:05:06.78", "00:00:00", "1 day"],
    "varbit": ["", "1010000011"],
    "hstore": ['"a"=>"x\\"y", "é"=>NULL'],
    "point": ["(1.5,-2e+300)"],
    "box": ["(2,3),(0,1)"],
    "path": ["[(0,0),(1,2)]"],
    "geometry": ["0101000020E610000000000000000008400000000000001040"],
    "vector": ["[1,0.5,-2e-05]"],
    "sparsevec": ["{1:1.5,4:2}/5"],
    "text[]": ['{a,"b \\"c\\\\",NULL,"NULL",""}', "{{a,b},{c,d}}", "{{{{{{x}}}}}}", "{}"],
    "int4[]": ["[5:6]={1,2}", "{" + "1," * 200 + "NULL}"],
    "timestamptz[]": ['{"2024-02-29 11:14:15+00",infinity}'],
    "bytea[]": ['{"\\\\x00ff",NULL}'],
    "float8[]": ["{0,-1.5,NULL,NaN}"],
    _MOODS: ["{ok,NULL}", '{"NULL",ok}'],
    "box[]": ["{(1,1),(0,0);(3,3),(2,2)}"],
}
SETTINGS = [
    {},
    {"format": "avro", "on_oversize": "trim"},
    {"format": "protobuf", "on_oversize": "trim", "transaction_records": "true"},
    {"format": "protobuf", "envelope": "flat", "decimal_mode": "logical", "time_mode": "logical"},
    {"format": "avro", "envelope": "flat", "flat_deletes": "rewrite"},
    {"transforms": "flatten _"},
    {"consumer_metadata": "true"},
    {"transforms": f"where {__name__}:is_wanted; compute w={__name__}:shown", "on_oversize": "trim"},
    {"transforms": "wrap event"},
    {"format": "json-with-schema", "transforms": "value drop op; wrap inner; wrap outer"},
    {"format": "avro", "transforms": "value rename after=new; wrap event"},
    {"format": "protobuf", "transforms": "wrap event"},
    *(
        {"format": name, "envelope": "flat", "transforms": "extract v"}
        for name in ("json", "avro", "protobuf")
    ),
    {"format": "protobuf", "transforms": "rename v=w; mask note"},
    {"compat": "debezium", "format": "protobuf", "hstore_mode": "map"},
    {"compat": "debezium", "transaction_records": "true"},
    {"compat": "debezium", "format": "avro", "hstore_mode": "map", "time_mode": "connect"},
    {
        "format": "json-with-schema",
        "decimal_mode": "double",
        "time_mode": "isostring",
        "binary_mode": "base64",
    },
    {"envelope": "flat", "flat_headers": "lsn,sequence,origin", "hash_columns": "*.note", "hash_key": "k"},
    {
        "outbox_tables": "*",
        "outbox_payload_column": "v",
        "outbox_route_column": "id",
        "outbox_key_column": "note",
        "outbox_format": "avro",
    },
]
_TROUBLE = [
    *(bytes([byte]) for byte in b'\0\t\n\\"{}[],;:=.-+eENy09 \x7f\x80\xc3\xed\xf4\xff'),
    b"9" * 20,
    b"NULL",
    b" BC",
    b"\\ud83e",
    b"\\u00",
]


def is_wanted(id, v) -> bool:
    return id == 1 or v is None


def shown(note, v) -> str | None:
    return note and type(v).__name__


class Fuzzer:
    def __init__(self, seed):
        self._random = random.Random(seed)
        self.outcomes = Counter()
        self._targets = []
        for settings in SETTINGS:
            for kind, samples in SAMPLES.items():
                # The column under test comes last, so that reading past it is reading past the allocation.
                stream = wire.encoder(wire.table(id="int4", note="text", v=kind), **settings)
                self._targets.append((stream, [sample.encode() for sample in samples]))

    def run(self, cases):
        for _ in range(cases):
            stream, samples = self._random.choice(self._targets)
            plan = stream.plans[1]
            plan.size_limit.bytes = self._random.choice([10**6] * 5 + [5000])
            text = self._random.choice(samples)
            damage_value = self._random.random() < 0.7
            if damage_value:
                text = self._damaged(text)
            copying = self._random.random() < 0.3
            data = _copy_line(text) if copying else self._frame(text)
            if not damage_value:
                data = self._damaged(data)
            try:
                self.outcomes[self._convert(stream, plan, data, text, copying)] += 1
            except Exception as error:
                error.add_note(f"input {data[:2000]!r} for {plan.table.columns[-1].type.name}")
                raise

    def _convert(self, stream, plan, data, text, copying):
        exact = (ctypes.c_char * len(data)).from_buffer_copy(data)  # a bytes object has room to spare
        out = []
        try:
            stream.begin(*wire.BEGIN)
            if copying:
                with suppress(ProtocolError):  # a look-up's answer has the same form
                    assert list(numbered_rows([exact], ("note", "v"))[0][1]) == ["note", "v"]
                assert len(plan.keys([exact])) == 1
                out = plan.copied([exact], 1)
            else:
                stream.rows([exact], 0, out)
            for each in list(out):
                if isinstance(each, Incomplete):
                    out.remove(each)
                    out += each.complete({"v": text})
            stream.commit(wire.COMMIT)
        except (ProtocolError, UnpublishableError) as error:
            return type(error).__name__
        for topic, key, value, _ in stream.registry.complete(out):
            if topic == plan.topic:
                assert (plan.digests([value]) == [None]) == (plan.row(value) is None)
                assert plan.digests([value]) != [UNREADABLE]
                if value:
                    self._hash_damaged(stream, plan, value)
                plan.show_key(key)
                self._bucket([key or b"", data], [*plan.digests([value]), None])
        return "converted"

    def _hash_damaged(self, stream, plan, value):
        """The kernel reads whatever a topic holds, and must not take a row for another, or for a delete."""
        damaged = self._damaged(value)
        schemas = stream.registry.schemas
        known = schemas.texts.copy()
        stream.registry.fetch_schema(damaged)
        digest, damaged_digest = plan.digests([value, damaged])
        if digest == damaged_digest and digest not in (None, PRESENT):
            with suppress(ValueError):  # Python also reads the parts that are not compared
                assert repr(plan.row(damaged)) == repr(plan.row(value))
        elif damaged_digest is None:
            with suppress(ValueError):
                assert plan.row(damaged) is None
        schemas.texts = known  # remembering each made-up id would look like a leak

    def _bucket(self, keys, digests):
        """A comparison packs keys and digests into files, and reads back whatever the disk returns."""
        buffers = BucketBuffers(0, 0)  # one bucket, since Python's hash of a key is not seeded
        buffers.add(keys, digests)
        [(_, packed)] = buffers.take()
        assert unpack_bucket(packed) == dict(zip(keys, digests, strict=True))
        with suppress(ProtocolError):
            unpack_bucket(self._damaged(packed))

    def _frame(self, text):
        row, operation = (1, "note", text), self._random.randrange(5)
        if operation == 0:
            return wire.update(2, wire.UNCHANGED, wire.UNCHANGED, key=(1, None, None))
        if operation == 1:
            return wire.update(*row, old=row)
        return wire.delete(old=row) if operation == 2 else wire.insert(*row)

    def _damaged(self, data):
        for _ in range(self._random.choice([0, 1, 1, 1, 2, 5])):
            start = self._random.randint(0, min(len(data), self._random.choice([80, len(data)])))
            end = start + self._random.choice([0, 1, 1, 4, len(data)])
            filling = [
                b"",
                self._random.choice(_TROUBLE),
                self._random.randbytes(1),
                data[start:end][:500] * 3,
            ]
            data = data[:start] + self._random.choice(filling) + data[end:]
        return data


def _copy_line(text):
    return b"1\t\\N\t" + text.replace(b"\\", b"\\\\").replace(b"\t", b"\\t").replace(b"\n", b"\\n") + b"\n"
