"""Registers and fetches the schemas that records need, so that `walferry.records` itself does no I/O."""

import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from walferry.kafka.reading import Message
from walferry.kafka.registry_client import RegistryClient
from walferry.records import Plan
from walferry.records.formats import formats
from walferry.records.formats.confluent import RegistryFormat
from walferry.records.formats.store import (
    HEADER_SIZE,
    Registered,
    SchemaNeeded,
    SchemaStore,
    SubjectSchema,
    schema_id_of,
)
from walferry.settings import RegistrySettings
from walferry.settings.records import REGISTRY_FORMATS, RecordSettings

_FIRST_PROVISIONAL_ID = 2**31  # registries give only smaller ones


@cache
def _lasting_store(_url: str) -> SchemaStore:
    """Ids outlive an attempt. Otherwise a registry with a rate limit would be asked for all of them again."""
    return SchemaStore()


class RegistryReader:
    """Fetches the schemas that records name by their ids. It is all that a consumer needs of the registry."""

    def __init__(
        self, settings: RegistrySettings, schemas: SchemaStore, sleep: Callable[[float], None]
    ) -> None:
        self.schemas = schemas
        self._client = RegistryClient(settings, sleep)

    def fetch_schema(self, data: bytes | None) -> None:
        """Must precede the reading of a key or a value. It asks the registry once for each id."""
        schema_id = schema_id_of(data or b"")
        if schema_id is not None and schema_id not in self.schemas.texts:
            found = self._client.fetch(schema_id) if schema_id < _FIRST_PROVISIONAL_ID else None
            self.schemas.texts.setdefault(schema_id, found)


class Registry(RegistryReader):
    """Registers schemas too. Threads may share it.

    With `read_only`, an unregistered schema gets an id that only we know.
    """

    def __init__(
        self,
        settings: RecordSettings,
        *,
        read_only: bool = False,
        sleep: Callable[[float], None] = time.sleep,
    ) -> None:
        schemas = SchemaStore() if read_only else _lasting_store(settings.schema_registry_url)
        super().__init__(settings, schemas, sleep)
        self._settings, self._read_only = settings, read_only
        self._provisional_ids = itertools.count(_FIRST_PROVISIONAL_ID)
        self._prepared: weakref.WeakSet[Plan] = weakref.WeakSet()
        self._writing = threading.RLock()

    def check(self) -> None:
        """Raises unless the registry answers and accepts our sign-in. Forgets subjects that it has lost."""
        self.schemas.keep_only(self._client.subjects())

    def register(self, plan: Plan) -> None:
        """Must precede the plan's first record. Raises UnpublishableError if a schema is refused."""
        while plan not in self._prepared:
            try:
                plan.prepare()
                self._prepared.add(plan)
            except SchemaNeeded as needed:
                self._register(needed.schema)

    def key_id(self, plan: Plan) -> int | None:
        """The schema id in the plan's keys, if they have one and it is registered. Registers nothing."""
        key_format = formats(self.schemas)[self._settings.key_format]
        if not (isinstance(key_format, RegistryFormat) and plan.key_schema):
            return None
        schema = key_format.key_schema(plan.key_schema, f"{plan.topic}-key", str(plan.table))
        known = self.schemas.get(schema)
        if known and known.id < _FIRST_PROVISIONAL_ID:
            return known.id
        revised = self._revised(schema)
        if (found := self._client.find(revised)) is not None and not known:
            self.schemas.add(schema, Registered(found, revised.text))
        return found

    def register_schemas(self, schemas: Iterable[SubjectSchema]) -> None:
        """For the first events of a topic. Raises UnpublishableError if a schema is refused."""
        for schema in sorted(schemas, key=lambda schema: schema.subject):
            if self.schemas.get(schema) is None:
                self._register(schema)

    def fetch_schemas(self, messages: Sequence[Message]) -> None:
        """Must precede a plan's reading of these records of its topic."""
        sides = (self._settings.key_format, Message.key), (self._settings.format, Message.value)
        for format_name, side in sides:
            if format_name in REGISTRY_FORMATS:
                for framing in {data[:HEADER_SIZE] for data in map(side, messages) if data}:
                    self.fetch_schema(framing)

    def _register(self, schema: SubjectSchema) -> None:
        if schema.revise is None:
            registered = self._identified(schema)
        else:
            with self._writing:  # two tables of one topic must not both revise the same version
                registered = self._identified(self._revised(schema))
        self.schemas.add(schema, registered)

    def _revised(self, schema: SubjectSchema) -> SubjectSchema:
        if schema.revise is None:
            return schema
        return replace(schema, text=schema.revise(self._client.versions(schema.subject, schema.type)))

    def _identified(self, schema: SubjectSchema) -> Registered:
        # Looking first keeps the ids that are in use, and needs no right to write.
        found = self._client.find(schema)
        if found is None:
            with self._writing:  # a registry can fail when it is given two new schemas at once
                found = next(self._provisional_ids) if self._read_only else self._client.add(schema)
        return Registered(found, schema.text)
