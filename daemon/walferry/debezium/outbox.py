"""Translates Debezium's EventRouter to the settings of an outbox."""

import re
from dataclasses import replace

from walferry.debezium import patterns
from walferry.debezium.chain import Chain, Predicate
from walferry.debezium.options import Options
from walferry.debezium.unhandled_options import account_for_unknown
from walferry.settings.steps import Step
from walferry.settings.values import Pattern

_OUTBOX_COLUMNS = {
    "route.by.field": "OUTBOX_ROUTE_COLUMN",
    "table.field.event.key": "OUTBOX_KEY_COLUMN",
    "table.field.event.payload": "OUTBOX_PAYLOAD_COLUMN",
    "table.field.event.id": "OUTBOX_ID_COLUMN",
    "table.field.event.timestamp": "OUTBOX_TIME_COLUMN",
}
_OTHER_OPTIONS = """
    route.topic.regex route.topic.replacement route.tombstone.on.empty.payload table.expand.json.payload
    table.fields.additional.placement predicate negate
"""
_WHOLE_VALUE = re.compile(r"\((\?P<\w+>)?\.\*\)")


def choose_tables(transform: Options, chain: Chain, predicate: Predicate) -> None:
    if chain.outbox_tables:
        transform.refuse("type", "A pipeline has one outbox router.", "give each router its own pipeline")
    chain.outbox_tables, chain.only_outbox = chain.tables, predicate.kind != "topic"
    if not chain.only_outbox:
        chain.outbox_regex = predicate.regex
        start = r"\\?\.".join(map(re.escape, chain.prefix.split(".")))
        regex, in_prefix = re.subn(rf"^{start}\\?\.", "", predicate.regex)
        is_plain = not predicate.is_negated and "|" not in re.sub(r"\(.*\)", "", regex)
        if is_plain and (in_prefix or regex.startswith(".*")):
            chain.outbox_tables = [patterns.pattern(regex, dots=1)]
        else:
            transform.refuse(
                "predicate",
                "It cannot be told which tables this predicate selects.",
                rf"use TopicNameMatches with a pattern such as {chain.prefix}\.public\.outbox",
            )
    transform.env_file.put_list("OUTBOX_TABLES", chain.outbox_tables)

    # An event's topic comes from its row, so no router before this one has a say in it.
    others = (("not in", tuple(map(Pattern, chain.outbox_tables))),)
    chain.steps = [
        replace(each, conditions=each.conditions + others) if each.verb == "route" else each
        for each in chain.steps
    ]


def _topics(transform: Options, chain: Chain) -> None:
    java, replacement = transform.take("route.topic.regex"), transform.take("route.topic.replacement")
    regex = patterns.expression(transform, "route.topic.regex", java or "(?<routedByValue>.*)")
    if not regex or not (java or replacement):
        return
    try:
        topic = patterns.template(regex, replacement or "outbox.event.${routedByValue}")
    except ValueError as error:
        transform.refuse("route.topic.replacement", str(error), "correct it")
        return
    if _WHOLE_VALUE.fullmatch(regex):
        transform.env_file.copy("OUTBOX_TOPIC", re.sub(r"\$[01]|\$\{[01]\}", "{route}", topic))
    else:
        transform.env_file.put("OUTBOX_TOPIC", "{route}")
        here = (("in", tuple(map(Pattern, chain.outbox_tables))),)
        chain.steps.append(Step("route", ((patterns.exact_case(regex), topic),), "row", here))


def translate(transform: Options, chain: Chain) -> None:
    env_file = transform.env_file
    for name, setting in _OUTBOX_COLUMNS.items():
        env_file.copy(setting, transform.take(name))
    _topics(transform, chain)
    headers = []
    for item in transform.items("table.fields.additional.placement"):
        column, _, rest = item.partition(":")
        place, _, alias = rest.partition(":")
        if place.lower() == "header":
            headers.append(f"{column}={alias}" if alias else column)
        else:
            transform.refuse(
                "table.fields.additional.placement", f"{item}: walferry adds columns only as headers."
            )
    env_file.put_list("OUTBOX_HEADERS", headers)
    chain.headers |= {"id": chain.only_outbox} | {each.rpartition("=")[2]: False for each in headers}
    chain.expands_json = transform.flag("table.expand.json.payload")

    if transform.flag("route.tombstone.on.empty.payload"):
        env_file.put("OUTBOX_TOMBSTONES", "true")
    transform.only("table.field.event.schema.version", why="walferry gives an event's schema no version.")
    transform.ignore("table.field.event.type", "Debezium ignores it too")
    transform.ignore("table.op.invalid.behavior", "walferry publishes only an outbox table's inserts")
    transform.under("table.json.payload.").ignore_rest("walferry publishes a JSON payload as it is")
    transform.under("table.field.additional.").ignore_rest("walferry refuses a column that does not exist")
    transform.under("tracing.").ignore_rest("walferry does not trace")
    account_for_unknown(transform, [*_OUTBOX_COLUMNS, *_OTHER_OPTIONS.split()])
