"""Translates Debezium's EventRouter to the settings of an outbox."""

import re
from dataclasses import replace

from walferry.debezium import patterns
from walferry.debezium import unknown_options as strays
from walferry.debezium.chain import Chain
from walferry.debezium.predicates import Predicate
from walferry.debezium.sheet import Options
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


def choose_tables(step: Options, found: Chain, predicate: Predicate) -> None:
    if found.outbox_tables:
        step.refuse("type", "A pipeline has one outbox router.", "give each router its own pipeline")
    found.outbox_tables, found.only_outbox = found.tables, predicate.kind != "topic"
    if not found.only_outbox:
        found.outbox_regex = predicate.regex
        start = r"\\?\.".join(map(re.escape, found.prefix.split(".")))
        regex, in_prefix = re.subn(rf"^{start}\\?\.", "", predicate.regex)
        is_plain = not predicate.is_negated and "|" not in re.sub(r"\(.*\)", "", regex)
        if is_plain and (in_prefix or regex.startswith(".*")):
            found.outbox_tables = [patterns.pattern(regex, dots=1)]
        else:
            step.refuse(
                "predicate",
                "It cannot be told which tables this predicate selects.",
                rf"use TopicNameMatches with a pattern such as {found.prefix}\.public\.outbox",
            )
    step.sheet.put_list("OUTBOX_TABLES", found.outbox_tables)

    # An event's topic comes from its row, so no router before this one has a say in it.
    others = (("not in", tuple(map(Pattern, found.outbox_tables))),)
    found.steps = [
        replace(each, conditions=each.conditions + others) if each.verb == "route" else each
        for each in found.steps
    ]


def _topics(step: Options, found: Chain) -> None:
    java, replacement = step.take("route.topic.regex"), step.take("route.topic.replacement")
    regex = patterns.expression(step, "route.topic.regex", java or "(?<routedByValue>.*)")
    if not regex or not (java or replacement):
        return
    try:
        topic = patterns.template(regex, replacement or "outbox.event.${routedByValue}")
    except ValueError as error:
        step.refuse("route.topic.replacement", str(error), "correct it")
        return
    if _WHOLE_VALUE.fullmatch(regex):
        step.sheet.copy("OUTBOX_TOPIC", re.sub(r"\$[01]|\$\{[01]\}", "{route}", topic))
    else:
        step.sheet.put("OUTBOX_TOPIC", "{route}")
        here = (("in", tuple(map(Pattern, found.outbox_tables))),)
        found.steps.append(Step("route", ((patterns.exact_case(regex), topic),), "row", here))


def translate(step: Options, found: Chain) -> None:
    sheet = step.sheet
    for name, setting in _OUTBOX_COLUMNS.items():
        sheet.copy(setting, step.take(name))
    _topics(step, found)
    headers = []
    for item in step.items("table.fields.additional.placement"):
        column, _, rest = item.partition(":")
        place, _, alias = rest.partition(":")
        if place.lower() == "header":
            headers.append(f"{column}={alias}" if alias else column)
        else:
            step.refuse(
                "table.fields.additional.placement", f"{item}: walferry adds columns only as headers."
            )
    sheet.put_list("OUTBOX_HEADERS", headers)
    found.headers |= {"id": found.only_outbox} | {each.rpartition("=")[2]: False for each in headers}
    found.expands_json = step.flag("table.expand.json.payload")

    if step.flag("route.tombstone.on.empty.payload"):
        sheet.put("OUTBOX_TOMBSTONES", "true")
    step.only("table.field.event.schema.version", why="walferry gives an event's schema no version.")
    step.ignore("table.field.event.type", "Debezium ignores it too")
    step.ignore("table.op.invalid.behavior", "walferry publishes only an outbox table's inserts")
    step.under("table.json.payload.").ignore_rest("walferry publishes a JSON payload as it is")
    step.under("table.field.additional.").ignore_rest("walferry refuses a column that does not exist")
    step.under("tracing.").ignore_rest("walferry does not trace")
    strays.account_for(step, step.names(), [*_OUTBOX_COLUMNS, *_OTHER_OPTIONS.split()])
