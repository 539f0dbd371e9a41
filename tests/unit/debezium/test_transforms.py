"""What chains of transforms, their predicates and their converters become."""

import pytest
from psycopg.conninfo import conninfo_to_dict

STOCK = "org.apache.kafka.connect.transforms."
UNWRAP = ("io.debezium.transforms.ExtractNewRecordState", {})
OUTBOX = ("io.debezium.transforms.outbox.EventRouter", {})
BARE_KEY = ("ExtractField$Key", {"field": "id"})
PREDICATES = {
    "predicates": "users,beats,dead,tagged,custom",
    "predicates.users.type": f"{STOCK}predicates.TopicNameMatches",
    "predicates.users.pattern": r"shop\.public\.users",
    "predicates.beats.type": f"{STOCK}predicates.TopicNameMatches",
    "predicates.beats.pattern": "__debezium-heartbeat.*",
    "predicates.dead.type": f"{STOCK}predicates.RecordIsTombstone",
    "predicates.tagged.type": f"{STOCK}predicates.HasHeaderKey",
    "predicates.tagged.name": "__op",
    "predicates.custom.type": "com.shop.IsBig",
}


def chain(*transforms):
    options = PREDICATES | {"transforms": ",".join(f"t{n}" for n in range(len(transforms)))}
    for n, (kind, own) in enumerate(transforms):
        options[f"transforms.t{n}.type"] = kind if "." in kind else STOCK + kind
        options |= {f"transforms.t{n}.{name}": text for name, text in own.items()}
    return options


def router(regex, replacement, **more):
    return "RegexRouter", {"regex": regex, "replacement": replacement, **more}


@pytest.mark.parametrize(
    ("transforms", "steps"),
    [
        ([BARE_KEY, UNWRAP], "key extract id"),
        ([UNWRAP, ("ValueToKey", {"fields": "a, b"}), ("Flatten$Key", {})], "key from a, b; key flatten"),
        (
            [UNWRAP, ("ReplaceField$Value", {"blacklist": "in", "include": "a,b c", "renames": "a:z"})],
            'drop "in"; keep a, "b c"; rename a=z',
        ),
        (
            [
                UNWRAP,
                ("InsertField$Value", {"topic.field": "t!", "static.field": "s", "static.value": "a;b"}),
            ],
            'add t!={topic}; add s="a;b"',
        ),
        ([UNWRAP, ("MaskField$Value", {"fields": "a,b", "replacement": "x"})], "mask a=x, b=x"),
        (
            [("Cast$Key", {"spec": "id:string"}), ("HoistField$Value", {"field": "e"})],
            "key cast id=string; value wrap e",
        ),
        (
            [("ExtractField$Value", {"field": "after.`a.b`", "field.syntax.version": "V2"})],
            "value extract after; extract a.b",
        ),
        ([("SetSchemaMetadata$Key", {"schema.name": "a.B"})], "key schema name=a.B"),
        ([("ReplaceField$Value", {"exclude": "source", "renames": "name:n"})], "value drop source"),
        ([UNWRAP, ("io.confluent.connect.transforms.ExtractTopic$Value", {"field": "k"})], "topic from k"),
        (
            [("ExtractField$Key", {"field": "id", "predicate": "users"})],
            r"key extract id on re:(?-i:shop\.public\.users)",
        ),
        ([("Filter", {"predicate": "users", "negate": "true"})], r"skip not on re:(?-i:shop\.public\.users)"),
        ([("ExtractField$Key", {"field": "id", "predicate": "tagged"})], ""),
        (
            [
                (UNWRAP[0], {"add.headers": "op"}),
                ("ExtractField$Key", {"field": "id", "predicate": "tagged"}),
            ],
            "key extract id",
        ),
        ([(UNWRAP[0], {"predicate": "beats", "negate": "true"})], ""),
        ([router("(.*)", "a.$1"), router(r"a\.(.*)", "$1")], r"route re:(?-i:a\.(.*))=$1"),
        ([OUTBOX, router("(.*)", "$1.v1")], "route re:(?-i:(.*))=$1.v1"),
        (
            [(OUTBOX[0], {"route.topic.regex": "(?<a>[^.]*).*", "route.topic.replacement": "${a}s"})],
            "route re:(?-i:(?P<a>[^.]*).*)=$1s in *",
        ),
        ([("io.debezium.transforms.openlineage.OpenLineage", {})], ""),
    ],
)
def test_a_chain_becomes_steps_in_its_order(imported, transforms, steps):
    result = imported(chain(*transforms))
    assert not result.problems
    assert "; ".join(map(str, result.settings.transforms)) == steps


@pytest.mark.parametrize(
    ("transforms", "expected"),
    [
        ([("Filter", {"predicate": "dead"})], {"tombstones": False, "skip_operations": ()}),
        ([UNWRAP, ("Filter", {"predicate": "dead"})], {"skip_operations": ("delete",)}),
        ([("Filter", {"predicate": "beats"})], {"heartbeat_seconds": 0, "logical_messages": True}),
        ([OUTBOX, router("__debezium-(.*)", "$1")], {"heartbeat_topic": "heartbeat.shop"}),
    ],
)
def test_filters_and_late_routers_reach_tombstones_and_heartbeats(imported, transforms, expected):
    result = imported(chain(*transforms) | {"heartbeat.interval.ms": 1000})
    assert not result.problems
    assert {name: getattr(result.settings, name) for name in expected} == expected


@pytest.mark.parametrize(
    ("transforms", "named"),
    [
        ([("io.debezium.transforms.Filter", {"condition": "true"})], "type=io.debezium.transforms.Filter"),
        ([("com.shop.ExtractField$Key", {"field": "id"})], "type=com.shop.ExtractField$Key"),
        ([("Filter", {"predicate": "custom"})], "com.shop.IsBig"),
        ([("Filter", {"predicate": "missing"})], "missing is not defined"),
        ([("MaskField$Value", {"fields": "ssn"}), UNWRAP], "no field ssn, so Debezium hides nothing"),
        ([UNWRAP, ("ReplaceField$Value", {"excludes": "ssn"})], "a slip for transforms.t1.exclude"),
        ([("HoistField$Value", {"field": "e"}), UNWRAP], "walferry unwraps first"),
        ([OUTBOX, ("HoistField$Value", {"field": "e"})], "reshape an outbox's events"),
        ([UNWRAP, ("Cast$Value", {"spec": "a:text"})], "'text' is no type"),
        ([(UNWRAP[0], {"predicate": "users"})], "may leave some out"),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(imported, transforms, named):
    assert named in imported(chain(*transforms)).problems


@pytest.mark.parametrize(
    ("converter", "key_format"),
    [
        ("storage.StringConverter", "string"),
        ("converters.IntegerConverter", "integer"),
        ("converters.LongConverter", "long"),
    ],
)
def test_a_plain_key_converter_becomes_a_key_format(imported, converter, key_format):
    result = imported(chain(BARE_KEY) | {"key.converter": f"org.apache.kafka.connect.{converter}"})
    assert (result.problems, result.settings.key_format) == ("", key_format)


@pytest.mark.parametrize(
    ("version", "options", "is_taken"),
    [
        ("v2", {"as-confluent": "true", "headers.enabled": "false", "use-id": "contentId"}, True),
        ("v3", {"auto-register": "true"}, True),
        ("v2", {}, False),
        ("v2", {"as-confluent": "true", "use-id": "contentId"}, False),
        ("v3", {"use-id": "globalId"}, False),
    ],
)
def test_apicurio_is_taken_only_in_confluents_wire_format(imported, version, options, is_taken):
    options = options | {"url": f"http://registry:8080/apis/registry/{version}"}
    named = {f"value.converter.apicurio.registry.{name}": text for name, text in options.items()}
    result = imported({"value.converter": "io.apicurio.registry.utils.converter.AvroConverter", **named})
    assert ("wire format" not in result.problems, not result.problems) == (is_taken, is_taken)
    assert result.settings.schema_registry_url == "http://registry:8080/apis/ccompat/v7"


def test_options_that_connect_ignores_are_listed_as_ignored(imported):
    strays = {"//": "a comment", "acks": "all", "schemas.enable": "false", "transforms.old.type": UNWRAP[0]}
    result = imported(strays | chain((UNWRAP[0], {"colour": "red"})))
    assert not result.problems
    assert {*strays, "transforms.t0.colour"} <= set(result.ignored)


@pytest.mark.parametrize(
    ("options", "meant"),
    [
        ({"column.exclude": "public.t.ssn"}, "column.exclude.list"),
        ({"columns.exclude.list": "public.t.ssn"}, "column.exclude.list"),
        ({"COLUMN_EXCLUDE_LIST": "public.t.ssn"}, "column.exclude.list"),
        ({"exclude.columns": "public.t.ssn"}, "getting published"),
        ({"column.mask.with.12.char": "public.t.ssn"}, "column.mask.with"),
        ({"column.mask.hash.SHA-256.salt.hunter2": "public.t.ssn"}, "getting published"),
        ({"transforms.hide.type": f"{STOCK}MaskField$Value"}, "not listed in `transforms`"),
    ],
)
def test_a_near_miss_of_an_option_that_hides_data_is_refused(imported, options, meant):
    result = imported(options)
    assert meant in result.problems
    assert "hunter2" not in result.text + result.problems


def test_a_shell_variable_stays_a_variable(imported):
    options = {
        "database.hostname": "${PG_HOST}",
        "database.port": "${PG_PORT:-5433}",
        "database.password": "${PW}",
    }
    settings = imported(options, PG_HOST="pg.internal", PW="a b").settings
    url = conninfo_to_dict(settings.postgres_url.get_secret_value())
    assert (url["host"], url["port"], settings.postgres_password.get_secret_value()) == (
        "pg.internal",
        "5433",
        "a b",
    )


def test_apicurios_own_format_and_its_missing_url_are_refused_as_what_they_are(imported):
    converter = "io.apicurio.registry.utils.converter.AvroConverter"
    result = imported({"value.converter": converter})
    named = [line for line in result.problems.splitlines() if not line.startswith(" ")]
    assert named == [f"value.converter={converter}", "value.converter.apicurio.registry.url is missing"]
    assert "SCHEMA_REGISTRY_URL" not in result.text


def test_routing_to_partitions_is_refused_with_what_becomes_of_the_keys(imported):
    routing = ("io.debezium.transforms.partitions.PartitionRouting", {"partition.topic.num": "2"})
    problems = imported(chain(routing)).problems
    assert "into new topics" in problems
    assert "to the consumers" not in problems


@pytest.mark.parametrize(
    "kind", ["io.debezium.transforms.Filter", "io.debezium.transforms.ContentBasedRouter"]
)
def test_a_script_is_refused_with_the_steps_that_replace_it(imported, kind):
    problems = " ".join(imported(chain((kind, {"language": "jsr223.groovy"}))).problems.split())
    assert "`where module:function`" in problems
    assert "`compute FIELD=module:function`" in problems
