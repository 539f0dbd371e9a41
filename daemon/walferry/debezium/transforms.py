"""Translates a connector's transforms, in their order.

Filters and the *unwrap* transform, ExtractNewRecordState, are translated here. The others are passed on to
`outbox`, `routers` and `steps`.
"""

import re
from dataclasses import replace

from walferry.debezium import outbox, patterns, routers, steps
from walferry.debezium.chain import Chain, Predicate, Predicates
from walferry.debezium.options import Options
from walferry.debezium.unhandled_options import account_for_unknown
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


def translate(options: Options, prefix: str, tables: list[str]) -> Chain:
    chain = Chain(prefix, tables)
    predicates = Predicates(options)
    for name in options.items("transforms"):
        transform = options.under(f"transforms.{name}.")
        java_class = transform.take("type")
        predicate = predicates.take(transform, chain.headers)
        transform.ignore("plugin.version", "it only tunes Debezium or Kafka Connect")
        try:
            _translate_one(transform, java_class, chain, predicate)
        except ValueError as error:
            transform.refuse(
                f"type={java_class}", f"{error}.", "correct it, or take it out of a copy of the file"
            )
            transform.ignore_rest("it belongs to a transform that was not translated")
    _unlisted(options.under("transforms."))
    routers.put_routes(options.env_file, chain.routes)
    if chain.steps:
        options.env_file.put("TRANSFORMS", "; ".join(map(str, chain.steps)))
    return chain


def _translate_one(transform: Options, java_class: str, chain: Chain, predicate: Predicate) -> None:
    """Translates one transform. Raises ValueError, with the reason, if walferry has no equivalent."""
    kind = java_class.rpartition(".")[2]
    if predicate.kind == "never" or kind in _CHANGING_NOTHING:
        transform.env_file.ignore(f"{transform.prefix}type", "this transform changes no record")
        transform.ignore_rest("this transform changes no record")
    elif java_class in _FILTER:
        _filter(transform, chain, predicate)
    elif predicate.kind == "tombstone" and not predicate.is_negated:
        raise ValueError("It acts on tombstones alone, which in walferry have the key and topic of their row")
    elif kind == "EventRouter":
        if any(each.verb not in ("route", "skip") for each in chain.steps) and predicate.kind != "topic":
            raise ValueError(
                "A transform before it reshapes the outbox's rows, and walferry reads their columns"
            )
        if any(each.verb == "skip" for each in chain.steps):
            transform.env_file.note(
                "No filter applies to an outbox. Leave tables out with WALFERRY_EXCLUDE_TABLES."
            )
        outbox.choose_tables(transform, chain, predicate)
        outbox.translate(transform, chain)
    elif kind in ("ExtractNewRecordState", "UnwrapFromEnvelope"):
        _check_unwrap(transform, chain, predicate)
        _unwrap(transform, chain)
    elif kind in ("RegexRouter", "ByLogicalTableRouter", "ToLogicalTopicRouter"):
        routers.route(transform, chain, predicate, logical=kind != "RegexRouter")
    elif kind == "PartitionRouting":
        transform.refuse(
            f"type={java_class}",
            "walferry chooses a record's partition by its key alone, so that a row's changes stay in order.",
            "take it out of a copy of the file. Keys will then move to other partitions,"
            " so copy the tables into new topics",
        )
        transform.ignore_rest("it belongs to a transform that was not translated")
    elif (translated := steps.translate(transform, java_class)) is not None:
        _add_steps(transform, chain, predicate, translated)
    else:
        transform.refuse(
            f"type={java_class}",
            "It is a script, custom code, or a transform that walferry has no step for.",
            "take it out of a copy of the file, and write it as a Python function for WALFERRY_TRANSFORMS: "
            "`where module:function` filters rows, and `compute FIELD=module:function` makes a field, "
            "from which `topic from FIELD` can route",
        )
        transform.ignore_rest("it belongs to a transform that was not translated")


def _add_steps(transform: Options, chain: Chain, predicate: Predicate, translated: list[Step]) -> None:
    if chain.only_outbox or (chain.outbox_tables and not predicate.conditions):
        raise ValueError("It would reshape an outbox's events, and walferry only routes those")
    if chain.outbox_tables:
        transform.env_file.note(f"Assumed: {transform.prefix}predicate accepts no event of the outbox.")
    transform.env_file.note(
        "The steps of WALFERRY_TRANSFORMS reshape no heartbeat, message or transaction record."
    )
    for each in map(checked, translated):
        if each.side == "value" and chain.is_enveloped and each.verb in ("drop", "mask", "rename", "cast"):
            each = _on_envelope(transform, each)
            if not each.arguments:
                continue
        # Without an envelope around it, the value is the row, which is what a step acts on unless told.
        is_row = each.side == "value" and not chain.is_enveloped and not chain.may_be_enveloped
        side = "row" if is_row else each.side
        chain.steps.append(replace(each, side=side, conditions=predicate.conditions))
        if each.side == "value" and each.verb in ("extract", "wrap", "flatten"):
            if chain.is_enveloped and predicate.conditions:
                chain.may_be_enveloped = True
            chain.is_enveloped = False


def _on_envelope(transform: Options, given: Step) -> Step:
    """Removes the fields that the envelope lacks from a step.

    Connect looks for fields in the envelope itself, not in `before` and `after`, and ignores missing ones.
    """
    if absent := [name for name in given.names if name not in _ENVELOPE_FIELDS]:
        why = f"It acts on the envelope, which has no field {', '.join(absent)}"
        if given.verb in ("drop", "mask"):
            raise ValueError(f"{why}, so Debezium hides nothing there; column.exclude.list would")
        transform.env_file.note(f"{transform.prefix}type has no effect in Debezium either. {why}.")
    return replace(given, arguments=tuple(each for each in given.arguments if each[0] not in absent))


def _filter(transform: Options, chain: Chain, predicate: Predicate) -> None:
    account_for_unknown(transform, ["predicate", "negate"])
    if predicate.kind == "tombstone" and not predicate.is_negated:
        # Once the old row is gone from its value, a delete is itself a tombstone.
        is_emptied = any(each.verb == "extract" and each.names == ["after"] for each in chain.steps)
        if is_emptied or chain.flat_deletes in ("tombstone", "delete-to-tombstone", "only-tombstone"):
            chain.drops_deletes = True
        chain.drops_tombstones = True
    elif predicate.kind != "topic":
        raise ValueError("It drops every row")
    elif chain.outbox_tables or any(each.verb == "topic from" for each in chain.steps):
        if predicate.is_negated or not patterns.literal_start(predicate.regex).startswith("__debezium"):
            raise ValueError("It judges topics that rows choose, and walferry drops no single event")
        chain.steps.insert(0, Step("skip", conditions=predicate.conditions))
    else:
        chain.steps.append(Step("skip", conditions=predicate.conditions))


def _check_unwrap(transform: Options, chain: Chain, predicate: Predicate) -> None:
    if not chain.is_enveloped or any(
        each.side == "value" or each.verb in ("key from", "topic from") for each in chain.steps
    ):
        raise ValueError("A transform before it reads or reshapes the envelope, and walferry unwraps first")
    if predicate.kind == "topic" and not _accepts_every_table(predicate, chain):
        transform.refuse(
            "predicate",
            "walferry unwraps every table, and this predicate may leave some out.",
            "remove the predicate, or give the tables that keep their envelope a pipeline of their own",
        )
    chain.is_enveloped = False


def _accepts_every_table(predicate: Predicate, chain: Chain) -> bool:
    """Whether the predicate accepts every table's topic. An outbox is never unwrapped, so it is left out."""
    if all(re.fullmatch(r"\w+\.\w+", name) for name in chain.tables):
        topics = [f"{chain.prefix}.{name}" for name in chain.tables]
        tables = (each for each in topics if not re.fullmatch(chain.outbox_regex, each))
        renamed = [chain.rename(topic) for topic in tables]
        return all(predicate.accepts(topic) for topic in renamed if topic)
    if chain.routes or any(each.verb == "route" for each in chain.steps):
        return False
    start, ours = patterns.literal_start(predicate.regex), f"{chain.prefix}."
    if predicate.is_negated:
        return predicate.regex == chain.outbox_regex or not (start.startswith(ours) or ours.startswith(start))
    return ours.startswith(start) and predicate.regex.replace("\\", "") == f"{start}.*"


def _unlisted(options: Options) -> None:
    """Connect runs only the transforms that the option `transforms` lists."""
    for name in options.names():
        kind = options.take(name)
        if name.endswith(".type") and re.search(r"MaskField|ReplaceField|Filter", kind):
            options.refuse(
                f"{name}={kind}",
                "It is not listed in `transforms`, so what it was meant to leave out is being published.",
                "list it in a copy of the file, or remove it to publish what Debezium does",
            )
        else:
            options.env_file.ignore(options.prefix + name, "its transform is not listed in `transforms`")


def _unwrap(transform: Options, chain: Chain) -> None:
    env_file = transform.env_file
    env_file.put("ENVELOPE", "flat")
    if "delete.tombstone.handling.mode" in transform.names():
        chain.flat_deletes = transform.choice("delete.tombstone.handling.mode", *_DELETE_MODES)
        for name in ("delete.handling.mode", "drop.tombstones"):
            transform.ignore(name, "the option's newer name is set too")
    elif {"delete.handling.mode", "drop.tombstones"} & set(transform.names()):
        mode = transform.choice("delete.handling.mode", "drop", "rewrite", "none")
        keeps = not transform.flag("drop.tombstones", default=True)
        with_tombstone = {"drop": "only-tombstone", "rewrite": "rewrite-with-tombstone"}
        if mode == "none":
            chain.flat_deletes = "tombstone"
        else:
            chain.flat_deletes = with_tombstone[mode] if keeps else mode
        env_file.note(
            "Assumed: a Debezium that still reads delete.handling.mode and drop.tombstones. "
            "Recent ones ignore both, and turn each delete into a tombstone."
        )
    else:
        chain.flat_deletes = "tombstone"

    prefixes = set()
    for name, setting in (("add.fields", "FLAT_FIELDS"), ("add.headers", "FLAT_HEADERS")):
        items = [re.sub(r"\s*:\s*", "=", item) for item in transform.items(name)]
        prefix = transform.take(f"{name}.prefix") if f"{name}.prefix" in transform.names() else "__"
        if items:
            prefixes.add(prefix)
        env_file.put_list(setting, items)
        if name == "add.headers":  # a copied row lacks some of the envelope's fields
            added = (re.sub(r".*=", "", item).replace(".", "_") for item in items)
            chain.headers |= {prefix + each: each in ("op", "table", "schema", "db") for each in added}
        try:
            for item in items:
                metadata_field(item)
        except ValueError as error:
            transform.refuse(name, f"{error}.")
    if len(prefixes) > 1:
        transform.refuse("add.headers.prefix", "walferry gives added fields and headers the same prefix.")
    elif prefixes - {"__"}:
        env_file.put("FLAT_PREFIX", prefixes.pop() or "none")
    if column := transform.take("route.by.field"):
        chain.steps.append(Step("topic from", ((column, None),)))
    transform.only("drop.fields.header.name", why="walferry drops no field by a header.")
    transform.ignore("replace.null.with.default", "walferry always publishes a NULL as null")
    transform.under("drop.fields.").ignore_rest("no header names fields to drop")
    account_for_unknown(transform, _UNWRAP_OPTIONS.split())
