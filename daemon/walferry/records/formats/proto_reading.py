"""Reads Protobuf messages as the plain dicts, lists and scalars that the other formats give."""

from typing import Any

from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from walferry.records.formats.proto_file import WRAPPER, ProtoFile


class MessageReader:
    """Reads the first message of one .proto file."""

    def __init__(self, file: ProtoFile) -> None:
        self._root = file.root
        self._fields = {
            name: {
                each.number: (field, each.type if each.type in file.messages else "", each.repeated)
                for field, each in message.fields.items()
            }
            for name, message in file.messages.items()
        }
        self._empty = {name: _empty(file, name) for name in file.messages}
        pool = DescriptorPool()
        try:
            pool.Add(_descriptor(file))
            self._class = GetMessageClass(pool.FindMessageTypeByName(file.root))
        except TypeError as error:
            raise ValueError("the record's Protobuf schema is not valid") from error

    def read(self, data: bytes) -> Any:
        try:
            fields = self._plain(self._class.FromString(data), self._root)
        except DecodeError as error:
            raise ValueError("the record does not fit its Protobuf schema") from error
        return fields.get("value") if self._root == WRAPPER else fields

    def _plain(self, message: Any, name: str) -> Any:
        known, plain = self._fields[name], self._empty[name].copy()
        for descriptor, value in message.ListFields():
            field, kind, repeated = known[descriptor.number]
            if repeated:
                return _collection(
                    field, [self._plain(each, kind) for each in value] if kind else list(value)
                )
            plain[field] = self._plain(value, kind) if kind else value
        return plain


def _empty(file: ProtoFile, name: str) -> Any:
    """What a message with none of its fields stands for."""
    fields = file.messages[name].fields
    repeated = [field for field, each in fields.items() if each.repeated]
    return _collection(repeated[0], []) if repeated else dict.fromkeys(fields)


def _collection(field: str, elements: list[Any]) -> Any:
    try:
        if field == "entries":
            return {entry["key"]: entry["value"] for entry in elements}
        return [item["value"] for item in elements] if field == "items" else elements
    except (KeyError, TypeError):
        raise ValueError("the record's schema has a repeated field that walferry does not write") from None


def _descriptor(file: ProtoFile) -> FileDescriptorProto:
    """The file as a proto2 descriptor. The bytes are the same, and optional fields need no oneof there."""
    described = FileDescriptorProto(name="record.proto", syntax="proto2")
    for name, message in file.messages.items():
        fields = described.message_type.add(name=name).field
        for kind, number, repeated in message.fields.values():
            label = FieldDescriptorProto.LABEL_REPEATED if repeated else FieldDescriptorProto.LABEL_OPTIONAL
            added = fields.add(name=f"field{number}", number=number, label=label)
            if kind in file.messages:
                added.type, added.type_name = FieldDescriptorProto.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    return described
