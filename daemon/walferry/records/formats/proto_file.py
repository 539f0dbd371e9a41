"""Builds, prints and parses .proto files, in the subset of proto3 that walferry writes.

Every field is `optional`, so that a null, which is left out, differs from a zero or an empty string. A
repeated field can neither be absent nor hold a null. So an array, a map, and an element that may be null each
get a message of their own.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from walferry.records.formats.schemas import Schema, avro_name

SCALARS = {
    "boolean": "bool",
    "int16": "int32",
    **{name: name for name in ("int32", "int64", "float", "double", "string", "bytes")},
}
WRAPPER = "Wrapper"
"""The name of the message that holds a key or a value which is a single column."""

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_HEAD = re.compile(r'\s*syntax\s*=\s*"proto3"\s*;\s*(?:package\s+([\w.]+)\s*;)?')
_JAVA_PACKAGE = re.compile(r'\s*option\s+java_package\s*=\s*"([\w.]+)"\s*;')
_JAVA_WORDS = re.compile(
    "_|abstract|assert|boolean|break|byte|case|catch|char|class|const|continue|default|do|double|else|enum"
    "|extends|false|final|finally|float|for|goto|if|implements|import|instanceof|int|interface|long|native"
    "|new|null|package|private|protected|public|return|short|static|strictfp|super|switch|synchronized|this"
    "|throw|throws|transient|true|try|void|volatile|while"
)
_MESSAGE = re.compile(r"\s*message\s+(\w+)\s*\{([^{}]*)\}")
_FIELD = re.compile(r"(optional|repeated)\s+([\w.]+)\s+(\w+)\s*=\s*(\d+)")
_RESERVED = re.compile(r"reserved\s+(\d+(?:\s*,\s*\d+)*)")
_FOREIGN = "the record's schema is not one of walferry's Protobuf schemas"


class ProtoField(NamedTuple):
    """One field of a message."""

    type: str
    number: int
    repeated: bool = False


@dataclass(frozen=True, slots=True)
class ProtoMessage:
    """One message of a .proto file, with its fields by name."""

    fields: Mapping[str, ProtoField]
    reserved: frozenset[int] = frozenset()  # the numbers of fields that are gone
    attnums: Mapping[str, int] | None = field(default=None, compare=False)
    """Each field's column number, or 0. None for a message whose numbers are the same in every table."""


@dataclass(frozen=True, slots=True)
class ProtoFile:
    """A .proto file. `str` gives its text."""

    package: str
    messages: Mapping[str, ProtoMessage]  # the first is the record's own
    java_package: str = ""

    @property
    def root(self) -> str:
        return next(iter(self.messages))

    def __str__(self) -> str:
        lines = ['syntax = "proto3";', *([f"package {self.package};"] if self.package else [])]
        if self.java_package:
            lines.append(f'option java_package = "{self.java_package}";')
        for name, message in self.messages.items():
            lines += ["", f"message {name} {{"]
            lines += [f"  reserved {number};" for number in sorted(message.reserved)]
            for field_name, each in message.fields.items():
                label = "repeated" if each.repeated else "optional"
                lines.append(f"  {label} {each.type} {field_name} = {each.number};")
            lines.append("}")
        return "\n".join([*lines, ""])


def parse(text: str) -> ProtoFile:
    """Reads what `str` wrote, however a registry has laid it out. Raises ValueError for anything else."""
    text = _COMMENT.sub(" ", text).rstrip()
    head = _HEAD.match(text)
    if head is None:
        raise ValueError(_FOREIGN)
    option = _JAVA_PACKAGE.match(text, head.end())
    messages, position = {}, (option or head).end()
    while match := _MESSAGE.match(text, position):
        messages[match[1]], position = _parse_message(match[2]), match.end()
    types = {each.type for message in messages.values() for each in message.fields.values()}
    if position < len(text) or not messages or not types <= {*SCALARS.values(), *messages}:
        raise ValueError(_FOREIGN)
    return ProtoFile(head[1] or "", messages, option[1] if option else "")


def java_package(package: str) -> str:
    """One for a package that has a reserved word of Java in it, such as `public`. Any other needs none."""
    legal = ".".join(f"{part}_" if _JAVA_WORDS.fullmatch(part) else part for part in package.split("."))
    return "" if legal == package else legal


def _parse_message(body: str) -> ProtoMessage:
    fields: dict[str, ProtoField] = {}
    reserved: set[int] = set()
    for statement in filter(None, map(str.strip, body.split(";"))):
        if match := _FIELD.fullmatch(statement):
            fields[match[3]] = ProtoField(match[2].rpartition(".")[2], int(match[4]), match[1] == "repeated")
        elif match := _RESERVED.fullmatch(statement):
            reserved.update(map(int, match[1].split(",")))
        else:
            raise ValueError(_FOREIGN)
    return ProtoMessage(fields, frozenset(reserved))


def is_cell(schema: Schema) -> bool:
    """Whether this describes one column's value, as opposed to a row or what surrounds one."""
    return schema.type != "struct" or schema.number > 0 or schema.name.startswith("io.debezium.data.")


def proto_file(schema: Schema) -> ProtoFile:
    """The file for a schema, with each message's fields numbered by position."""
    if is_cell(schema):
        builder = _Builder(WRAPPER)
        return ProtoFile("", builder.around(builder.message({"value": schema}, fixed=True)))
    package, _, name = ".".join(map(avro_name, schema.name.split("."))).rpartition(".")
    builder = _Builder(f"{name}_" if name == WRAPPER else name)
    return ProtoFile(package, builder.around(builder.message(schema.fields, fixed=False)))


class _Builder:
    """Collects the messages that a schema needs, and gives each a name of its own."""

    def __init__(self, root: str) -> None:
        self._root = root
        # A table's key and value are two files of one package, which a consumer compiles together.
        self._prefix = root if root == "Key" else ""
        self._messages: dict[str, ProtoMessage] = {}

    def around(self, root: ProtoMessage) -> dict[str, ProtoMessage]:
        return {self._root: root, **self._messages}

    def message(self, fields: Mapping[str, Schema], *, fixed: bool) -> ProtoMessage:
        numbered = enumerate(fields.items(), 1)
        return ProtoMessage(
            {avro_name(name): ProtoField(self._type(each), number) for number, (name, each) in numbered},
            attnums=None if fixed else {avro_name(name): each.number for name, each in fields.items()},
        )

    def _type(self, schema: Schema) -> str:
        if schema.type in SCALARS:
            return SCALARS[schema.type]
        if schema.type == "struct":
            name = avro_name(schema.name.rpartition(".")[2])
            return self._define(_capitalized(name), self.message(schema.fields, fixed=is_cell(schema)))
        name = "".join(_capitalized(self._type(each).removeprefix(self._prefix)) for each in schema.members)
        if schema.type == "map":
            pair = self.message(dict(zip(("key", "value"), schema.members, strict=True)), fixed=True)
            return self._define(f"{name}Map", _repeated("entries", self._define(f"{name}Entry", pair)))
        [element] = schema.members
        if not element.optional:
            return self._define(f"{name}Values", _repeated("values", self._type(element)))
        item = self._define(f"{name}Item", self.message({"value": element}, fixed=True))
        return self._define(f"{name}List", _repeated("items", item))

    def _define(self, name: str, message: ProtoMessage) -> str:
        name = self._prefix + name
        while name == self._root or self._messages.setdefault(name, message) != message:
            name += "_"
        return name


def _repeated(name: str, kind: str) -> ProtoMessage:
    return ProtoMessage({name: ProtoField(kind, 1, repeated=True)})


def _capitalized(name: str) -> str:
    return name[:1].upper() + name[1:]
