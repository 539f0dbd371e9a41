"""A cache of the schema registry's contents. `walferry.kafka.registry` does the I/O, and fills it.

Nothing here waits for the registry. If a table's schema has no id yet, its plan raises SchemaNeeded before it
writes any record. An event whose schema has no id is written as an Unregistered, and is written again once a
worker has registered that schema.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

SchemaType = Literal["AVRO", "PROTOBUF"]

HEADER_SIZE = 5


def header(schema_id: int) -> bytes:
    """In Confluent's wire format, a key or a value starts with a zero and its schema's id in four bytes."""
    return b"\0" + schema_id.to_bytes(4)


def schema_id_of(data: bytes) -> int | None:
    return int.from_bytes(data[1:HEADER_SIZE]) if len(data) >= HEADER_SIZE and data[0] == 0 else None


@dataclass(frozen=True)
class SubjectSchema:
    """A schema that a subject must hold."""

    subject: str
    type: SchemaType
    text: str
    owner: str  # the table, or the topic of events, that an error names
    revise: Callable[[Iterator[str]], str] | None = None
    """Gives the text to register in place of `text`, from the subject's versions, newest first."""

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.text.encode()).digest()


class Registered(NamedTuple):
    """A schema as the registry holds it."""

    id: int
    text: str


class SchemaNeeded(Exception):
    """A template cannot be built until this schema has an id."""

    def __init__(self, schema: SubjectSchema) -> None:
        super().__init__(f"the schema of {schema.owner} has not been registered under {schema.subject}")
        self.schema = schema


@dataclass(frozen=True, eq=False)
class Unregistered:
    """Stands for an event's key or value until its id is known. It is not bytes, so it cannot be sent."""

    schema: SubjectSchema
    body: bytes

    def __len__(self) -> int:
        return HEADER_SIZE + len(self.body)


def unregistered(records: Iterable[tuple[str, object, object, object]]) -> frozenset[SubjectSchema]:
    """The schemas that must be registered before these records can be written."""
    return frozenset(
        data.schema for _, key, value, _ in records for data in (key, value) if isinstance(data, Unregistered)
    )


class SchemaStore:
    """The known schemas, by subject and by id. Threads may share it."""

    def __init__(self) -> None:
        self.texts: dict[int, str | None] = {}
        """The schemas by id, with None for an id that the registry does not have."""
        self._subjects: dict[str, dict[bytes, Registered]] = {}

    def get(self, schema: SubjectSchema) -> Registered | None:
        return self._subjects.get(schema.subject, {}).get(schema.digest)

    def add(self, schema: SubjectSchema, registered: Registered) -> None:
        self.texts[registered.id] = registered.text
        self._subjects.setdefault(schema.subject, {})[schema.digest] = registered

    def keep_only(self, subjects: set[str]) -> None:
        """Forgets the ids of the other subjects, so that they are registered again."""
        self._subjects = {name: known for name, known in self._subjects.copy().items() if name in subjects}
