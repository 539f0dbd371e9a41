"""Joins the checkpoints of several pipelines of one database into one. No I/O.

They share the database's LSNs, so a transaction is complete once every checkpoint has passed it, and a merge
of all their topics is in commit order. That needs one epoch, too. A pipeline that an earlier release began
has an epoch of its own, so the consumer reads the database's epoch in its place, and notes that in the place.
"""

from collections.abc import Mapping
from dataclasses import replace

from walferry.consumer.place import EpochAlias
from walferry.consumer.progress import CheckpointSummary, TableSummary
from walferry.errors import SetupError

_SEPARATELY = "read each by itself; to mirror them into one target, run a mirror for each under --rename"


def check_one_database(parts: Mapping[str, CheckpointSummary]) -> None:
    (name, first), *others = parts.items()
    for other_name, other in others:
        one, two = first.source, other.source
        if (one.system_id, one.database_oid) != (two.system_id, two.database_oid):
            servers = "" if one.system_id == two.system_id else " of another server"
            raise SetupError(
                f"the pipeline {name} reads database {one.database}, and {other_name} reads "
                f"{two.database}{servers}",
                why="Only the transactions of one database have a common order.",
                fix=_SEPARATELY,
            )


def needed_aliases(parts: Mapping[str, CheckpointSummary]) -> list[EpochAlias]:
    """An epoch of an earlier release is below the database's. A pipeline that is read alone keeps it."""
    if len(parts) == 1:
        return []
    return [
        EpochAlias(name, part.epoch, part.database_epoch)
        for name, part in parts.items()
        if part.epoch < part.database_epoch
    ]


def join(checkpoints: Mapping[str, CheckpointSummary], epochs: Mapping[int, int]) -> CheckpointSummary:
    """The checkpoint of one pipeline that would carry all their tables, and be as far as the slowest."""
    parts = {
        name: replace(part, epoch=epochs.get(part.epoch, part.epoch)) for name, part in checkpoints.items()
    }
    first, *others = parts.values()
    if not others:
        return first
    _check_one_history(parts)
    slowest = min(parts.values(), key=lambda part: (part.epoch, part.lsn))
    # Another pipeline's transaction may follow a migration of this one's tables, so every look counts.
    looked_lsn = min(part.looked_lsn for part in parts.values())
    owners, doubled = _owners(parts)
    return CheckpointSummary(
        first.source,
        slowest.epoch,
        slowest.lsn,
        first.schema_topic,
        min(part.headers_from for part in parts.values()),
        {oid: parts[name].tables[oid] for oid, name in owners.items()},
        {topic: layout for part in parts.values() for topic, layout in part.layouts.items()},
        checked_lsn=looked_lsn if looked_lsn < slowest.lsn or slowest.checked_lsn is not None else None,
        is_dropped=any(part.is_dropped for part in parts.values()),
        parts=parts,
        owners=owners,
        doubled=doubled,
    )


def _check_one_history(parts: Mapping[str, CheckpointSummary]) -> None:
    """Pipelines on different timelines pass: the one that is behind is about to follow the failover."""
    seen: dict[int, str] = {}
    for name, part in parts.items():
        other = seen.setdefault(part.database_epoch, name)
        if parts[other].epoch != part.epoch:
            raise SetupError(
                f"the positions of the pipelines {other} and {name} cannot be compared",
                why="Only one of them was reset after the database was restored to an earlier position.",
                fix=f"reset the other too, if it is older than the restore; otherwise {_SEPARATELY}",
            )


def _owners(parts: Mapping[str, CheckpointSummary]) -> tuple[dict[int, str], dict[int, tuple[str, str]]]:
    """Each table's pipeline, and the tables that two of them publish to different topics.

    While a table moves, both pipelines list it. The one that has its topic still publishes it.
    """
    owners: dict[int, str] = {}
    doubled: dict[int, tuple[str, str]] = {}
    for name, part in parts.items():
        for oid, table in part.tables.items():
            other = owners.setdefault(oid, name)
            if parts[other].tables[oid].topic != table.topic:
                doubled[oid] = other, name
            elif _has_topic(part, table):
                owners[oid] = name
    return owners, doubled


def _has_topic(part: CheckpointSummary, table: TableSummary) -> bool:
    return table.topic in part.layouts
