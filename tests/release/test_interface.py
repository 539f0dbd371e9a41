"""Each release's settings, commands and public names mean today what they meant then."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.release import RELEASES, released_manual, released_python

REQUIRED = {"POSTGRES_URL": "postgresql://app@db:5432/shop", "KAFKA_BOOTSTRAP_SERVERS": "a:9092,b:9092"}
REGISTRY = {"SCHEMA_REGISTRY_URL": "https://registry:8081/"}
FORMATS = "json json-with-schema avro"
CHOICES = {
    "SNAPSHOT": "initial never",
    "DELIVERY": "exactly-once at-least-once",
    "ON_BLOCKED": "wait exit",
    "LOG_LEVEL": "debug info warning error",
    "LOG_FORMAT": "auto json text",
    "COMPAT": "none debezium",
    "FORMAT": FORMATS,
    "KEY_FORMAT": FORMATS,
    "OUTBOX_FORMAT": f"raw {FORMATS}",
    "OUTBOX_KEY_FORMAT": f"raw {FORMATS}",
    "ENVELOPE": "debezium flat",
    "UNCHANGED_TOAST": "reread placeholder",
    "ON_TRUNCATE": "delete record skip",
    "ON_OVERSIZE": "block trim",
    "SKIP_OPERATIONS": "insert update,delete",
    "DECIMAL_MODE": "string logical precise double",
    "TIME_MODE": "iso logical adaptive adaptive_time_microseconds connect isostring",
    "INTERVAL_MODE": "string numeric",
    "BINARY_MODE": "bytes base64 base64-url-safe hex",
    "HSTORE_MODE": "text json map",
    "JSON_MODE": "string embedded",
    "ARRAY_MODE": "array text",
    "UNKNOWN_TYPES": "text bytes drop",
    "HASH_METHOD": "hmac salted salted-v1",
    "HASH_ALGORITHM": "md5 sha-1 sha-224 sha-256 sha-384 sha-512 sha3-256 sha3-512",
}
EXAMPLES = {
    "defaults": "",
    "source": """
        POSTGRES_PASSWORD=p@ss/word NAME=Shop.eu SLOT=old_slot PUBLICATIONS=one,two
        TABLES=public.*,sales.orders EXCLUDE_TABLES=public.tmp_* SKIP_ORIGINS=*
        SNAPSHOT_HOLD_SECONDS=0 SNAPSHOT_ROWS_PER_SECOND=100""",
    "kafka": """
        KAFKA_MSK_REGION=eu-west-1 CREATE_TOPICS=false TOPIC_PARTITIONS=6 TOPIC_REPLICATION=3
        TOPIC_CONFIG=retention.ms=1000,segment.ms=500 KAFKA_LINGER_MS=5""",
    "running": """
        STALL_SECONDS=5 CHECK_SECONDS=0.5 DRAIN_SECONDS=1 HTTP_HOST=:: HTTP_PORT=0 METRICS_TABLE_LABEL=no""",
    "flat": """
        ENVELOPE=flat FLAT_DELETES=rewrite FLAT_FIELDS=op,source.ts_ms=committed FLAT_HEADERS=lsn
        FLAT_PREFIX=none PLACEHOLDER=? TOMBSTONES=false""",
    "routes": """
        TOPIC_PREFIX=cdc TOPIC_ROUTES=public.orders_*={prefix}.orders ROUTE_KEY_FIELD=shard
        ROUTE_KEY_VALUES=public.orders_*={table} KEY_COLUMNS=public.t=a+b""",
    "privacy": """
        EXCLUDE_COLUMNS=public.users.ssn HASH_COLUMNS=*.email HASH_KEY=pepper MASK_COLUMNS=public.users.pin=4
        TRUNCATE_COLUMNS=public.users.bio=80""",
    "outbox": """
        OUTBOX_TABLES=public.outbox OUTBOX_TOPIC=events.{route} OUTBOX_ROUTE_COLUMN=kind
        OUTBOX_KEY_COLUMN=owner OUTBOX_PAYLOAD_COLUMN=body OUTBOX_ID_COLUMN=uid
        OUTBOX_HEADERS=type=eventType,trace""",
    "events": """
        LOGICAL_MESSAGES=true MESSAGE_TOPIC=messages TRANSACTION_RECORDS=true TRANSACTION_TOPIC=transactions
        HEARTBEAT_SECONDS=10 HEARTBEAT_TOPIC=heartbeats""",
    "registry with a password": """
        SCHEMA_REGISTRY_USERNAME=me SCHEMA_REGISTRY_PASSWORD=secret SCHEMA_REGISTRY_CA_LOCATION=ca.pem
        SCHEMA_REGISTRY_CERTIFICATE_LOCATION=me.pem SCHEMA_REGISTRY_KEY_LOCATION=me.key""",
    "registry with a token": "SCHEMA_REGISTRY_TOKEN=token",
}
CHOICES_SINCE_0_2 = {
    "ON_SCHEMA_CHANGE": "backfill report",
    "ON_TABLE_FAULT": "pause block",
    "FORMAT": "protobuf",
    "KEY_FORMAT": "protobuf string integer long",
    "OUTBOX_FORMAT": "protobuf",
    "OUTBOX_KEY_FORMAT": "protobuf",
}
EXAMPLES_SINCE_0_2 = {
    "copies": "SNAPSHOT_WORKERS=2 SCRATCH_BYTES=10Gi",
    "consumers": "CONSUMER_METADATA=true CLEAR_COLUMNS=public.users.token",
    "steps": "TRANSFORMS='rename a=b; key extract id; skip on *.audit_*'",
    "outbox times": "OUTBOX_TABLES=public.outbox OUTBOX_TIME_COLUMN=sent OUTBOX_TOMBSTONES=true",
}
PACKAGES = ["walferry.protocol", "walferry.replication"]


def environments(examples, choices):
    """An environment for each example, and for each choice of each setting."""
    chosen = [f"{name}={choice}" for name, each in choices.items() for choice in each.split()]
    return {
        example: {
            f"WALFERRY_{name}": value
            for name, value in (
                REQUIRED | REGISTRY | dict(each.split("=", 1) for each in shlex.split(text))
            ).items()
        }
        for example, text in (examples | {each: each for each in chosen}).items()
    }


def offered_by(release):
    """The environments that the release takes, and its public packages."""
    first = environments(EXAMPLES, CHOICES)
    if release == "0.1.0":
        return first, PACKAGES
    return first | environments(EXAMPLES_SINCE_0_2, CHOICES_SINCE_0_2), [*PACKAGES, "walferry.consumer"]


def describe(python, release):
    examples, packages = offered_by(release)
    command = [*python, Path(__file__).with_name("describe_interface.py"), *packages]
    return json.loads(subprocess.check_output(command, input=json.dumps(examples), text=True))


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def then(release):
    described = describe(released_python(release), release)
    keep_to_the_manual(described["names"], released_manual(release, "consumers.md"))
    return described


@pytest.fixture(scope="module")
def today(then, release):
    described = describe([sys.executable], release)
    assert described["file"] != then["file"]
    return described


def keep_to_the_manual(names, manual):
    """Of the consumer's classes, only the members and constructors that the manual shows are promised."""
    words = set(re.findall(r"\w+", manual))
    for path in [each for each in names if each.startswith("walferry.consumer.")]:
        name, _, member = path.removeprefix("walferry.consumer.").partition(".")
        if member and member not in words:
            del names[path]
        elif not member and f"`{name}(" not in manual:
            names[path] = None


def test_the_examples_are_valid_in_the_release_and_use_each_of_its_settings(then, release):
    assert [each for each in then["settings"].values() if "refused" in each] == []
    examples, _ = offered_by(release)
    used = {name.removeprefix("WALFERRY_").lower() for each in examples.values() for name in each}
    assert then["settings"]["defaults"].keys() - used == {"librdkafka"}  # every other name under KAFKA_


def test_each_setting_keeps_its_default_and_its_meaning(then, today):
    for example, old in then["settings"].items():
        new = today["settings"][example]
        assert "refused" not in new, f"{example}: {new['refused']}"
        assert {name: new.get(name) for name in old} == old, example


def test_each_command_keeps_its_arguments_and_options_and_requires_no_new_one(then, today):
    assert {"run", "status", "snapshot"} < then["commands"].keys()
    for command, old in then["commands"].items():
        new = today["commands"][command]
        assert {option: new.get(option) for option in old} == old, command
        assert [option for option in new.keys() - old.keys() if new[option]["required"]] == [], command


def test_each_public_name_is_still_there_and_takes_the_same_arguments(then, today):
    assert "walferry.replication.ReplicationConnection.start_logical" in then["names"]
    assert then["names"].keys() - today["names"].keys() == set()
    for name, old in then["names"].items():
        if old is None:
            continue
        new = today["names"][name]
        in_order = [each for each in old if each[1].startswith("POSITIONAL")]
        assert new[: len(in_order)] == in_order, name
        assert [each for each in old if each not in new] == [], name
        assert [each for each in new if each not in old and each[2] is None] == [], name


@pytest.mark.parametrize("release", ["0.2.0"], indirect=True)
def test_the_consumer_and_the_mirror_are_among_what_is_compared(then):
    assert {"--to", "--until-caught-up", "--port"} < then["commands"]["mirror"].keys()
    for name in ("Consumer", "Consumer.batches", "Consumer.from_environment", "SchemaChange"):
        assert then["names"][f"walferry.consumer.{name}"]
    assert "walferry.consumer.ConsumerProgress.consistent" in then["names"]
