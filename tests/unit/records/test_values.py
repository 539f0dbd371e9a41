"""The form of each type: spellings and corners that the tests on PostgreSQL leave out."""

import base64
import io
import json
import random
import re
from dataclasses import replace

import fastavro
import pytest

from tests.support.wire import (
    UNCHANGED,
    DictRegistry,
    delete,
    encoder,
    insert,
    numeric,
    pg_type,
    run,
    table,
)
from walferry.errors import UnpublishableError
from walferry.protocol import ProtocolError
from walferry.records import UNAVAILABLE, Column, PgType
from walferry.records._kernel import json_string


def written(kind, text, **settings):
    [record] = run(encoder(table(id="int4", v=kind), envelope="flat", **settings), insert(1, text))
    return re.fullmatch(r'\{"id":1,"v":(.*)\}', record[2].decode(), re.DOTALL)[1]


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        ("float8", "100", "100.0"),
        ("float8", "-0", "-0.0"),
        ("float8", "0.001", "0.001"),
        ("float8", "0.0009", "9.0E-4"),
        ("float8", "9999999.5", "9999999.5"),
        ("float8", "10000000", "1.0E7"),
        ("float8", "1.2345e+22", "1.2345E22"),
        ("float8", "1e-300", "1.0E-300"),
        ("float8", "5e-324", "4.9E-324"),
        ("float4", "1e-45", "1.4E-45"),
        ("float4", "-Infinity", '"-Infinity"'),
        ("text", '\x1f\x7f\b\v"\\/é🫐', '"\\u001F\x7f\\b\\u000B\\"\\\\/é\\uD83E\\uDED0"'),
    ],
)
def test_floats_and_strings_are_spelt_as_java_spells_them(kind, text, expected):
    assert written(kind, text) == expected


def test_a_string_is_escaped_alike_wherever_its_special_characters_lie():
    dice = random.Random(0)
    for size in [*range(40), *range(4090, 4105), 20_000]:
        for share in (0.01, 0.3, 1):
            text = "".join(
                dice.choice('"\\"\\\n\x01\x7fé€') if dice.random() < share else "a" for _ in range(size)
            )
            assert json_string(text.encode()) == json.dumps(text, ensure_ascii=False).encode()


@pytest.mark.parametrize(
    ("kind", "text", "settings", "expected"),
    [
        ("interval", "-1 years +2 mons -3 days +100:05:06.5", {}, "P-1Y2M-3DT100H5M6.5S"),
        ("interval", "-00:00:00.25", {}, "P0Y0M0DT0H0M-0.25S"),
        ("interval", "00:00:10", {}, "P0Y0M0DT0H0M10S"),
        ("interval", "1 day", {}, "P0Y0M1DT0H0M0S"),
        ("interval", "-infinity", {}, "-infinity"),
        ("interval", "1 mon", {"interval_mode": "numeric"}, 2_629_800_000_000),
        ("timetz", "00:30:00.5+05:30:15", {}, "00:30:00.5+05:30:15"),
        ("timetz", "00:30:00.5+05:30:15", {"time_mode": "adaptive"}, "18:59:45.5Z"),
        ("date", "0001-12-31 BC", {}, "0000-12-31"),
        ("date", "infinity", {"time_mode": "adaptive"}, 2**31 - 1),
        ("timestamp", "1969-12-31 23:59:59.9999", {"time_mode": "connect"}, -1),
        ("numeric", "NaN", {"compat": "debezium"}, None),
        ("numeric", "-Infinity", {"compat": "debezium", "decimal_mode": "string"}, "NEGATIVE_INFINITY"),
        ("numeric", "NaN", {"decimal_mode": "double"}, "NaN"),
        ("numeric", "1.500", {"decimal_mode": "precise"}, {"scale": 1, "value": "Dw=="}),
        ("money", "-$1,234.50", {"decimal_mode": "double"}, -1234.5),
        ("bytea", "\\xfbff", {"binary_mode": "base64-url-safe"}, "-_8="),
        ("hstore", '"a"=>"x\\"y", "b"=>NULL', {"hstore_mode": "map"}, {"a": 'x"y', "b": None}),
        ("vector", "[1,-2.5,1e-05]", {}, [1.0, -2.5, 1e-05]),
        ("int4[]", "{{1,2},{3,4}}", {"array_mode": "text"}, "{{1,2},{3,4}}"),
        ("pg_lsn", "0/A", {"unknown_types": "bytes", "binary_mode": "hex"}, "302f41"),
        (PgType(0, "date", builtin=False, kind="c"), "(1,2)", {}, "(1,2)"),
    ],
)
def test_a_mode_gives_its_form(kind, text, settings, expected):
    assert json.loads(written(kind, text, **settings)) == expected


@pytest.mark.parametrize(
    "unscaled", [0, 127, 128, -128, -129, 10**18 - 1, -(10**18), 2**63, -(2**63), 10**39]
)
def test_a_precise_decimal_takes_the_fewest_bytes(unscaled):
    text = f"{'-' * (unscaled < 0)}{abs(unscaled) // 100}.{abs(unscaled) % 100:02}"
    data = base64.b64decode(json.loads(written(numeric(40, 2), text, decimal_mode="precise")))
    assert int.from_bytes(data, signed=True) == unscaled
    assert len(data) == 1 or int.from_bytes(data[1:], signed=True) != unscaled


def test_embedded_json_keeps_its_digits():
    text = '{"n": 9007199254740993, "x": 1.10}'
    assert written("jsonb", text, json_mode="embedded") == text
    assert written("json[]", '{"[1, 2]",NULL,null}', json_mode="embedded") == "[[1, 2],null,null]"


@pytest.mark.parametrize(
    ("kind", "text", "fix"),
    [
        (numeric(5, 2), "NaN", "DECIMAL_MODE=string"),
        ("int4[]", "{{1},{2}}", "ARRAY_MODE=text"),
        ("timestamp", "294276-12-31 23:59:59", "TIME_MODE=iso"),
    ],
)
def test_a_value_that_avro_cannot_hold_blocks_and_the_fix_works(kind, text, fix):
    source = table(id="int4", v=kind)
    with pytest.raises(UnpublishableError, match=rf"(?s)public\.t\.v.*WALFERRY_{fix}"):
        run(encoder(source, format="avro"), insert(1, text))
    name, value = fix.lower().split("=")
    stream = encoder(source, format="avro", **{name: value})
    assert stream.plans[1].row(run(stream, insert(1, text))[0][2])["v"].lstrip("+") == text.replace(" ", "T")


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("int8", "9223372036854775808"),
        ("int4", "1secret"),
        ("bool", "secret"),
        ("float8", "secretN"),
        ("interval", "secret"),
        ("timestamptz", "2024-01-01 00:00:00+02"),
        ("bytea", "\\xsecret"),
        ("text", b"secret\xed\xa0\x80"),
        ("text", b"secret\xc0\x80"),
        ("text[]", '{"secret'),
        ("text[]", "{" * 7 + "secret" + "}" * 7),
    ],
)
def test_text_of_another_form_is_a_protocol_error_that_quotes_nothing(kind, text):
    with pytest.raises(ProtocolError) as caught:
        written(kind, text)
    assert "secret" not in str(caught.value)
    assert caught.value.__context__ is None


@pytest.mark.parametrize("compat", ["none", "debezium"])
@pytest.mark.parametrize("format_name", ["json", "json-with-schema", "avro", "protobuf"])
def test_every_placeholder_fits_its_schema_and_is_recognised_again(format_name, compat):
    kinds = ["text", "jsonb", "bytea", "numeric", "hstore", "varbit", "vector", "geometry", "polygon"]
    kinds += [
        f"{kind}[]" for kind in ("text", "int2", "float8", "bool", "uuid", "date", "bytea", "timestamptz")
    ]
    source = table(id="int4", **{f"c{index}": pg_type(kind) for index, kind in enumerate(kinds)})
    registry = DictRegistry()
    stream = encoder(
        source, registry=registry, format=format_name, compat=compat, unchanged_toast="placeholder"
    )
    [(_, _, value, _)] = run(stream, insert(1, *[UNCHANGED] * len(kinds)))
    assert list(stream.plans[1].row(value).values()) == [1] + [UNAVAILABLE] * len(kinds)
    if format_name == "avro":  # a consumer's reader, which knows logical types, must not fail on them
        schema = json.loads(registry.fetch(int.from_bytes(value[:5])))
        assert fastavro.schemaless_reader(io.BytesIO(value[5:]), schema)["op"] == "c"


@pytest.mark.parametrize(
    ("kind", "default", "expected"),
    [
        (numeric(8, 2), "1.5", "1.50"),
        (pg_type("int4"), "'-2'::integer", -2),
        (pg_type("int8"), "nextval('t_v_seq'::regclass)", 0),
        (pg_type("varchar"), "'it''s'::character varying", "it's"),
        (pg_type("timestamptz"), "now()", "1970-01-01T00:00:00.000000Z"),
        (pg_type("timestamptz"), None, "1970-01-01T00:00:00Z"),
    ],
)
def test_under_compat_an_unsent_required_column_holds_its_default_or_a_zero(kind, default, expected):
    source = replace(table(), columns=(table().columns[0], Column("v", kind, not_null=True, default=default)))
    deleted, _ = run(encoder(source, compat="debezium", decimal_mode="string"), delete(key=(1, None)))
    assert json.loads(deleted[2])["before"] == {"id": 1, "v": expected}


YEN = PgType(790, "money", modifier=0)
YEN_ARRAY = PgType(791, "_money", element=YEN, money_parts=(YEN,))
ITEM = PgType(1, "item", builtin=False, kind="c", money_parts=(None, YEN, YEN_ARRAY))


@pytest.mark.parametrize(
    ("kind", "text", "expected"),
    [
        (ITEM, '($1.00,"-$1,234.56","{""$1,000.00"",NULL}")', '($1.00,-123456,"{100000,NULL}")'),
        (ITEM, '("a,""$1.00""\\\\",,{$0.07})', '("a,""$1.00""\\\\",,{7})'),
        (
            PgType(2, "spans", builtin=False, kind="m", money_parts=(YEN,)),
            "{(,$0.01),[$0.05,)}",
            "{(,1),[5,)}",
        ),
        (YEN_ARRAY, "[0:1]={$0.01,NULL}", "[0:1]={1,NULL}"),
    ],
)
def test_money_within_text_has_its_currency_s_places(kind, text, expected):
    [(_, _, value, _)] = run(encoder(table(id="int4", v=kind), array_mode="text"), insert(1, text))
    assert json.loads(value)["after"]["v"] == expected
