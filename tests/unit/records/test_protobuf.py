"""Protobuf's bytes and field numbers. protoc and Confluent's deserializer are the judges."""

import random
from dataclasses import replace

import pytest

from tests.fuzz.cases import SAMPLES
from tests.support.protoc import compiled, deserialized, plain
from tests.support.wire import (
    COMMIT,
    UNCHANGED,
    DictRegistry,
    delete,
    encoder,
    insert,
    planner,
    run,
    table,
    update,
)
from walferry.errors import SetupError, UnpublishableError
from walferry.records.formats import formats


def schema_of(registry, data):
    return registry.fetch(int.from_bytes(data[:5]))


def read(registry, data):
    return plain(deserialized(schema_of(registry, data), data))


def comparable(value):
    """A map with numbers for keys is an array of entries in Avro."""
    if (
        isinstance(value, list)
        and value
        and isinstance(value[0], dict)
        and list(value[0]) == ["key", "value"]
    ):
        return {each["key"]: each["value"] for each in value}
    return {name: comparable(each) for name, each in value.items()} if isinstance(value, dict) else value


@pytest.mark.parametrize(
    "settings",
    [
        {"decimal_mode": "string", "time_mode": "iso"},
        {"decimal_mode": "logical", "time_mode": "logical", "hstore_mode": "map"},
        {"compat": "debezium"},
    ],
)
def test_every_type_reads_back_with_confluents_deserializer_and_ours_as_it_does_from_avro(settings):
    source = table(full=True, id="int4", **{f"c{place}": kind for place, kind in enumerate(SAMPLES)})
    registry = DictRegistry()
    avro, protobuf = (
        encoder(source, registry=registry, format=name, unchanged_toast="placeholder", **settings)
        for name in ("avro", "protobuf")
    )
    ours, read_back = formats(protobuf.registry.schemas)["protobuf"], set()
    for place, samples in enumerate(SAMPLES.values()):
        for text in [*samples, None, UNCHANGED]:
            change = insert(1, *(text if other == place else None for other in range(len(SAMPLES))))
            try:
                [(_, _, expected, _)] = run(avro, change)
            except UnpublishableError:
                with pytest.raises(UnpublishableError):
                    run(protobuf, change)
                continue
            [(_, _, value, _)] = run(protobuf, change)
            row = comparable(formats(avro.registry.schemas)["avro"].read(expected)["after"])
            assert repr(read(registry, value)["after"]) == repr(row) == repr(ours.read(value)["after"])
            read_back |= {place} if isinstance(text, str) else set()
    assert len(read_back) == len(SAMPLES)


def test_null_differs_from_every_default_value():
    kinds = {"id": "int4", "n": "int8", "s": "text", "b": "bool", "f": "float8", "r": "bytea", "a": "int4[]"}
    registry = DictRegistry()
    stream = encoder(table(**kinds), registry=registry, format="protobuf", envelope="flat")
    changes = [
        insert(0, 0, "", "f", 0, "\\x", "{}"),
        insert(0, *[None] * 6),
        insert(0, *[None] * 5, "{0,NULL}"),
    ]
    nulls = dict.fromkeys(kinds) | {"id": 0}
    assert [read(registry, record[2]) for record in run(stream, *changes)] == [
        {"id": 0, "n": 0, "s": "", "b": False, "f": 0.0, "r": b"", "a": []},
        nulls,
        nulls | {"a": [0, None]},
    ]


def test_a_key_is_confluents_framing_around_its_columns_in_order():
    source = numbered(table(key=("b", "a"), a="int8", v="text", b="text"), 3, 5, 9)
    [(_, key, _, _)] = planner(key_format="protobuf").plan(source).copied([b"-1\tx\tk\n"], 1)
    assert key == b"\0\0\0\0\1\0" + b"\x0a\x01k" + b"\x10" + b"\xff" * 9 + b"\x01"


def test_the_envelope_and_the_events_read_back():
    registry = DictRegistry()
    settings = {"format": "protobuf", "transaction_records": "true", "heartbeat_seconds": 1}
    stream = encoder(table(full=True), registry=registry, **settings)
    long = "x" * 20_000  # its message's length takes three bytes
    records = run(stream, update(1, long, old=(1, "a")), delete(old=(1, None)))
    records = stream.registry.complete(records + stream.commit(COMMIT) + stream.heartbeat())
    begin, updated, deleted, _, end, heartbeat = (each[2] and read(registry, each[2]) for each in records)

    assert (updated["before"], updated["after"]) == ({"id": 1, "v": "a"}, {"id": 1, "v": long})
    assert (deleted["op"], deleted["after"], deleted["transaction"]["total_order"]) == ("d", None, 2)
    source = updated["source"]
    assert (source["lsn"], source["sequence"], source["origin"]) == (100, '[null,"100"]', None)
    assert (begin["id"], begin["event_count"], read(registry, records[0][1])) == (
        "77:9000",
        None,
        {"id": "77:9000"},
    )
    assert end["data_collections"] == [{"data_collection": "public.t", "event_count": 2}]
    assert list(heartbeat) == ["ts_ms"]


@pytest.mark.parametrize(("kind", "text", "expected"), [("jsonb", "{}", "{}"), ("int4[]", "{1}", [1])])
def test_an_outboxs_bare_value_lies_in_a_wrapper(kind, text, expected):
    registry = DictRegistry()
    source = table(id="int4", aggregatetype="text", aggregateid="int4", payload=kind)
    stream = encoder(source, registry=registry, outbox_tables="*", outbox_format="protobuf")
    [(_, _, value, _)] = stream.registry.complete(run(stream, insert(1, "order", 2, text)))
    assert read(registry, value) == {"value": expected}
    assert formats(stream.registry.schemas)["protobuf"].read(value) == expected


def test_awkward_names_compile():
    names = ["id", "_id", "message", "optional", "Value", "Int32List", "1st", "größe", "名前", "string"]
    source = table("9 lives.a-b", **dict.fromkeys(names, "int4[]"))
    registry = DictRegistry()
    stream = encoder(source, registry=registry, format="protobuf", envelope="flat")
    [(_, key, value, _)] = run(stream, insert(*["{1}"] * len(names)))
    assert (read(registry, key), list(read(registry, value).values())) == ({"id": [1]}, [[1]] * len(names))
    assert stream.plans[1].row(value) == {name: [1] for name in names}


def test_names_that_protoc_would_refuse_together_are_refused():
    with pytest.raises(SetupError, match="two fields of one name, from 'unit_price', 'unitPrice'"):
        planner(format="protobuf").plan(table(id="int4", unit_price="int4", unitPrice="int4"))


def numbered(source, *attnums):
    columns = (replace(column, number=number) for column, number in zip(source.columns, attnums, strict=True))
    return replace(source, columns=tuple(columns))


def publish(registry, columns, **settings):
    """Publishes a row after a restart. `columns` is like "id=1 v:text=3". Returns the fields' numbers."""
    parts = [each.replace("=", ":").split(":") for each in columns.split()]
    kinds = {name: kind[0] if kind else "int4" for name, *kind, _ in parts}
    source = numbered(table(key=(), **kinds), *(int(each[-1]) for each in parts))
    plan = planner(registry, format="protobuf", envelope="flat", **settings).plan(source)
    texts = ["{7}" if kind.endswith("]") else str(place) for place, kind in enumerate(kinds.values())]
    [(_, _, value, _)] = plan.copied(["\t".join(texts).encode() + b"\n"], 1)
    row = read(registry, value)
    assert [str(row[name]).replace("[7]", "{7}") for name in kinds] == texts
    fields = compiled(schema_of(registry, value)).DESCRIPTOR.fields
    return " ".join(f"{each.name}={each.number}" for each in fields)


MIGRATIONS = {
    "dropped and added": (["a=1 b=2 c=3", "a=1 c=3 d=4"], "a=1 c=3 d=4"),
    "renamed": (["a=1 b=2", "a=1 z=2"], "a=1 z=2"),
    "retyped": (["a=1 b=2", "a=1 b:text=2"], "a=1 b=2"),
    "dropped, and added under its name": (["a=1 b=2", "a=1", "a=1 b=3"], "a=1 b=3"),
    "replaced by its successor": (["a=1 v=2 next:text=3", "a=1 v:text=3"], "a=1 v=3"),
    "set aside for a new one": (["a=1 v=2", "a=1 old=2 v=3"], "a=1 old=2 v=3"),
    "restored from a dump": (["a=1 c=3 d=4", "a=1 c=2 d=3"], "a=1 c=3 d=4"),
    "restored, then altered": (["a=1 b=2 c=3 d=4", "a=1 c=3 d=4", "a=1 c=2 e=4"], "a=1 c=3 e=5"),
    "restored, then renamed": (["a=1 c=3 d=4", "a=1 c=2 d=3", "a=1 z=2 d=3"], "a=1 z=3 d=4"),
    "renamed amid other migrations": (["a=1 b=2 c=3", "a=0 z=0 c=0", "a=1 z=2 c=3 d=4"], "a=1 z=2 c=3 d=4"),
    "restored without its last column": (["a=1 b=2", "a=1", "a=1 c=2"], "a=1 c=3"),
    "rebuilt in another order": (["a=1 b=2 c=3", "a=1 x=2 b=3 c=4"], "a=1 x=4 b=2 c=3"),
    "repeated from before a drop": (["a=1 b=2 c=3", "a=1 c=3", "a=0 b=0 c=0"], "a=1 b=2 c=3"),
    "repeated from before a rename": (["a=1 b=3", "a=1 z=3", "a=0 b=0"], "a=1 b=3"),
    "first seen from before a drop": (["a=1 c=3", "a=0 b=0 c=0"], "a=1 b=2 c=3"),
    "altered after a backlog": (["a=1 b=2 c=3", "a=0 b=0", "a=1 b=2 c=3 d=4"], "a=1 b=2 c=3 d=4"),
}


@pytest.mark.parametrize(("versions", "expected"), MIGRATIONS.values(), ids=MIGRATIONS)
def test_a_field_keeps_its_number_when_a_table_is(versions, expected):
    registry = DictRegistry()
    assert [publish(registry, columns) for columns in versions][-1] == expected
    registered = len(registry.schemas)
    assert publish(registry, versions[-1]) == publish(registry, versions[-1], read_only=True) == expected
    assert len(registry.schemas) == registered


def test_an_added_field_keeps_its_number_when_columns_are_added():
    registry = DictRegistry()
    assert publish(registry, "a=1", flat_fields="op") == "a=1 __op=2000"
    assert publish(registry, "a=1 b=2", flat_fields="lsn,op") == "a=1 b=2 __lsn=2001 __op=2000"


def test_a_row_that_chooses_its_topic_is_numbered_by_its_attnums():
    registry, settings = DictRegistry(), {"envelope": "flat", "transforms": "topic from v"}
    stream = encoder(numbered(table(), 1, 3), registry=registry, format="protobuf", **settings)
    [(_, _, value, _)] = stream.registry.complete(run(stream, insert(1, "a")))
    assert read(registry, value) == {"id": 1, "v": "a"}
    assert "optional string v = 3;" in schema_of(registry, value)


@pytest.mark.parametrize("step", ["flatten", "wrap all", "extract after", "rename v=w", "cast id=string"])
def test_a_transformed_record_reads_back_alike_with_protoc(step):
    registry = DictRegistry()
    source = numbered(table(full=True), 1, 3)
    stream = encoder(source, registry=registry, format="protobuf", transforms=step)
    [(_, _, value, _)] = run(stream, update(1, "new", old=(1, "old")))
    assert read(registry, value) == formats(stream.registry.schemas)["protobuf"].read(value)
    assert "'new'" in repr(read(registry, value))


def test_a_dropped_columns_number_is_reserved_and_its_messages_stay():
    registry = DictRegistry()
    publish(registry, "a=1 list:int4[]=2")
    publish(registry, "a=1")
    assert "reserved 2;" in registry.schemas[-1]
    assert "message Int32List" in registry.schemas[-1]


def test_another_producers_version_is_passed_over():
    registry = DictRegistry()
    registry.subjects["shop.public.t-value"] = [
        'syntax = "proto3"; import "x.proto"; message Value { int32 a = 5; }'
    ]
    assert publish(registry, "a=1") == "a=1"


@pytest.mark.parametrize("seed", range(3))
def test_no_number_changes_hands_through_random_migrations_and_restores(seed):
    chance, registry = random.Random(seed), DictRegistry()
    columns, last, restored, numbers = {0: ("id", 1)}, 1, False, {}  # each column's name and attnum
    for step in range(1, 30):
        action = chance.choice(["add"] * 4 + ["drop", "rename"] * 2 + ["restore"])
        chosen = chance.choice(list(columns))
        if action == "add":
            last += 1
            columns[step] = f"c{step}", last
        elif action == "drop" and chosen:
            del columns[chosen]
        elif action == "rename" and not restored:
            columns[chosen] = f"c{step}", columns[chosen][1]
        elif action == "restore":
            columns = {each: (name, place) for place, (each, (name, _)) in enumerate(columns.items(), 1)}
            last, restored = len(columns), True
        fields = publish(registry, " ".join(f"{name}={attnum}" for name, attnum in columns.values())).split()
        for column, field in zip(columns, fields, strict=True):
            assert numbers.setdefault(column, field.partition("=")[2]) == field.partition("=")[2]
    assert len(set(numbers.values())) == len(numbers)


def test_a_new_topic_gets_a_java_package_and_an_old_one_keeps_its_schemas():
    new, old = DictRegistry(), DictRegistry()
    settings = {"format": "protobuf", "key_format": "protobuf"}
    run(encoder(registry=new, **settings), insert(1, "a"))
    option = 'option java_package = "shop.public_.t";\n'
    assert [option in text for text in new.schemas] == [True, True]

    old.schemas = [text.replace(option, "") for text in new.schemas]
    old.subjects = {name: [text.replace(option, "")] for name, [text] in new.subjects.items()}
    for registry in (old, new):
        stream = encoder(registry=registry, **settings)
        [(_, key, value, _)] = run(stream, insert(1, "a"))
        assert (key[:5], value[:5], len(registry.schemas)) == (b"\0\0\0\0\1", b"\0\0\0\0\2", 2)
        assert planner(registry, **settings).registry.key_id(stream.plans[1]) == 1
        assert stream.plans[1].row(value) == {"id": 1, "v": "a"}
