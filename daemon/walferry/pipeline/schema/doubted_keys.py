"""Remedies for the cases in which only the stream shows that a table's key cannot be trusted. No I/O."""

from walferry.pipeline.schema.remedies import publishes
from walferry.pipeline.table_store import CarriedTable
from walferry.protocol import Relation
from walferry.settings import Settings
from walferry.state.transitions import Remedy


def after_deletes(table: CarriedTable, settings: Settings) -> Remedy | None:
    """The remedy for a delete, or a change of key, in a table where two rows may share a key."""
    if not table.plan.key_may_repeat:
        return None
    return _compare(table, settings, "a key was deleted that another row may still have")


def after_relation(table: CarriedTable, relation: Relation, settings: Settings) -> Remedy | None:
    """The remedy if `relation` is a partition of `table` whose deletes do not carry the key.

    Before a partition's changes, the stream describes their root and then the partition, with the replica
    identity that it had then. So `table` is the one that the previous Relation message was about. The
    catalog may not have shown that identity, or even that partition.
    """
    identity = {column.name for column in relation.columns if column.is_key}
    names = {column.name for column in relation.columns}
    is_partition = table.could_be_root_of(relation.oid) and names >= set(table.plan.key)
    if not is_partition or not identity or identity.issuperset(table.plan.key):
        return None
    name = f"{relation.namespace}.{relation.name}"
    return _compare(table, settings, f"the deletes of partition {name} did not carry the key")


def _compare(table: CarriedTable, settings: Settings, why: str) -> Remedy | None:
    if table.plan.incomparable or not publishes(table, "delete", settings):
        return None  # the topic is not meant to equal the table
    return Remedy(why, stale=True) if settings.snapshot == "never" else Remedy(why, compare=True, sweep=True)
