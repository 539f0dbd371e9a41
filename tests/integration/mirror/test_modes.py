"""A target gets the same values, whichever format and modes the pipeline writes them in."""

from contextlib import closing

import pytest

from tests.integration.mirror.events import apply
from tests.support.memory_cluster import MemoryCluster, table
from tests.support.mirroring import mirror_once
from tests.support.registry import schema_registry
from tests.support.wire import insert, numeric, pg_type
from tests.unit.consumer.test_values import CASES
from walferry.consumer import Consumer, client
from walferry.mirror.databases import database_at
from walferry.records import PgType

# A type and PostgreSQL's text.
SCALARS = [
    *((kind, text) for kind, _, text, _ in CASES if not str(kind).endswith("[]")),
    (numeric(8, 2), "-12.50"),
    ("bool", "f"),
    ("oid", "4294967295"),
    ("float8", "NaN"),
    ("text", "NULL"),
    ("text", ""),
    ("text", '{a, "b"}\\\n[0:1]='),
    ("bytea", r"\x"),
    ("interval", "-1 years -2 mons +3 days -2562047:05:06.007"),
    ("interval", "1 mon"),
]
OTHER_ARRAYS = [
    ("int4[]", "{}"),
    ("int4[]", "{{1,2},{3,NULL}}"),
    ("bool[]", "{{t},{f}}"),
    ("text[]", '{{a,"b c"},{"NULL",NULL}}'),
    ("box[]", "{(3,4),(1,2);(7,8),(5,6)}"),
]
MODES = [
    {"array_mode": "text"},
    {"array_mode": "text", "format": "avro", "decimal_mode": "string"},
    {"unknown_types": "bytes"},
    {"time_mode": "logical", "decimal_mode": "logical", "binary_mode": "hex", "hstore_mode": "json"},
    {"time_mode": "adaptive", "decimal_mode": "precise", "binary_mode": "base64", "hstore_mode": "map"},
    {"time_mode": "adaptive_time_microseconds", "decimal_mode": "double", "json_mode": "embedded"},
    {"time_mode": "connect", "interval_mode": "numeric", "binary_mode": "base64-url-safe"},
    {"time_mode": "isostring", "envelope": "flat"},
    {"format": "protobuf"},
    {"format": "protobuf", "envelope": "flat"},
]


def as_array(kind, text):
    element = pg_type(kind) if isinstance(kind, str) else kind
    quoted = '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'
    array = PgType(0, f"_{element.name}", element.builtin, modifier=element.modifier, element=element)
    return array, f"{{{quoted}{element.delimiter}NULL}}"


def can_hold(settings, text):
    """Some modes and formats are documented to lose or refuse such a value."""
    return not (
        (settings.get("decimal_mode") == "double" and "9" * 50 in text)
        or (settings.get("interval_mode") == "numeric" and "mon" in text)
        or (settings.get("format") == "protobuf" and text.startswith("{{"))
    )


@pytest.fixture
def mirrored(target, monkeypatch):
    """Gives each column's type and text in the target, after one row has passed through these settings."""

    def mirror(name, cells, **settings):
        cluster = MemoryCluster(**settings)
        columns = {f"c{at}": kind for at, (kind, _) in enumerate(cells)}
        cluster.carry(table(f"public.{name}", id="int4", **columns))
        cluster.transact(insert(1, *(text for _, text in cells)))
        monkeypatch.setattr(client, "KafkaCluster", cluster.connect)
        with (
            closing(database_at(target.url)) as database,
            Consumer("shop", "unused:9092", text=database.reads_text) as consumer,
        ):
            events = [event for batch in consumer.batches(until_caught_up=True) for event in batch]
        apply(target.url, events, pipeline=name)
        [texts] = target.rows(f"SELECT {', '.join(f'{each}::text' for each in columns)} FROM public.{name}")
        kinds = target.rows(f"""
            SELECT data_type FROM information_schema.columns
            WHERE table_name = '{name}' AND column_name <> 'id' ORDER BY ordinal_position""")
        return list(zip((text for _, text in cells), kinds, texts, strict=True))

    return mirror


@pytest.mark.parametrize("settings", MODES, ids=str)
def test_each_type_and_its_array_arrive_as_they_do_by_default(mirrored, settings):
    cells = [*SCALARS, *(as_array(*each) for each in SCALARS), *OTHER_ARRAYS]
    cells = [(kind, text) for kind, text in cells if can_hold(settings, text)]
    ours, usual = mirrored("with_modes", cells, **settings), mirrored("by_default", cells)
    assert [(one, other) for one, other in zip(ours, usual, strict=True) if one != other] == []


@pytest.mark.parametrize("settings", [{}, {"array_mode": "text"}], ids=str)
def test_an_array_keeps_its_bounds(mirrored, settings):
    cells = [("int4[]", "[0:1]={7,8}"), ("text[]", '[-1:0][2:2]={{"a b"},{NULL}}')]
    assert [text for _, _, text in mirrored("t", cells, **settings)] == [text for _, text in cells]


@pytest.mark.extended
@pytest.mark.parametrize("settings", [{"envelope": "flat"}, {"format": "protobuf"}], ids=str)
def test_both_targets_follow_real_topics_of_flat_rows_or_protobuf(
    pipeline, db, replica, duck, cleanup, settings
):
    db.execute("""
        CREATE TABLE t (id int PRIMARY KEY, total numeric(8,2), day date, tags text[], body text);
        ALTER TABLE t ALTER body SET STORAGE EXTERNAL;
        INSERT INTO t SELECT n, n / 4.0, '2024-02-29', '{a,NULL}', repeat('x', 3000)
            FROM generate_series(1, 5) n
    """)
    pipeline.publish()
    pipeline.configure(
        consumer_metadata="true", topic_partitions=2, unchanged_toast="placeholder", **settings
    )
    if "format" in settings:
        pipeline.configure(schema_registry_url=cleanup.enter_context(schema_registry()).url)
    pipeline.start()
    pipeline.drain()
    db.execute("""
        INSERT INTO t VALUES (0, 0, NULL, '{}', ''), (6, NULL, NULL, NULL, NULL);
        UPDATE t SET total = -1 WHERE id = 1;
        UPDATE t SET id = 20 WHERE id = 2;
        DELETE FROM t WHERE id = 3""")
    db.execute("ALTER TABLE t ADD note text DEFAULT 'noted'")
    assert pipeline.command("status", "--wait-drained").returncode == 0

    everything = "SELECT * FROM public.t ORDER BY id"
    for target in (replica, duck):
        done = mirror_once(pipeline, target.url)
        assert (done.returncode, "warning" in done.stderr) == (0, False), done.stderr
        assert target.rows(everything) == db.rows(everything)
