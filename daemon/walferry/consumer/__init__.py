"""Reads a pipeline's topics as whole source transactions, in commit order. See docs/consumers.md.

The modules, in the order in which a record passes through them:

- `pipelines` joins the checkpoints of several pipelines into one.
- `subscription` decides which topics to read, and how far it is safe to read them.
- `merge` sorts the records of all partitions into commit order.
- `sequencer` cuts that sequence into transactions.
- `dispatch` and `rows` turn records into events, using the table definitions from `definitions`.
- `consistency` decides whether a table, as delivered, is as the source's was.
- `client` is the public `Consumer`, and `async_client` runs one on a thread for asyncio.

They share these terms:

- An *order* is the start of a record's header: its epoch, commit LSN and ordinal. Comparing two orders as
  bytes compares their positions in the stream. See `walferry.records.header`.
- A *definition* describes a table's columns, key and topic at one time. Its *version* is a digest of it,
  which each record's header names.
- A *refresh* reads the pipeline's checkpoint. It gives the *horizon*, up to which records can be delivered.
- The *place* is the consumer's own position, which the program stores so that it can resume.
- A *run* is a group of copied rows or sweep deletes, which belong to no source transaction.
"""

from walferry.consumer.async_client import AsyncConsumer, AsyncTransaction, AsyncTransactionBatch
from walferry.consumer.client import Consumer
from walferry.consumer.events import (
    Change,
    Event,
    Rebuild,
    SchemaChange,
    Stopped,
    Transaction,
    TransactionBatch,
    Truncation,
)
from walferry.consumer.progress import ConsumerProgress, SourceDatabase
from walferry.consumer.tables import ColumnSchema, ColumnType, TableSchema
from walferry.errors import OutageError, SetupError, WalferryError
from walferry.records.reading.values import UNAVAILABLE, BoundedList, Interval, PgText

__all__ = [
    "UNAVAILABLE",
    "AsyncConsumer",
    "AsyncTransaction",
    "AsyncTransactionBatch",
    "BoundedList",
    "Change",
    "ColumnSchema",
    "ColumnType",
    "Consumer",
    "ConsumerProgress",
    "Event",
    "Interval",
    "OutageError",
    "PgText",
    "Rebuild",
    "SchemaChange",
    "SetupError",
    "SourceDatabase",
    "Stopped",
    "TableSchema",
    "Transaction",
    "TransactionBatch",
    "Truncation",
    "WalferryError",
]
