import re

import pytest

from tests.support.settings_reference import PAGES, generated
from walferry.errors import SetupError
from walferry.settings import ConsumerSettings, ServiceSettings, load
from walferry.settings.environment import NAMES

REQUIRED = {
    "WALFERRY_POSTGRES_URL": "postgresql://cdc@db/shop",
    "WALFERRY_KAFKA_BOOTSTRAP_SERVERS": "kafka:9092",
}


def loaded(**settings):
    return load(REQUIRED | {f"WALFERRY_{name}": str(value) for name, value in settings.items()})


def refusal(**settings):
    with pytest.raises(SetupError) as refused:
        loaded(**settings)
    return str(refused.value)


def test_the_name_is_the_default_of_slot_publication_and_prefix():
    settings = loaded(NAME="Shop-EU.1")
    assert (settings.slot, settings.publications, settings.topic_prefix) == (
        "shop_eu_1",
        ("Shop-EU.1",),
        "Shop-EU.1",
    )
    assert settings.state_topic == "Shop-EU.1.walferry-state"


def test_one_error_names_every_problem():
    with pytest.raises(SetupError) as refused:
        load({"WALFERRY_DELIVERY": "maybe", "WALFERRY_TABELS": "public.t"})
    message = str(refused.value)
    assert message.startswith("4 problems")
    assert "WALFERRY_POSTGRES_URL is not set" in message
    assert "WALFERRY_KAFKA_BOOTSTRAP_SERVERS is not set" in message
    assert "'exactly-once' or 'at-least-once'" in message
    assert "did you mean WALFERRY_TABLES?" in message


def test_a_misspelt_kafka_setting_of_our_own_is_not_taken_for_a_client_property():
    assert "did you mean WALFERRY_KAFKA_BOOTSTRAP_SERVERS?" in refusal(KAFKA_BOOTSTRAP_SERVER="kafka:9092")


def test_variables_that_kubernetes_injects_are_passed_over():
    settings = loaded(
        SERVICE_HOST="127.0.0.2",
        SERVICE_PORT_HTTP="8080",
        PORT="tcp://127.0.0.2:8080",
        PORT_8080_TCP_ADDR="127.0.0.2",
        HTTP_PORT="tcp://127.0.0.3:80",
        KAFKA_SERVICE_HOST="127.0.0.4",
    )
    assert (settings.http_port, settings.librdkafka) == (8080, {})
    assert "WALFERRY_PORT is not a setting" in refusal(PORT="8080")


@pytest.mark.parametrize(
    "text",
    [
        "public.a,public.b*",
        "public.a\r\npublic.b*\n",
        " public.a , public.b*,\r\n",
        '["public.a", "public.b*"]',
    ],
)
def test_a_list_has_commas_or_line_breaks_or_is_json(text):
    assert [pattern.text for pattern in loaded(TABLES=text).tables] == ["public.a", "public.b*"]


def test_patterns_are_globs_or_regular_expressions_over_the_whole_name():
    settings = loaded(TABLES=r"public.order*,re:audit\.log_\d+", EXCLUDE_TABLES="*_old")
    names = [
        "public.orders",
        "PUBLIC.Orders",
        "audit.log_7",
        "audit.log_7x",
        "public.orders_old",
        "xpublic.orders",
    ]
    assert list(filter(settings.selects, names)) == names[:3]
    assert "is no regular expression" in refusal(TABLES="re:(")


def test_case_spaces_line_ends_and_empty_values_change_nothing():
    settings = load(
        REQUIRED
        | {"walferry_delivery": " At-Least-Once\r", "WALFERRY_HTTP_PORT": "", "WALFERRY_CREATE_TOPICS": "No "}
    )
    assert (settings.delivery, settings.http_port, settings.create_topics) == ("at-least-once", 8080, False)


def test_a_file_is_read_again_for_each_connection(tmp_path):
    file = tmp_path / "password"
    file.write_bytes(b"\xef\xbb\xbf first \r\n  \n")
    settings = loaded(POSTGRES_PASSWORD_FILE=file, KAFKA_SASL_PASSWORD_FILE=file)
    assert settings.postgres_password.get_secret_value() == " first "
    file.write_text("second\n")
    assert settings.current().postgres_password.get_secret_value() == "second"
    assert settings.current().librdkafka["sasl.password"].get_secret_value() == "second"


def test_a_missing_empty_or_doubled_file_is_named(tmp_path):
    (empty := tmp_path / "empty").write_text(" \n")
    assert "WALFERRY_EXCLUDE_COLUMNS_FILE is empty" in refusal(EXCLUDE_COLUMNS_FILE=empty)
    assert "WALFERRY_NAME_FILE cannot be read" in refusal(NAME_FILE=tmp_path / "none")
    assert "both WALFERRY_NAME and WALFERRY_NAME_FILE" in refusal(NAME="a", NAME_FILE=tmp_path / "none")


@pytest.mark.parametrize(
    "name", ["ACKS", "ENABLE_IDEMPOTENCE", "TRANSACTIONAL_ID", "PARTITIONER", "ISOLATION_LEVEL"]
)
def test_client_properties_that_would_break_the_promise_are_refused(name):
    assert f"WALFERRY_KAFKA_{name} cannot be changed" in refusal(**{f"KAFKA_{name}": "1"})


@pytest.mark.parametrize("password", ["p@ssw0rd", "ssw0rd/x", "12/ssw0rd"])
def test_a_password_that_would_spill_into_the_host_or_database_is_refused_unquoted(password):
    message = refusal(POSTGRES_URL=f"postgresql://cdc:{password}@db/shop")
    assert "percent-encode" in message
    assert "ssw0rd" not in message


def test_no_secret_reaches_a_message_or_a_repr():
    assert "hunter2" not in refusal(POSTGRES_URL="postgresql://cdc:hunter2%@db/shop")
    assert "hunter2" not in repr(
        loaded(POSTGRES_URL="postgresql://cdc:hunter2@db", KAFKA_SASL_PASSWORD="hunter2")
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [("NAME", "a b"), ("SLOT", "Upper"), ("PUBLICATIONS", "p" * 64), ("STALL_SECONDS", "0")],
)
def test_a_bad_value_is_refused_by_name(name, value):
    assert f"WALFERRY_{name} is wrong" in refusal(**{name: value})


def test_the_manual_and_the_charts_schema_are_as_the_classes_give_them():
    stale = [file.name for file, text in generated().items() if file.read_text() != text]
    assert stale == [], "run: python -m tests.support.settings_reference"


def test_the_manual_lists_each_setting_once_with_its_meaning():
    manual = "".join(page.read_text() for page in PAGES)
    listed = re.findall(r"^\| `([A-Z_]+)` \| .*?\| [A-Z`].*\. \|$", manual, re.MULTILINE)
    assert sorted(f"WALFERRY_{name}" for name in listed) == sorted(NAMES)


def test_a_consumer_needs_no_source_and_reads_none_of_its_files(tmp_path):
    environ = {
        "WALFERRY_KAFKA_BOOTSTRAP_SERVERS": "SSL://a:1",
        "WALFERRY_POSTGRES_PASSWORD_FILE": str(tmp_path / "none"),
        "WALFERRY_FORMAT": "avro",
        "WALFERRY_LOG_LEVEL": "error",
    }
    settings = load(environ, ConsumerSettings).current()
    assert (type(settings), settings.kafka_bootstrap_servers) == (ConsumerSettings, "a:1")
    assert load(environ, ServiceSettings).log_level == "error"
    with pytest.raises(SetupError, match="did you mean WALFERRY_SCHEMA_REGISTRY_URL"):
        load(environ | {"WALFERRY_SCHEMA_REGISTRY_URI": "http://r"}, ConsumerSettings)


def test_calling_a_class_takes_nothing_from_the_environment(monkeypatch):
    monkeypatch.setenv("WALFERRY_LOG_LEVEL", "error")
    assert ServiceSettings().log_level == "info"


@pytest.mark.parametrize("name", ["DOUBTS", "RELOAD", "LIBRDKAFKA"])
def test_a_field_that_is_no_setting_cannot_be_set(name):
    assert f"WALFERRY_{name} is not a setting" in refusal(**{name: "x"})
