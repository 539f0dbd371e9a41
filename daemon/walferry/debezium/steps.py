"""Translates the stock transforms that reshape a key or a value into steps of WALFERRY_TRANSFORMS."""

import re
from collections.abc import Callable, Iterator

from walferry.debezium.options import Options
from walferry.debezium.unhandled_options import account_for_unknown
from walferry.settings.steps import Argument, Step

_CLASS = re.compile(
    r"(?:org\.apache\.kafka\.connect\.transforms\.)?(?:(?P<kind>\w+)\$(?P<side>Key|Value)|(?P<whole>ValueToKey))"
    r"|io\.(?:confluent|aiven\.kafka)\.connect\.transforms\.(?P<topic>ExtractTopic)\$Value"
)
_NO_DEFAULTS = "walferry always publishes a NULL as null"


def translate(transform: Options, java_class: str) -> list[Step] | None:
    """None for a class that is not one of these. Raises ValueError for options that make no step."""
    found = _CLASS.fullmatch(java_class)
    kind = found and (found["kind"] or found["whole"] or found["topic"])
    if not found or kind not in _TRANSFORMS:
        return None
    read, real = _TRANSFORMS[kind]
    verbs = list(read(transform))
    transform.ignore("replace.null.with.default", _NO_DEFAULTS)
    account_for_unknown(transform, [*real.split(), "predicate", "negate"])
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


def _path(transform: Options, text: str) -> list[str]:
    """In the syntax V2, dots lead into nested fields, except between backticks."""
    if transform.choice("field.syntax.version", "v1", "v2") == "v1":
        return [text]
    return [quoted or bare for quoted, bare in re.findall(r"`([^`]*)`|([^.]+)", text)] or [""]


def _extract_field(transform: Options) -> Verbs:
    for name in _path(transform, transform.take("field")):
        yield "extract", _names([name])


def _value_to_key(transform: Options) -> Verbs:
    fields = transform.items("fields")
    if len(_path(transform, ",".join(fields))) > 1:
        raise ValueError("a nested field cannot be a key's field; use message.key.columns")
    yield "key from", _names(fields)


def _hoist_field(transform: Options) -> Verbs:
    yield "wrap", _names([transform.take("field")])


def _replace_field(transform: Options) -> Verbs:
    for verb, name, old_name in (("drop", "exclude", "blacklist"), ("keep", "include", "whitelist")):
        if old_name in transform.names():
            transform.env_file.note(
                f"Assumed: a Connect that still reads {transform.prefix}{old_name}. Kafka 4 ignores it."
            )
        if items := [item.strip() for item in transform.take(name, old_name).split(",") if item.strip()]:
            yield verb, _names(items)
    if renames := transform.items("renames"):
        yield "rename", _pairs(renames)


def _insert_field(transform: Options) -> Verbs:
    """Debezium's records have no partition and no time until Kafka gives them one."""
    if name := transform.take("topic.field"):
        yield "add", [(name.removesuffix("?"), "{topic}")]
    for option, kind in (
        ("partition.field", "int32"),
        ("offset.field", ""),
        ("timestamp.field", "timestamp"),
    ):
        name = transform.take(option)
        if name and (not kind or name.endswith("!")):
            raise ValueError(f"Connect fails on {option}={name} too, since a source has no value for it")
        if name:
            yield "add-null", [(name.removesuffix("?"), kind)]
    text = transform.take("static.value")
    if name := transform.take("static.field"):
        if re.search(r"\{(topic|prefix|schema|table)\}|\$\{", text):
            raise ValueError("static.value has a reference, or a name in braces that walferry would fill in")
        yield "add", [(name.removesuffix("?"), text)]


def _flatten(transform: Options) -> Verbs:
    yield "flatten", _names([transform.take("delimiter")] if "delimiter" in transform.names() else [])


def _cast(transform: Options) -> Verbs:
    yield "cast", _pairs(transform.items("spec"))


def _mask_field(transform: Options) -> Verbs:
    replacement = transform.take("replacement") or None
    yield "mask", [(name, replacement) for name, _ in _names(transform.items("fields"))]


def _set_schema_metadata(transform: Options) -> Verbs:
    given = ((name, transform.take(f"schema.{name}")) for name in ("name", "version"))
    yield "schema", [(name, text) for name, text in given if text]


def _extract_topic(transform: Options) -> Verbs:
    transform.only("field.format", "plain", why="walferry names a topic by a field, not by a JSON path.")
    transform.ignore("skip.missing.or.null", "a row whose field is null keeps its table's topic")
    if not (name := transform.take("field", "field.name")):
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
