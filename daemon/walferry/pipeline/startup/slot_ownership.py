"""Whether a slot that no checkpoint of ours describes may be read.

Reading a slot uses up its changes, and a pipeline that has lost its checkpoint no longer knows what it hid.
So such a slot is ours in only two cases: a note says that we made it, or we are to succeed Debezium and have
seen it reading the slot. In any other case a person decides, with `walferry adopt` or `walferry reset`.
"""

from collections.abc import Collection
from typing import Literal

from walferry.errors import GapError
from walferry.fixes import RESET_COMMAND, Command, Fix
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.continuity import origin_of
from walferry.replication import Slot
from walferry.state.checkpoint import SourceIdentity
from walferry.state.notes import Note

FORGOTTEN = (
    "If this pipeline has run before, it has forgotten how far it published, which tables were paused or"
    " unfinished, and which columns it hid under earlier names or in copied tables. Only the columns that the"
    " privacy settings match today stay hidden."
)


def noted_name(origin: SourceIdentity) -> str:
    """How a note names the slot."""
    return f"{origin.system_id}/{origin.database_oid}/{origin.slot}"


def reader_of(servers: Servers, slot: Slot) -> Literal["nobody", "walferry", "other"]:
    query = "SELECT application_name FROM pg_stat_activity WHERE pid = %s"
    if (row := servers.sql.execute(query, [slot.active_pid]).fetchone()) is None:
        return "nobody"
    return "walferry" if row[0].startswith("walferry:") else "other"


def is_read_by_debezium(servers: Servers, slot: Slot) -> bool:
    """The settings say that the slot is Debezium's, so any reader but a walferry is taken to be that."""
    return servers.settings.compat == "debezium" and reader_of(servers, slot) == "other"


def check_not_a_neighbours(servers: Servers) -> None:
    if owner := servers.neighbours.owner_of_slot(origin_of(servers)):
        raise GapError(
            f"slot {servers.settings.slot} belongs to pipeline {owner}",
            why="That pipeline would lose the changes that this one took.",
            fix="correct WALFERRY_NAME, or give this pipeline a WALFERRY_SLOT of its own."
            f" To hand the slot over, run `walferry drop --yes --keep-slot` with the settings of {owner}",
            reason="no_checkpoint",
        )


def check_may_take(servers: Servers, slot: Slot, keys: Collection[str], *, succeeds_debezium: bool) -> None:
    """For a pipeline with no checkpoint. `keys` are those that its state topic holds."""
    check_not_a_neighbours(servers)
    if succeeds_debezium or noted_name(origin_of(servers)) in Note.SLOT.names(keys):
        return
    raise GapError(
        f"slot {slot.name} exists, and pipeline {servers.settings.name} has no checkpoint for it",
        why=f"Another program may need the slot's changes. {FORGOTTEN}",
        fix=Fix(
            "if the slot is another program's, correct WALFERRY_SLOT or WALFERRY_KAFKA_BOOTSTRAP_SERVERS."
            " Otherwise check the privacy settings, and run ",
            Command("walferry adopt --yes"),
            " to go on from the slot's position, or ",
            RESET_COMMAND,
            " to replace the slot",
        ),
        reason="no_checkpoint",
    )
