"""Settings that do not do what was meant, and what `doctor` shows of the tables."""

import re

from tests.support.doctor import assert_both_refuse, outcome
from tests.support.pipelines import publish_t, succeed

PARTITIONED = """
    CREATE TABLE {0} (id int PRIMARY KEY) PARTITION BY LIST (id);
    CREATE TABLE {0}_1 PARTITION OF {0} DEFAULT;
"""


def test_a_new_pipeline_is_refused_for_each_setting_that_would_do_nothing(pipeline):
    db = pipeline.db
    db.execute("CREATE TABLE users (id int PRIMARY KEY); CREATE TABLE unpublished ()")
    db.execute(PARTITIONED.format("whole") + PARTITIONED.format("split"))
    db.execute("CREATE PUBLICATION roots FOR TABLE users, whole WITH (publish_via_partition_root)")
    db.execute("CREATE PUBLICATION leaves FOR TABLE split")
    report = assert_both_refuse(
        pipeline,
        2,
        "user* in WALFERRY_EXCLUDE_TABLES matches no table",
        "pubic.users in WALFERRY_EXCLUDE_TABLES matches no table",
        "rows of public.whole_1 are published as public.whole",
        "rows of public.split are published as public.split_1",
        "WALFERRY_POSTGRES_PASSWORD is in quotes",
        publications="roots,leaves",
        exclude_tables="user*,pubic.users,public.whole_1,public.split,public.unpublished",
        postgres_password='"secret"',
    )
    [sharing_a_fix] = [finding for finding in report.split("\n\n") if "such as public.users" in finding]
    assert sharing_a_fix.count("matches no table") == 2
    assert "public.unpublished in" not in report


def test_a_pattern_for_tables_that_come_later_only_warns_a_new_pipeline(pipeline):
    pipeline.db.execute(
        "CREATE TABLE orders (id int PRIMARY KEY); CREATE TABLE log_2030 (id int PRIMARY KEY)"
    )
    later = "public.tmp_*,archive.*,public.orders_old,public.log_2031"
    daemon = pipeline.start(tables="orders,public.log_*,public.events_*", exclude_tables=later)
    assert [entry["level"] for entry in daemon.logs("matches no table")] == ["warning"] * 5
    pipeline.assert_mirrors("orders")


def test_a_pipeline_that_has_run_is_warned_of_the_same_and_reads_its_settings_as_before(pipeline, kafka):
    publish_t(pipeline)
    address = pipeline.db.url.removeprefix("postgresql://postgres@")
    pipeline.configure(
        postgres_url=f"jdbc:postgresql://{address}?user=postgres&replication=database",
        kafka_bootstrap_servers=f"kafka://{kafka.bootstrap}/",
    )
    assert pipeline.start().stop() == 0

    daemon = pipeline.start(exclude_tables='"public.t"', skip_origins="subscriptoin")
    pipeline.db.execute("DELETE FROM t WHERE id = 1")
    pipeline.assert_mirrors("t")
    for warning in ("is in quotes", "matches no table", "matches no replication origin"):
        assert [entry["level"] for entry in daemon.logs(warning)] == ["warning"]


def test_a_publication_with_no_table_is_not_ready_and_the_recipe_adds_one(pipeline):
    db, role = pipeline.db, pipeline.name
    db.execute(
        f"CREATE ROLE {role} LOGIN REPLICATION; CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)"
    )
    pipeline.configure(postgres_url=db.url.replace("postgres@", f"{role}@"))
    pipeline.publish("")
    code, said = outcome(pipeline, "doctor")
    assert (code, "there is no table to carry" in said, "Ready" in said) == (2, True, False), said
    assert pipeline.start().logs("there is no table to carry")

    db.execute(f"GRANT SELECT ON t TO {role}")
    db.execute(f"ALTER PUBLICATION {pipeline.name} ADD TABLE t")
    succeed(pipeline, "status", "--wait-drained")
    assert [record.key for record in pipeline.records("t")] == [{"id": 1}]


def test_doctor_gives_findings_then_tables_and_commands_only_for_what_is_missing(pipeline):
    pipeline.db.execute(
        PARTITIONED.format("carried")
        + PARTITIONED.format("forgotten")
        + "CREATE TABLE noise (id int PRIMARY KEY); CREATE UNLOGGED TABLE cache (); CREATE VIEW v AS SELECT"
    )
    pipeline.publish("FOR TABLE carried, noise WITH (publish_via_partition_root)")
    pipeline.configure(exclude_tables="public.noise")

    said = succeed(pipeline, "doctor")
    assert said.startswith("warning:")
    assert "kafka-" not in said
    assert re.findall(r"^public\.(\w+) +(.*?) *$", said, re.MULTILINE) == [
        ("carried", pipeline.topic("carried")),
        ("cache", "it is unlogged"),
        ("forgotten", f"it is not in publication {pipeline.name}"),
        ("noise", "WALFERRY_TABLES or WALFERRY_EXCLUDE_TABLES leaves it out"),
    ]

    pipeline.kafka.create_topic(pipeline.topic("carried"))
    _, said = outcome(pipeline, "doctor", create_topics=False)
    assert said.startswith("error:")
    assert re.findall(r"--create --topic \w+\.(\S+)", said) == ["walferry-state", "walferry-requests"]
    assert "kafka-acls.sh" not in said

    said = succeed(pipeline, "doctor", "--all")
    assert (said.count("kafka-topics.sh"), said.count("kafka-acls.sh")) == (3, 4)


def test_transaction_records_get_one_partition_and_a_topic_with_more_has_a_way_out(pipeline, kafka):
    publish_t(pipeline).configure(transaction_records=True, topic_partitions=3)
    kafka.create_topic(f"{pipeline.name}.transaction", 3)
    daemon = pipeline.start()
    [warning] = daemon.logs("do not show the order of commits")
    assert "WALFERRY_TRANSACTION_TOPIC" in warning["fix"]
    assert daemon.stop() == 0

    pipeline.start(transaction_topic=(topic := f"{pipeline.name}.ordered"))
    for n in range(1, 7):
        pipeline.db.execute("DELETE FROM t WHERE id = %s", [n])
    pipeline.drain()
    assert (len(kafka.end_offsets(topic)), len(kafka.end_offsets(pipeline.topic("t")))) == (1, 3)
    assert [record.value["status"] for record in kafka.read(topic)] == ["BEGIN", "END"] * 6
