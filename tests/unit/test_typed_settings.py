"""Settings as people type or paste them: each works as meant, or is refused with its own cause."""

import pytest
from psycopg.conninfo import conninfo_to_dict

from tests.unit.test_settings import loaded, refusal


@pytest.mark.parametrize(
    "url",
    [
        "jdbc:postgresql://db:6432/shop?user=cdc",
        "JDBC:PostgreSQL://db:6432/shop?user=cdc",
        "r2dbc:postgres://cdc@db:6432/shop",
        "postgresql+psycopg://cdc@db:6432/shop",
        "postgresql+asyncpg://cdc@db:6432/shop",
        "postgis://cdc@db:6432/shop",
    ],
)
def test_another_frameworks_url_leads_to_the_same_database(url):
    parts = conninfo_to_dict(loaded(POSTGRES_URL=url).postgres_url.get_secret_value())
    assert parts == {"host": "db", "port": "6432", "dbname": "shop", "user": "cdc"}


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("currentSchema=app", "no parameter currentSchema, and walferry does not need it"),
        ("ssl=true&pgbouncer=true", "no parameter pgbouncer"),
        ("ApplicationName=x", "its own is application_name"),
        ("ssl=require", "its own is sslmode"),
        ("sslMode=require", "its own is sslmode"),
        ("password=a&hunter2=b", "parameter number 2"),
    ],
)
def test_a_parameter_that_libpq_lacks_is_named_unless_it_may_be_part_of_a_password(query, cause):
    message = refusal(POSTGRES_URL=f"jdbc:postgresql://db/shop?{query}")
    assert cause in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    "text", ["host=db;password=hunter2", "Host=db;Password=hunter2", "mysql://db/hunter2"]
)
def test_a_connection_string_of_another_kind_is_refused_unquoted(text):
    message = refusal(POSTGRES_URL=text)
    assert "no libpq URL" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("text", "addresses", "protocol"),
    [
        ("SASL_SSL://a:9092", "a:9092", "sasl_ssl"),
        ("ssl://a:1/, SSL://b:2", "a:1,b:2", "ssl"),
        ("kafka+ssl://a:1,kafka+ssl://b:2", "a:1,b:2", "ssl"),
        ("kafka://a:1;INTERNAL://b:2 c", "a:1,b:2,c", None),
        ('["a:1", "[::1]:2"]', "a:1,[::1]:2", None),
        ('"a:1,b:2"', "a:1,b:2", None),
    ],
)
def test_brokers_give_their_addresses_and_their_protocol(text, addresses, protocol):
    settings = loaded(KAFKA_BOOTSTRAP_SERVERS=text)
    chosen = settings.librdkafka.get("security.protocol")
    assert (settings.kafka_bootstrap_servers, chosen and chosen.get_secret_value()) == (addresses, protocol)
    assert settings.doubts == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("https://a:443", "REST endpoint"),
        ("kafka://u:hunter2@a:1", "WALFERRY_KAFKA_SASL_USERNAME"),
        ("a:port", "no broker's address"),
        ("a:1/topic", "no broker's address"),
        (",", "host:port"),
        ("PLAINTEXT://a:1", "another protocol"),
    ],
)
def test_what_is_no_broker_is_refused_with_its_cause(text, cause):
    message = refusal(KAFKA_BOOTSTRAP_SERVERS=text, KAFKA_SECURITY_PROTOCOL="SASL_SSL")
    assert cause in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"KAFKA_BOOTSTRAP_SERVERS": "PLAINTEXT://a:1,SSL://a:2"}, "another protocol"),
        ({"KAFKA_BOOTSTRAP_SERVERS": "a:1 # ours"}, "no broker's address"),
        ({"KAFKA_SASL_USERNAME": "u"}, "the protocol has no SASL"),
    ],
)
def test_kafka_settings_that_have_no_effect_are_doubted(settings, cause):
    [doubt] = loaded(**settings).doubts
    assert cause in doubt.what


@pytest.mark.parametrize("quotes", ['"{}"', "'{}'", "\u201c{}\u201d", ' "{}"\r'])
@pytest.mark.parametrize(
    ("name", "value"),
    [("POSTGRES_URL", "postgresql://db/shop"), ("NAME", "shop"), ("HTTP_PORT", "80"), ("FORMAT", "json")],
)
def test_quotes_that_make_a_value_wrong_are_given_as_the_only_cause(name, value, quotes):
    message = refusal(**{name: quotes.format(value)})
    assert message.startswith(f"the value of WALFERRY_{name} is in quotes")


@pytest.mark.parametrize("name", ["TOPIC_PREFIX", "HASH_KEY", "EXCLUDE_TABLES", "KAFKA_SASL_PASSWORD"])
def test_quotes_around_free_text_are_doubted_unless_it_comes_from_a_file(name, tmp_path):
    [doubt] = loaded(**{name: '"hunter2"'}).doubts
    assert f"WALFERRY_{name} is in quotes" in doubt.what
    assert "hunter2" not in str(doubt)

    (file := tmp_path / "value").write_text('"hunter2"')
    assert loaded(**{f"{name}_FILE": file}).doubts == []


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        ("STALL_SECONDS", "60s", 60),
        ("STALL_SECONDS", "1m", 60),
        ("CHECK_SECONDS", "500 MS", 0.5),
        ("SNAPSHOT_HOLD_SECONDS", "1h 30min", 5400),
        ("HEARTBEAT_SECONDS", "1.5 minutes", 90),
        ("DELIVERY", "AT_LEAST_ONCE", "at-least-once"),
        ("DELIVERY", "exactly_once", "exactly-once"),
        ("TIME_MODE", "adaptive-time-microseconds", "adaptive_time_microseconds"),
        ("HASH_ALGORITHM", "SHA512", "sha-512"),
        ("LOG_LEVEL", "WARN", "warning"),
        ("TOPIC_REPLICATION", "-1", None),
        ("TOPIC_PARTITIONS", "-1", None),
        ("TOPIC_CONFIG", "cleanup.policy=compact,delete", (("cleanup.policy", "compact,delete"),)),
        (
            "TOPIC_CONFIG",
            "cleanup.policy=[compact, delete],a=1",
            (("cleanup.policy", "compact,delete"), ("a", "1")),
        ),
    ],
)
def test_a_spelling_with_one_meaning_is_understood(name, typed, meant):
    assert getattr(loaded(**{name: typed}), name.lower()) == meant


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("STALL_SECONDS", "1 month"),
        ("STALL_SECONDS", "1m30"),
        ("STALL_SECONDS", "-5s"),
        ("STALL_SECONDS", "2d"),
        ("TOPIC_REPLICATION", "0"),
        ("TOPIC_CONFIG", "retention.ms=1,000"),
        ("TOPIC_CONFIG", "cleanup.policy=compact,retention.ms"),
    ],
)
def test_a_spelling_with_no_sure_meaning_is_the_only_problem_named(name, typed):
    assert refusal(**{name: typed}).startswith(f"WALFERRY_{name} is wrong")


def test_a_no_break_space_between_keywords_is_named_and_takes_no_password_into_the_host():
    message = refusal(POSTGRES_URL="host=db\u00a0password=hunter2")
    assert "no-break space" in message
    assert "hunter2" not in message


def test_a_plain_name_is_a_table_in_public_and_a_wildcard_keeps_its_reach():
    names = ["public.orders", "sales.orders", "audit.log", "public.audits", "audit.old"]
    settings = loaded(TABLES="orders,audit*", EXCLUDE_TABLES="*old")
    assert list(filter(settings.selects, names)) == ["public.orders", "audit.log"]
