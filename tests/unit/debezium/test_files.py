"""Each kind of file that people keep a connector in."""

import json

import pytest
import yaml

from walferry.errors import SetupError


def test_connect_json_with_old_names_is_translated_and_its_other_plugin_is_named(imported, samples):
    result = imported(samples / "avro-unwrap.json", LIBRARY_DB_HOST="db.example.invalid")
    settings = result.settings
    assert result.problems.startswith("plugin.name=wal2json")
    assert (settings.slot, settings.snapshot) == ("library_feed_walferry", "initial")
    assert (
        settings.postgres_url.get_secret_value() == "postgresql://cdc_library@db.example.invalid:5432/library"
    )
    assert (settings.topic_prefix, settings.format, settings.key_format) == ("library", "avro", "avro")
    assert (settings.envelope, settings.flat_deletes, settings.tombstones) == ("flat", "rewrite", False)
    assert (settings.topic_partitions, settings.topic_config) == (3, (("cleanup.policy", "compact"),))


def test_bare_json_without_a_plugin_is_on_decoderbufs(imported, samples):
    result = imported(samples / "outbox.json")
    settings = result.settings
    assert "decoderbufs" in result.problems
    assert settings.postgres_password.get_secret_value() == "made-up p@ss/word#1"
    assert (settings.outbox_topic, settings.outbox_headers) == ("parcels.{route}.v1", ("type=kind",))
    assert [each.text for each in settings.outbox_tables] == ["dispatch.outbox"]


def test_properties_keep_their_escapes_and_continued_lines(imported, samples):
    result = imported(samples / "tenants.properties")
    settings = result.settings
    assert not result.problems
    assert (settings.slot, settings.publications, settings.snapshot) == (
        "debezium",
        ("dbz_publication",),
        "never",
    )
    assert settings.postgres_password.get_secret_value() == "made-up=pass:3"
    assert settings.selects("clinic_12.patients")
    assert not settings.selects("clinic_12345.patients")
    assert settings.exclude_columns[1].matches("clinic_7.patients.address")
    assert (settings.hash_method, settings.hash_key.get_secret_value()) == ("salted", "MadeUpSalt")
    assert settings.route_key_field == "clinic"


def test_strimzi_connector_and_worker_keep_their_secrets_as_references(imported, samples):
    result = imported(
        samples / "strimzi.yaml", samples / "strimzi-worker.yaml", SECRET_FLEET_CDC_USERNAME="cdc"
    )
    assert not result.problems
    assert result.environment.items() >= {
        ("WALFERRY_POSTGRES_URL", "postgresql://cdc@fleet-db-rw.example.invalid:5432/fleet"),
        ("WALFERRY_POSTGRES_PASSWORD_FILE", "/run/secrets/fleet-cdc/password"),
        ("WALFERRY_KAFKA_SECURITY_PROTOCOL", "SASL_SSL"),
        ("WALFERRY_KAFKA_SASL_MECHANISM", "SCRAM-SHA-512"),
        ("WALFERRY_KAFKA_SASL_PASSWORD_FILE", "/run/secrets/fleet-connect/password"),
        ("WALFERRY_KAFKA_SSL_CA_PEM_FILE", "/run/secrets/fleet-cluster-ca-cert/ca.crt"),
    }
    settings = result.settings
    assert (settings.outbox_key_format, settings.outbox_format) == ("raw", "json")
    assert (settings.heartbeat_seconds, settings.heartbeat_topic) == (60, "fleet-pulse.fleet-events")
    assert result.ignored == ["heartbeat.action.query", "group.id"]


def test_debezium_server_properties_bring_their_own_kafka_and_formats(imported, samples):
    result = imported(samples / "application.properties", DB_PASSWORD="from the environment")
    settings = result.settings
    assert not result.problems
    assert settings.postgres_url.get_secret_value() == "postgresql://cdc@localhost:5432/garage"
    assert settings.postgres_password.get_secret_value() == "from the environment"
    assert settings.kafka_bootstrap_servers == "kafka.example.invalid:9092"
    assert (settings.format, settings.key_format) == ("json", "json")
    assert settings.flat_fields == ("op", "source.ts_ms=committed")


@pytest.mark.parametrize("name", ["tenants.properties", "strimzi.yaml", "outbox.json"])
def test_a_file_saved_on_windows_under_any_name_gives_the_same_settings(imported, samples, tmp_path, name):
    saved = tmp_path / "connector.txt"
    saved.write_bytes((samples / name).read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert imported(saved).text == imported(samples / name).text


def test_the_connector_is_found_among_other_kubernetes_objects(imported, samples, tmp_path):
    texts = [(samples / name).read_text() for name in ("strimzi-worker.yaml", "strimzi.yaml")]
    (together := tmp_path / "all.yaml").write_text("---\n".join(texts))
    items = [yaml.safe_load(text) for text in texts]
    (listed := tmp_path / "list.json").write_text(json.dumps({"kind": "List", "items": items}))
    expected = imported(samples / "strimzi.yaml", samples / "strimzi-worker.yaml").text
    assert imported(together, together).text == imported(listed, listed).text == expected


def test_a_yaml_password_that_looks_like_a_number_stays_as_typed(imported, samples, tmp_path):
    text = (samples / "strimzi.yaml").read_text().replace("${secrets:fleet/fleet-cdc:password}", "0123")
    (file := tmp_path / "connector.yaml").write_text(text)
    assert imported(file, SECRET_FLEET_CDC_USERNAME="cdc").environment["WALFERRY_POSTGRES_PASSWORD"] == "0123"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "names no connector.class"),
        (b'{"database.password": "hunter2",}', "is not JSON"),
        (b"apiVersion: v1\npassword: hunter2: x", "is not YAML: see line 2"),
        (b"a=\\u12", "four hexadecimal digits"),
        (b"name=\xe9", "not UTF-8"),
        (b"[" * 100_000, "nested"),
        (b"#" * 1_000_001, "larger than 1,000,000 bytes"),
        (b'[{"config": {}}, {"config": {}}]', "holds 2 configurations"),
        (b'{"config": []}', "not a mapping"),
        (b'{"transforms": ["a"]}', "more than one value"),
        (b"connector.class=io.debezium.connector.mysql.MySqlConnector", "MySqlConnector"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause_and_no_secret(imported, tmp_path, content, message):
    (file := tmp_path / "connector").write_bytes(content)
    with pytest.raises(SetupError, match=message) as refusal:
        imported(file)
    assert "hunter2" not in str(refusal.value)


def test_a_missing_file_and_a_connector_given_as_the_worker_are_refused(imported, samples, tmp_path):
    with pytest.raises(SetupError, match="No such file"):
        imported(tmp_path / "absent")
    with pytest.raises(SetupError, match="give --worker the Connect worker's"):
        imported({}, samples / "tenants.properties")


@pytest.mark.parametrize("mark", ["//", "// ", "#", "_"])
def test_an_option_that_is_commented_out_is_listed_and_changes_nothing(imported, mark):
    comments = {
        f"{mark}table.include.list": "public.old",
        f"{mark}column.mask.hash.SHA-256.with.salt.hunter2": "public.t.c",
        f"{mark}comment": ["two", "lines"],
    }
    result = imported(comments | {"table.include.list": "public.t"})
    assert (result.problems, result.environment["WALFERRY_TABLES"]) == ("", "public.t")
    assert f"{mark}table.include.list" in result.ignored
    assert "hunter2" not in result.text


@pytest.mark.parametrize("number", ["NaN", "Infinity", "-Infinity"])
def test_a_bare_word_that_python_takes_for_a_number_stays_text(imported, number):
    result = imported({"unavailable.value.placeholder": float(number)})
    assert result.environment["WALFERRY_PLACEHOLDER"] == number
