"""Defaults that follow other settings, and combinations that are refused."""

import pytest
from pydantic import ValidationError

from walferry.settings.records import RecordSettings

AVRO = {"format": "avro", "schema_registry_url": "http://registry"}


def test_compat_changes_only_what_is_not_set():
    settings = RecordSettings(compat=" Debezium", decimal_mode="STRING", **AVRO)
    assert (settings.decimal_mode, settings.time_mode, settings.on_truncate) == ("string", "adaptive", "skip")
    assert settings.key_format == settings.outbox_format == "avro"


def test_avro_brings_logical_types_but_an_avro_key_alone_does_not():
    assert RecordSettings(**AVRO).time_mode == "logical"
    assert RecordSettings(**AVRO | {"format": "json", "key_format": "avro"}).time_mode == "iso"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"key_format": "avro"}, "SCHEMA_REGISTRY_URL"),
        ({"hash_columns": "*.email"}, "HASH_KEY"),
        ({"hash_columns": "*.email", "hash_key": ""}, "HASH_KEY"),
        ({"json_mode": "embedded", "key_format": "json-with-schema"}, "JSON_MODE=string"),
        ({"flat_fields": "op"}, "ENVELOPE=flat"),
        ({"envelope": "flat", "flat_fields": "opp"}, "choose from op"),
        ({"envelope": "flat", "on_truncate": "record"}, "ON_TRUNCATE"),
        ({"route_key_field": "tenant"}, "TOPIC_ROUTES"),
        ({"topic_routes": "public.*=$1"}, "no such group"),
        ({"topic_routes": "public.*={name}"}, "there are"),
        ({"topic_routes": "public.*="}, "nothing follows"),
        ({"mask_columns": "*.v=many"}, "no length"),
        ({"outbox_topic": "events.${routedByValue}"}, "letters, digits"),
        ({"schema_registry_url": "https://user:secret@registry"}, "SCHEMA_REGISTRY_USERNAME"),
        ({"schema_registry_url": "registry:8081"}, "http://"),
    ],
)
def test_a_setting_that_cannot_work_is_refused_with_its_fix(settings, message):
    with pytest.raises(ValidationError, match=message) as caught:
        RecordSettings(**settings)
    assert ":secret" not in str(caught.value)
