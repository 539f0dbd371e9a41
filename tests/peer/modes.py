"""The connectors that run side by side. `NAME` in an option stands for the connector's topic prefix."""

from tests.support.debezium import JSON_CONVERTER

STRING_CONVERTER = "org.apache.kafka.connect.storage.StringConverter"
TABLES = {
    "schema.exclude.list": "events",
    "table.exclude.list": r"public\.spatial_ref_sys",
    "message.key.columns": "public.unique_only:code",
}
SCHEMAS = {
    **{f"{side}.converter": JSON_CONVERTER for side in ("key", "value")},
    **{f"{side}.converter.schemas.enable": "true" for side in ("key", "value")},
}


def transform(java_class, **options):
    named = {f"transforms.only.{name.replace('_', '.')}": value for name, value in options.items()}
    return {"transforms": "only", "transforms.only.type": java_class, **named}


def unwrap(**options):
    few = {"table.include.list": r"public\.(people|full_rows|growing|toasted)"}
    return few | transform("io.debezium.transforms.ExtractNewRecordState", **options)


def outbox(**options):
    router = "io.debezium.transforms.outbox.EventRouter"
    topic = {"route_topic_replacement": "NAME.event.${routedByValue}"}
    return {"table.include.list": "events.outbox"} | transform(router, **topic, **options)


MODES = {
    "defaults": TABLES,
    "schemas": TABLES | SCHEMAS | {"skipped.operations": "none", "provide.transaction.metadata": "true"},
    "strings": TABLES
    | SCHEMAS
    | {
        "decimal.handling.mode": "string",
        "time.precision.mode": "isostring",
        "interval.handling.mode": "string",
        "binary.handling.mode": "base64-url-safe",
        "include.unknown.datatypes": "true",
        "unavailable.value.placeholder": "unchanged",
    },
    "doubles": TABLES
    | SCHEMAS
    | {
        "decimal.handling.mode": "double",
        "time.precision.mode": "connect",
        "binary.handling.mode": "hex",
        "hstore.handling.mode": "map",
        "tombstones.on.delete": "false",
    },
    "microseconds": SCHEMAS
    | {
        "table.include.list": r"public\.(.*times|binaries|people|full_rows)",
        "time.precision.mode": "adaptive_time_microseconds",
        "binary.handling.mode": "base64",
        "skipped.operations": "u,t",
    },
    "privacy": SCHEMAS
    | {
        "table.include.list": "public.people,public.full_rows",
        "column.exclude.list": "public.people.secret",
        "column.mask.hash.v2.SHA-256.with.salt.pepper": r"public\.people\.(email|phone)",
        "column.mask.with.4.chars": "public.people.notes",
        "column.truncate.to.6.chars": "public.people.name",
        "message.key.columns": "public.full_rows:region,code",
    },
    "old_hash": {
        "table.include.list": "public.people",
        "column.include.list": r"public\.people\.(id|name|email|phone)",
        "column.mask.hash.SHA-512.with.salt.pepper": r"public\.people\.(name|email|phone)",
    },
    "flat": unwrap(add_headers="op,source.table"),
    "flat_tombstone": unwrap(delete_tombstone_handling_mode="delete-to-tombstone")
    | {"tombstones.on.delete": "false"},
    "flat_rewrite": SCHEMAS
    | unwrap(delete_tombstone_handling_mode="rewrite", add_fields="op,table,source.schema:space,db,lsn"),
    "flat_both": unwrap(delete_tombstone_handling_mode="rewrite-with-tombstone", add_fields="op"),
    "flat_drop": unwrap(delete_tombstone_handling_mode="drop"),
    "outbox": SCHEMAS | outbox(table_fields_additional_placement="type:header:kind,version:header"),
    "outbox_expanded": {"key.converter": STRING_CONVERTER} | outbox(table_expand_json_payload="true"),
    "tenants": SCHEMAS
    | {"schema.include.list": r"tenant_\d+"}
    | transform(
        "io.debezium.transforms.ByLogicalTableRouter",
        topic_regex=r"NAME\.tenant_\d+\.(.+)",
        topic_replacement="NAME.all.$1",
        key_field_name="tenant",
        key_field_regex=r"NAME\.tenant_(\d+)\..+",
        key_field_replacement="$1",
    ),
    "merged": {"schema.include.list": r"tenant_\d+"}
    | transform(
        "io.debezium.transforms.ByLogicalTableRouter",
        topic_regex=r"(.*)\.tenant_\d+\.(.+)",
        topic_replacement="$1.$2",
    ),
    "renamed": SCHEMAS
    | {"table.include.list": "public.people,Back Office.*"}
    | transform(
        "org.apache.kafka.connect.transforms.RegexRouter",
        regex=r"([^.]+)\.([^.]+)\.(?<table>[^.]+)",
        replacement="$1.${table}",
    ),
}
