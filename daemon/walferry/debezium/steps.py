"""Translates the stock transforms that reshape a key or a value into steps of WALFERRY_TRANSFORMS."""

import re
from collections.abc import Callable, Iterator

from walferry.debezium import unknown_options as strays
from walferry.debezium.sheet import Options
from walferry.settings.steps import Argument, Step

_CLASS = re.compile(
    r"(?:org\.apache\.kafka\.connect\.transforms\.)?(?:(?P<kind>\w+)\$(?P<side>Key|Value)|(?P<whole>ValueToKey))"
    r"|io\.(?:confluent|aiven\.kafka)\.connect\.transforms\.(?P<topic>ExtractTopic)\$Value"
)
_NO_DEFAULTS = "walferry always publishes a NULL as null"


def translate(step: Options, java_class: str) -> list[Step] | None:
    """None for a class that is not one of these. Raises ValueError for options that make no step."""
    found = _CLASS.fullmatch(java_class)
    kind = found and (found["kind"] or found["whole"] or found["topic"])
    if not found or kind not in _TRANSFORMS:
        return None
    read, real = _TRANSFORMS[kind]
    verbs = list(read(step))
    step.ignore("replace.null.with.default", _NO_DEFAULTS)
    strays.account_for(step, step.names(), [*real.split(), "predicate", "negate"])
    if not found["side"]:
        return [Step(verb, tuple(arguments)) for verb, arguments in verbs]
    return [
        Step(verb, tuple(arguments), "key" if found["side"] == "Key" else "value")
        for verb, arguments in verbs
    ]


Verbs = Iterator[tuple[str, list[Argument]]]


def _names(items: list[str]) -> list[Argument]:
    return [(item, None) for item in dict.fromkeys(items)]


def _pairs(items: list[str]) -> list[Argument]:
    parts = (item.partition(":") for item in items)
    return [(name.strip(), text.strip() if colon else None) for name, colon, text in parts]


def _path(step: Options, text: str) -> list[str]:
    """In the syntax V2, dots lead into nested fields, except between backticks."""
    if step.choice("field.syntax.version", "v1", "v2") == "v1":
        return [text]
    return [quoted or bare for quoted, bare in re.findall(r"`([^`]*)`|([^.]+)", text)] or [""]


def _extract_field(step: Options) -> Verbs:
    for name in _path(step, step.take("field")):
        yield "extract", _names([name])


def _value_to_key(step: Options) -> Verbs:
    fields = step.items("fields")
    if len(_path(step, ",".join(fields))) > 1:
        raise ValueError("a nested field cannot be a key's field; use message.key.columns")
    yield "key from", _names(fields)


def _hoist_field(step: Options) -> Verbs:
    yield "wrap", _names([step.take("field")])


def _replace_field(step: Options) -> Verbs:
    for verb, name, old_name in (("drop", "exclude", "blacklist"), ("keep", "include", "whitelist")):
        if old_name in step.names():
            step.sheet.note(
                f"Assumed: a Connect that still reads {step.prefix}{old_name}. Kafka 4 ignores it."
            )
        if items := [item.strip() for item in step.take(name, old_name).split(",") if item.strip()]:
            yield verb, _names(items)
    if renames := step.items("renames"):
        yield "rename", _pairs(renames)


def _insert_field(step: Options) -> Verbs:
    """Debezium's records have no partition and no time until Kafka gives them one."""
    if name := step.take("topic.field"):
        yield "add", [(name.removesuffix("?"), "{topic}")]
    for option, kind in (
        ("partition.field", "int32"),
        ("offset.field", ""),
        ("timestamp.field", "timestamp"),
    ):
        if (name := step.take(option)) and (not kind or name.endswith("!")):
            raise ValueError(f"Connect fails on {option}={name} too, since a source has no value for it")
        if name:
            yield "add-null", [(name.removesuffix("?"), kind)]
    text = step.take("static.value")
    if name := step.take("static.field"):
        if re.search(r"\{(topic|prefix|schema|table)\}|\$\{", text):
            raise ValueError("static.value has a reference, or a name in braces that walferry would fill in")
        yield "add", [(name.removesuffix("?"), text)]


def _flatten(step: Options) -> Verbs:
    yield "flatten", _names([step.take("delimiter")] if "delimiter" in step.names() else [])


def _cast(step: Options) -> Verbs:
    yield "cast", _pairs(step.items("spec"))


def _mask_field(step: Options) -> Verbs:
    replacement = step.take("replacement") or None
    yield "mask", [(name, replacement) for name, _ in _names(step.items("fields"))]


def _set_schema_metadata(step: Options) -> Verbs:
    given = ((name, step.take(f"schema.{name}")) for name in ("name", "version"))
    yield "schema", [(name, text) for name, text in given if text]


def _extract_topic(step: Options) -> Verbs:
    step.only("field.format", "plain", why="walferry names a topic by a field, not by a JSON path.")
    step.ignore("skip.missing.or.null", "a row whose field is null keeps its table's topic")
    if not (name := step.take("field", "field.name")):
        raise ValueError("it needs the field that names the topic")
    yield "topic from", _names([name])


_TRANSFORMS: dict[str, tuple[Callable[[Options], Verbs], str]] = {
    "ExtractField": (_extract_field, "field field.syntax.version"),
    "ValueToKey": (_value_to_key, "fields field.syntax.version"),
    "HoistField": (_hoist_field, "field"),
    "ReplaceField": (_replace_field, "exclude include blacklist whitelist renames"),
    "InsertField": (_insert_field, "topic.field partition.field timestamp.field static.field static.value"),
    "Flatten": (_flatten, "delimiter"),
    "Cast": (_cast, "spec"),
    "MaskField": (_mask_field, "fields replacement"),
    "SetSchemaMetadata": (_set_schema_metadata, "schema.name schema.version"),
    "ExtractTopic": (_extract_topic, "field skip.missing.or.null"),
}
