"""Translates the connector's own options that shape records: modes, columns, keys and other events."""

import re

from walferry.debezium import patterns
from walferry.debezium.converters import Formats
from walferry.debezium.options import Options

# Each option's setting, and its values with Debezium's default first.
_MODES = {
    "decimal.handling.mode": ("DECIMAL_MODE", "precise", "double", "string"),
    "time.precision.mode": ("TIME_MODE", "adaptive", "adaptive_time_microseconds", "connect", "isostring"),
    "interval.handling.mode": ("INTERVAL_MODE", "numeric", "string"),
    "binary.handling.mode": ("BINARY_MODE", "bytes", "base64", "base64-url-safe", "hex"),
    "hstore.handling.mode": ("HSTORE_MODE", "json", "map"),
}
_OPERATIONS = {"c": "insert", "u": "update", "d": "delete"}
_ALGORITHMS = ("md5", "sha-1", "sha-224", "sha-256", "sha-384", "sha-512", "sha3-256", "sha3-512")


def values(options: Options, formats: Formats) -> None:
    env_file = options.env_file
    for name, (setting, *choices) in _MODES.items():
        if name in options.names():
            env_file.put(setting, options.choice(name, *choices))
    if options.flag("include.unknown.datatypes"):
        env_file.put("UNKNOWN_TYPES", "bytes")
    placeholder = options.take("unavailable.value.placeholder", "toasted.value.placeholder")
    if placeholder.startswith("hex:"):
        options.refuse("unavailable.value.placeholder", "walferry's placeholder is text, not hex: octets.")
    else:
        env_file.copy("PLACEHOLDER", placeholder)

    used = {formats.key, formats.value} - {"raw"}
    why = "walferry changes names only for Avro, and then as the mode `avro` does."
    field_modes = ["none", "false", "avro", "true"] if used == {"avro"} else ["none", "false"]
    for name in ("field.name.adjustment.mode", "sanitize.field.names"):
        options.only(name, *field_modes, why=why)
    schema_modes = ["none"] if "json-with-schema" in used else ["none", "avro"]
    options.only("schema.name.adjustment.mode", *schema_modes, why=why)


def operations(options: Options, *, flat: bool) -> list[str]:
    """Returns the operations to skip."""
    letters = [each.lower() for each in options.items("skipped.operations")] or ["t"]
    if unknown := set(letters) - {*_OPERATIONS, "t", "none"}:
        options.refuse("skipped.operations", f"{min(unknown)} is none of c, u, d, t and none.", "correct it")
    if "t" not in letters and not flat:  # the unwrap transform drops truncates
        options.env_file.put("ON_TRUNCATE", "record")
    return [word for letter, word in _OPERATIONS.items() if letter in letters]


def columns(options: Options) -> None:
    env_file = options.env_file
    excluded = _columns(options, "column.exclude.list", "column.blacklist")
    if included := patterns.expressions(options, "column.include.list", "column.whitelist"):
        excluded.append(patterns.all_but(patterns.either(included)))
    env_file.put_list("EXCLUDE_COLUMNS", excluded)
    for verb, setting in (("mask.with", "MASK_COLUMNS"), ("truncate.to", "TRUNCATE_COLUMNS")):
        found = [re.fullmatch(rf"column\.{verb}\.(\d+)\.chars", name) for name in options.names()]
        pairs = [f"{column}={each[1]}" for each in found if each for column in _columns(options, each[0])]
        env_file.put_list(setting, pairs)
    _hashes(options)
    _keys(options)


def _columns(options: Options, *names: str) -> list[str]:
    return [patterns.pattern(each, dots=2) for each in patterns.expressions(options, *names)]


def _hashes(options: Options) -> None:
    env_file = options.env_file
    form = re.compile(r"column\.mask\.hash\.(v2\.)?([^.]+)\.with\.salt\.(.+)")
    rules = [found for name in options.names() if (found := form.fullmatch(name))]
    if not rules:
        return
    # The salt is part of the option's name, which must therefore reach no message.
    texts = [options.take(rule[0]) for rule in rules]
    hidden = Options(env_file, {"column.mask.hash": ",".join(texts)})
    env_file.put_list("HASH_COLUMNS", _columns(hidden, "column.mask.hash"))
    version, algorithm, salt = rules[0].groups()
    env_file.put("HASH_METHOD", "salted" if version else "salted-v1")
    env_file.put("HASH_ALGORITHM", algorithm.lower())
    env_file.put("HASH_KEY", salt)
    if algorithm.lower() not in _ALGORITHMS:
        hidden.refuse("column.mask.hash", f"walferry has no {algorithm}, only {', '.join(_ALGORITHMS)}.")
    if len(rules) > 1:
        hidden.refuse(
            "column.mask.hash",
            "Several salts or algorithms are in use, and a pipeline has one. The first was used for all.",
            "give each its own pipeline, or accept new hashes for the other columns",
        )


def _keys(options: Options) -> None:
    name = "message.key.columns"
    pairs = []
    for item in filter(None, map(str.strip, options.take(name).split(";"))):
        table, _, listed = item.rpartition(":")
        names = [each.strip() for each in listed.split(",")]
        if not table or not all(re.fullmatch(r"[\w ]+", each) for each in names):
            options.refuse(name, f"{item} does not list its columns by name.", "write table:column,column")
        elif regex := patterns.expression(options, name, table.strip()):
            pairs.append(f"{patterns.pattern(regex, dots=1)}={'+'.join(names)}")
    options.env_file.put_list("KEY_COLUMNS", pairs)


def other_events(options: Options, prefix: str) -> dict[str, str]:
    """Returns the topic of each kind of event that is switched on, by the name of its setting."""
    env_file = options.env_file
    topics = {}
    options.only("message.prefix.include.list", ".*", why="walferry publishes every message or none.")
    if (excluded := options.take("message.prefix.exclude.list")) == ".*":
        env_file.put("LOGICAL_MESSAGES", "false")
    elif excluded:
        options.refuse("message.prefix.exclude.list", "walferry publishes every message or none.")
    else:
        topics["MESSAGE_TOPIC"] = f"{prefix}.message"

    if options.flag("provide.transaction.metadata"):
        env_file.put("TRANSACTION_RECORDS", "true")
        old = options.take("transaction.topic").replace("${database.server.name}", prefix)
        topics["TRANSACTION_TOPIC"] = old or f"{prefix}.{options.take('topic.transaction') or 'transaction'}"

    interval = options.take("heartbeat.interval.ms") or "0"
    if not re.fullmatch(r"[0-9]{1,12}", interval):
        options.refuse("heartbeat.interval.ms", f"{interval} is no number.", "write the milliseconds out")
    elif int(interval):
        env_file.put("HEARTBEAT_SECONDS", f"{int(interval) / 1000:.3f}".rstrip("0").rstrip("."))
        start = options.take("topic.heartbeat.prefix", "heartbeat.topics.prefix") or "__debezium-heartbeat"
        topics["HEARTBEAT_TOPIC"] = options.take("topic.heartbeat.name") or f"{start}.{prefix}"
    return topics
