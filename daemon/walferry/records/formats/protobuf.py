"""The Protobuf format. The kernel writes and hashes it, and Google's library reads it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from walferry.records._kernel import Dialect, Template, WireType
from walferry.records.formats import proto_numbers
from walferry.records.formats.confluent import BodyReader, RegistryFormat
from walferry.records.formats.proto_file import WRAPPER, ProtoFile, is_cell, java_package, parse, proto_file
from walferry.records.formats.schemas import Schema, avro_name
from walferry.records.formats.serializing import template
from walferry.records.formats.store import SubjectSchema

_FIRST_MESSAGE = b"\0"  # after the schema's id, Confluent's framing says which of its messages follows
_DEEPEST = 16  # messages within messages; ours nest less than half as deep, and none holds itself


class Protobuf(RegistryFormat):
    """Protobuf's binary encoding, with one proto3 file for each subject."""

    dialect = Dialect.PROTOBUF
    schema_type = "PROTOBUF"
    naming_rule = "Protobuf's names have only letters, digits and underscores, and must differ in camel case."

    def _clash_name(self, name: str) -> str:
        return re.sub("_+(.?)", lambda match: match[1].upper(), self.field_name(name))

    def describe(self, schema: Schema) -> str:
        return str(proto_file(schema))

    def _subject_schema(self, schema: Schema, subject: str, owner: str) -> SubjectSchema:
        unnumbered = proto_file(schema)
        # A key's fields are numbered in their order, so that its bytes depend on nothing but its columns.
        if subject.endswith("-key"):
            return self.key_schema(str(unnumbered), subject, owner)
        text = str(proto_numbers.first_version(unnumbered))
        return SubjectSchema(
            subject, self.schema_type, text, owner, partial(proto_numbers.revised, unnumbered)
        )

    def key_schema(self, text: str, subject: str, owner: str) -> SubjectSchema:
        file = parse(text)
        revise = partial(proto_numbers.revised_key, file) if java_package(file.package) else None
        return SubjectSchema(subject, self.schema_type, text, owner, revise)

    def _template(self, schema: Schema, value: object, text: str, before: bytes) -> Template:
        if is_cell(schema):
            schema, value = Schema("struct", fields={"value": schema}), {"value": value}
        file = parse(text)
        return template(_with_numbers(schema, file, file.root), value, self.dialect, before + _FIRST_MESSAGE)

    def _reader(self, text: str, *, envelope: bool) -> BodyReader:
        # The daemon seldom reads, and should start quickly.
        from walferry.records.formats.proto_reading import MessageReader

        reader = MessageReader(_only_rows(parse(text)) if envelope else parse(text))

        def read(body: bytes) -> object:
            if not body.startswith(_FIRST_MESSAGE):
                raise ValueError("the record is not the first message of its Protobuf schema")
            return reader.read(body[len(_FIRST_MESSAGE) :])

        return read

    def _wire_type(self, text: str) -> WireType:
        file = parse(text)
        kind = "wrapper" if file.root == WRAPPER else "first message"
        return WireType(self.dialect, kind, _wire_fields(file, file.root, _DEEPEST))


def _wire_fields(file: ProtoFile, message: str, depth: int) -> Iterator[WireType]:
    if not depth:
        raise ValueError("the record's Protobuf messages are nested too deeply")
    for name, (kind, number, _) in file.messages[message].fields.items():
        if kind in file.messages:
            parts = _wire_fields(file, kind, depth - 1)
            yield WireType(Dialect.PROTOBUF, "message", parts, name=name, number=number)
        else:
            yield WireType(Dialect.PROTOBUF, kind, name=name, number=number)


def _with_numbers(struct: Schema, file: ProtoFile, message: str) -> Schema:
    """The struct with each field's registered number in place of its attnum."""
    fields = {}
    for name, schema in struct.fields.items():
        kind, number, _ = file.messages[message].fields[avro_name(name)]
        fields[name] = replace(
            schema if is_cell(schema) else _with_numbers(schema, file, kind), number=number
        )
    return replace(struct, fields=fields)


def _only_rows(file: ProtoFile) -> ProtoFile:
    root = file.messages[file.root]
    if list(root.fields)[:2] != ["before", "after"]:
        raise ValueError("the record is no envelope")
    rows = replace(root, fields={name: root.fields[name] for name in ("before", "after")})
    return replace(file, messages={**file.messages, file.root: rows})
