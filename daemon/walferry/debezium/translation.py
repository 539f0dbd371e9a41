"""Translates a whole connector, including the settings that depend on several options together."""

import re
from pathlib import Path

from walferry.debezium import converters, files, kafka, postgres, records, transforms, unhandled_options
from walferry.debezium.chain import Chain
from walferry.debezium.options import REFERENCE, EnvFile, Options
from walferry.errors import SetupError

_CONNECTOR = "io.debezium.connector.postgresql.PostgresConnector"
_PIPELINE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,53}")
_RESELECT = "io.debezium.processors.reselect.ReselectColumnsPostProcessor"


def translate(connector_file: Path, worker_file: Path | None) -> EnvFile:
    env_file = EnvFile()
    options = Options(env_file, files.read_connector(connector_file))
    worker = Options(env_file, files.read_worker(worker_file) if worker_file else {})
    if (java_class := options.take("connector.class")) not in (_CONNECTOR, "PostgresConnector"):
        raise SetupError(f"connector.class is {java_class!r}", why=f"walferry stands in for {_CONNECTOR}.")

    unhandled_options.ignore_comments(options)
    prefix = _names(options)
    postgres.connection(options)
    takes_over = postgres.slot(options)
    tables = postgres.tables(options, published=takes_over)
    kafka.producer(options, worker)
    kafka.new_topics(options)

    env_file.put("COMPAT", "debezium")
    formats = converters.formats(options, worker)
    chain = transforms.translate(options, prefix, tables)
    _formats(env_file, formats, chain)
    _deletes(options, chain)
    records.values(options, formats)
    records.columns(options)
    _rereading(options)
    _other_topics(env_file, records.other_events(options, prefix), prefix, chain)

    unhandled_options.account_for_rest(options)
    worker.ignore_rest("it is the worker's own, or the connector overrides it")
    return env_file


def _names(options: Options) -> str:
    """Returns the topic prefix."""
    env_file = options.env_file
    if not (prefix := options.take("topic.prefix", "database.server.name")):
        env_file.refuse("topic.prefix is missing", "Debezium needs it too.", "add it to the file")
    elif not re.fullmatch(r"[A-Za-z0-9._-]+", REFERENCE.sub("_", prefix)):
        options.refuse("topic.prefix", "It has a character that no topic's name may have.", "correct it")
    names = (each for each in (options.take("name"), prefix) if _PIPELINE_NAME.fullmatch(each))
    env_file.put("NAME", next(names, "walferry"))
    env_file.copy("TOPIC_PREFIX", prefix)
    return prefix


def _formats(env_file: EnvFile, formats: converters.Formats, chain: Chain) -> None:
    value = "json" if formats.value == "raw" else formats.value
    env_file.put("FORMAT", value)
    key = "raw" if formats.key == "string" and chain.only_outbox else formats.key
    if key not in (value, "raw"):
        env_file.put("KEY_FORMAT", key)
    if key in ("integer", "long") and chain.outbox_tables:
        env_file.refuse("key.converter", "walferry writes an outbox event's key as text, JSON or Avro.")
    elif key in ("integer", "long") and not any(each.side == "key" for each in chain.steps):
        env_file.refuse(
            "key.converter",
            "It takes a bare number, so Connect fails on a row's key too.",
            "add the transform ExtractField$Key",
        )
    for side, found, setting in (
        ("key", key, "OUTBOX_KEY_FORMAT"),
        ("value", formats.value, "OUTBOX_FORMAT"),
    ):
        if found == "raw" and chain.only_outbox:
            env_file.put(setting, "raw")
        elif found == "raw":
            env_file.refuse(
                f"{side}.converter",
                f"It writes a {side} with nothing around it, which walferry does only for an outbox.",
            )
    if chain.expands_json and formats.value == "json":
        env_file.put("OUTBOX_FORMAT", "raw")
    elif chain.expands_json:
        env_file.refuse("table.expand.json.payload", "walferry guesses no schema from a payload.")


def _deletes(options: Options, chain: Chain) -> None:
    env_file = options.env_file
    skipped = set(records.operations(options, flat=bool(chain.flat_deletes)))
    tombstones = options.flag("tombstones.on.delete", default=True)
    match chain.flat_deletes:
        case "tombstone" | "delete-to-tombstone":
            tombstones = True  # the delete itself becomes one
        case "only-tombstone" if tombstones:
            pass
        case "drop" | "only-tombstone":
            skipped.add("delete")
            tombstones = True
        case "rewrite" | "rewrite-with-tombstone":
            env_file.put("FLAT_DELETES", "rewrite")
            if chain.flat_deletes == "rewrite":
                tombstones = False
    if chain.drops_deletes:
        skipped.add("delete")
    elif chain.drops_tombstones:
        tombstones = False
    if any(each.verb == "topic from" for each in chain.steps) and "delete" not in skipped:
        env_file.note(
            "If a column names the topic, walferry publishes that table's inserts and updates only."
        )
    env_file.put_list("SKIP_OPERATIONS", sorted(skipped))
    if not tombstones:
        env_file.put("TOMBSTONES", "false")


def _rereading(options: Options) -> None:
    for name in options.items("post.processors"):
        processor = options.under(f"{name}.")
        if f"post.processors.{name}.type" in options.names():
            processor = options.under(f"post.processors.{name}.")
        if processor.take("type") == _RESELECT:
            options.env_file.put("UNCHANGED_TOAST", "reread")
            processor.ignore_rest("walferry reads every unchanged TOAST value again, and no other value")
        else:
            processor.refuse("type", "A post processor is Java code that may change records.")
            processor.ignore_rest("it belongs to a post processor that was not translated")


def _other_topics(env_file: EnvFile, topics: dict[str, str], prefix: str, chain: Chain) -> None:
    """Connect's routers rename these topics too, whereas TOPIC_ROUTES is for tables."""
    usual = (f"{prefix}.message", f"{prefix}.transaction", f"__debezium-heartbeat.{prefix}")
    for setting, topic in topics.items():
        if (renamed := chain.rename(topic)) is None:
            _switch_off(env_file, setting)
        elif renamed not in usual:
            env_file.copy(setting, renamed)


def _switch_off(env_file: EnvFile, topic_setting: str) -> None:
    if topic_setting == "MESSAGE_TOPIC":
        env_file.put("LOGICAL_MESSAGES", "false")
    elif topic_setting == "HEARTBEAT_TOPIC":
        env_file.put("HEARTBEAT_SECONDS", "0")
    else:
        env_file.note("A filter drops Debezium's transaction records. walferry publishes them all the same.")
