"""Translates a connector's transforms, in their order.

Filters and the *unwrap* transform, ExtractNewRecordState, are translated here. The others are passed on to
`outbox`, `routers` and `steps`.
"""

import re
from dataclasses import replace

from walferry.debezium import outbox, patterns, routers, steps
from walferry.debezium import unknown_options as strays
from walferry.debezium.chain import Chain
from walferry.debezium.predicates import Predicate, Predicates
from walferry.debezium.sheet import Options
from walferry.settings.records import metadata_field
from walferry.settings.steps import Step, checked

_DELETE_MODES = ("tombstone", "drop", "rewrite", "rewrite-with-tombstone", "delete-to-tombstone")
_UNWRAP_OPTIONS = """
    delete.tombstone.handling.mode delete.handling.mode drop.tombstones add.fields add.fields.prefix
    add.headers add.headers.prefix route.by.field predicate negate
"""
_ENVELOPE_FIELDS = {"before", "after", "source", "transaction", "op", "ts_ms", "ts_us", "ts_ns"}
_FILTER = ("org.apache.kafka.connect.transforms.Filter", "Filter")
_CHANGING_NOTHING = ("OpenLineage", "SchemaChangeEventFilter")


def chain(options: Options, prefix: str, tables: list[str]) -> Chain:
    found = Chain(prefix, tables)
    predicates = Predicates(options)
    for name in options.items("transforms"):
        step = options.under(f"transforms.{name}.")
        java_class = step.take("type")
        predicate = predicates.take(step, found.headers)
        step.ignore("plugin.version", "it only tunes Debezium or Kafka Connect")
        try:
            _transform(step, java_class, found, predicate)
        except ValueError as error:
            step.refuse(f"type={java_class}", f"{error}.", "correct it, or take it out of a copy of the file")
            step.ignore_rest("it belongs to a transform that was not translated")
    _unlisted(options.under("transforms."))
    routers.put_routes(options.sheet, found.routes)
    if found.steps:
        options.sheet.put("TRANSFORMS", "; ".join(map(str, found.steps)))
    return found


def _transform(step: Options, java_class: str, found: Chain, predicate: Predicate) -> None:
    """Translates one transform. Raises ValueError, with the reason, if walferry has no equivalent."""
    kind = java_class.rpartition(".")[2]
    if predicate.kind == "never" or kind in _CHANGING_NOTHING:
        step.sheet.ignore(f"{step.prefix}type", "this transform changes no record")
        step.ignore_rest("this transform changes no record")
    elif java_class in _FILTER:
        _filter(step, found, predicate)
    elif predicate.kind == "tombstone" and not predicate.is_negated:
        raise ValueError("It acts on tombstones alone, which in walferry have the key and topic of their row")
    elif kind == "EventRouter":
        if any(each.verb not in ("route", "skip") for each in found.steps) and predicate.kind != "topic":
            raise ValueError(
                "A transform before it reshapes the outbox's rows, and walferry reads their columns"
            )
        if any(each.verb == "skip" for each in found.steps):
            step.sheet.note("No filter applies to an outbox. Leave tables out with WALFERRY_EXCLUDE_TABLES.")
        outbox.choose_tables(step, found, predicate)
        outbox.translate(step, found)
    elif kind in ("ExtractNewRecordState", "UnwrapFromEnvelope"):
        _check_unwrap(step, found, predicate)
        _unwrap(step, found)
    elif kind in ("RegexRouter", "ByLogicalTableRouter", "ToLogicalTopicRouter"):
        routers.route(step, found, predicate, logical=kind != "RegexRouter")
    elif (translated := steps.translate(step, java_class)) is not None:
        _add_steps(step, found, predicate, translated)
    else:
        step.refuse(
            f"type={java_class}",
            "It is a script, custom code, or a transform that walferry has no step for.",
            "move this transform to the consumers, and take it out of a copy of the file",
        )
        step.ignore_rest("it belongs to a transform that was not translated")


def _add_steps(step: Options, found: Chain, predicate: Predicate, translated: list[Step]) -> None:
    if found.only_outbox or (found.outbox_tables and not predicate.conditions):
        raise ValueError("It would reshape an outbox's events, and walferry only routes those")
    if found.outbox_tables:
        step.sheet.note(f"Assumed: {step.prefix}predicate accepts no event of the outbox.")
    step.sheet.note("The steps of WALFERRY_TRANSFORMS reshape no heartbeat, message or transaction record.")
    for each in map(checked, translated):
        if each.side == "value" and found.is_enveloped and each.verb in ("drop", "mask", "rename", "cast"):
            each = _on_envelope(step, each)
            if not each.arguments:
                continue
        # Without an envelope around it, the value is the row, which is what a step acts on unless told.
        is_row = each.side == "value" and not found.is_enveloped and not found.may_be_enveloped
        side = "row" if is_row else each.side
        found.steps.append(replace(each, side=side, conditions=predicate.conditions))
        if each.side == "value" and each.verb in ("extract", "wrap", "flatten"):
            found.may_be_enveloped |= found.is_enveloped and bool(predicate.conditions)
            found.is_enveloped = False


def _on_envelope(step: Options, given: Step) -> Step:
    """Removes the fields that the envelope lacks from a step.

    Connect looks for fields in the envelope itself, not in `before` and `after`, and ignores missing ones.
    """
    if absent := [name for name in given.names if name not in _ENVELOPE_FIELDS]:
        why = f"It acts on the envelope, which has no field {', '.join(absent)}"
        if given.verb in ("drop", "mask"):
            raise ValueError(f"{why}, so Debezium hides nothing there; column.exclude.list would")
        step.sheet.note(f"{step.prefix}type has no effect in Debezium either. {why}.")
    return replace(given, arguments=tuple(each for each in given.arguments if each[0] not in absent))


def _filter(step: Options, found: Chain, predicate: Predicate) -> None:
    strays.account_for(step, step.names(), ["predicate", "negate"])
    if predicate.kind == "tombstone" and not predicate.is_negated:
        # Once the old row is gone from its value, a delete is itself a tombstone.
        is_emptied = any(each.verb == "extract" and each.names == ["after"] for each in found.steps)
        found.drops_deletes |= is_emptied or found.flat_deletes.endswith(("-to-tombstone", "only-tombstone"))
        found.drops_deletes |= found.flat_deletes == "tombstone"
        found.drops_tombstones = True
    elif predicate.kind != "topic":
        raise ValueError("It drops every row")
    elif found.outbox_tables or any(each.verb == "topic from" for each in found.steps):
        if predicate.is_negated or not patterns.literal_start(predicate.regex).startswith("__debezium"):
            raise ValueError("It judges topics that rows choose, and walferry drops no single event")
        found.steps.insert(0, Step("skip", conditions=predicate.conditions))
    else:
        found.steps.append(Step("skip", conditions=predicate.conditions))


def _check_unwrap(step: Options, found: Chain, predicate: Predicate) -> None:
    if not found.is_enveloped or any(
        each.side == "value" or each.verb in ("key from", "topic from") for each in found.steps
    ):
        raise ValueError("A transform before it reads or reshapes the envelope, and walferry unwraps first")
    if predicate.kind == "topic" and not _accepts_every_table(predicate, found):
        step.refuse(
            "predicate",
            "walferry unwraps every table, and this predicate may leave some out.",
            "remove the predicate, or give the tables that keep their envelope a pipeline of their own",
        )
    found.is_enveloped = False


def _accepts_every_table(predicate: Predicate, found: Chain) -> bool:
    """Whether the predicate accepts every table's topic. An outbox is never unwrapped, so it is left out."""
    if all(re.fullmatch(r"\w+\.\w+", name) for name in found.tables):
        topics = [f"{found.prefix}.{name}" for name in found.tables]
        tables = (each for each in topics if not re.fullmatch(found.outbox_regex, each))
        return all(predicate.accepts(topic) for each in tables if (topic := found.rename(each)))
    if found.routes or any(each.verb == "route" for each in found.steps):
        return False
    start, ours = patterns.literal_start(predicate.regex), f"{found.prefix}."
    if predicate.is_negated:
        return predicate.regex == found.outbox_regex or not (start.startswith(ours) or ours.startswith(start))
    return ours.startswith(start) and predicate.regex.replace("\\", "") == f"{start}.*"


def _unlisted(options: Options) -> None:
    """Connect runs only the transforms that the option `transforms` lists."""
    for name in options.names():
        if name.endswith(".type") and re.search(r"MaskField|ReplaceField|Filter", kind := options.take(name)):
            options.refuse(
                f"{name}={kind}",
                "It is not listed in `transforms`, so what it was meant to leave out is being published.",
                "list it in a copy of the file, or remove it to publish what Debezium does",
            )
        else:
            options.take(name)
            options.sheet.ignore(options.prefix + name, "its transform is not listed in `transforms`")


def _unwrap(step: Options, found: Chain) -> None:
    sheet = step.sheet
    sheet.put("ENVELOPE", "flat")
    if "delete.tombstone.handling.mode" in step.names():
        found.flat_deletes = step.choice("delete.tombstone.handling.mode", *_DELETE_MODES)
        for name in ("delete.handling.mode", "drop.tombstones"):
            step.ignore(name, "the option's newer name is set too")
    elif {"delete.handling.mode", "drop.tombstones"} & set(step.names()):
        mode = step.choice("delete.handling.mode", "drop", "rewrite", "none")
        keeps = not step.flag("drop.tombstones", default=True)
        with_tombstone = {"drop": "only-tombstone", "rewrite": "rewrite-with-tombstone"}
        found.flat_deletes = "tombstone" if mode == "none" else with_tombstone[mode] if keeps else mode
        sheet.note(
            "Assumed: a Debezium that still reads delete.handling.mode and drop.tombstones. "
            "Recent ones ignore both, and turn each delete into a tombstone."
        )
    else:
        found.flat_deletes = "tombstone"

    prefixes = set()
    for name, setting in (("add.fields", "FLAT_FIELDS"), ("add.headers", "FLAT_HEADERS")):
        items = [re.sub(r"\s*:\s*", "=", item) for item in step.items(name)]
        prefix = step.take(f"{name}.prefix") if f"{name}.prefix" in step.names() else "__"
        prefixes |= {prefix} if items else set()
        sheet.put_list(setting, items)
        if name == "add.headers":  # a copied row lacks some of the envelope's fields
            added = (re.sub(r".*=", "", item).replace(".", "_") for item in items)
            found.headers |= {prefix + each: each in ("op", "table", "schema", "db") for each in added}
        try:
            for item in items:
                metadata_field(item)
        except ValueError as error:
            step.refuse(name, f"{error}.")
    if len(prefixes) > 1:
        step.refuse("add.headers.prefix", "walferry gives added fields and headers the same prefix.")
    elif prefixes - {"__"}:
        sheet.put("FLAT_PREFIX", prefixes.pop() or "none")
    if column := step.take("route.by.field"):
        found.steps.append(Step("topic from", ((column, None),)))
    step.only("drop.fields.header.name", why="walferry drops no field by a header.")
    step.ignore("replace.null.with.default", "walferry always publishes a NULL as null")
    step.under("drop.fields.").ignore_rest("no header names fields to drop")
    strays.account_for(step, step.names(), _UNWRAP_OPTIONS.split())
