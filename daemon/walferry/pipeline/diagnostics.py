"""What is wrong with a pipeline, as its checkpoint and topics show. `status` and `doctor` both say it."""

from collections.abc import Iterator

from walferry.errors import Advice, WalferryError
from walferry.health.facts import SlotFacts
from walferry.health.result import STATES_NEEDING_ATTENTION
from walferry.pipeline.schema.catalog_follower import lost_topic_error
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.continuity import changed_topics
from walferry.postgres import server
from walferry.replication import Slot
from walferry.state import transitions
from walferry.state.checkpoint import Checkpoint
from walferry.state.status import error_of, is_shown, status_of
from walferry.state.table_state import Fault, TableState


def table_states(servers: Servers, checkpoint: Checkpoint) -> list[TableState]:
    """A table whose topic has changed counts as paused, even if no daemon has noticed yet."""
    lost = changed_topics(servers.topics, checkpoint.topics, servers.watchdog)
    pipeline_state = checkpoint.pipeline_state
    states = []
    for state in filter(is_shown, checkpoint.tables.values()):
        if what := lost.get(state.definition.topic or ""):
            fault = Fault.of(lost_topic_error(what, state.name))
            states.append(
                transitions.paused(state, "fault", pipeline_state.position, pipeline_state.floor, fault)
            )
        else:
            states.append(state)
    return sorted(states, key=lambda state: state.name)


def slot_facts(slot: Slot | None) -> SlotFacts | None:
    if slot is None:
        return None
    is_invalidated = bool(slot.invalidation_reason)
    return SlotFacts(slot.confirmed_flush_lsn, slot.restart_lsn, slot.safe_wal_size, is_invalidated)


def blocker(checkpoint: Checkpoint) -> WalferryError | None:
    """What stopped every table when a daemon last ran."""
    pipeline_state = checkpoint.pipeline_state
    return pipeline_state.blocked.error(pipeline_state.blocked_table) if pipeline_state.blocked else None


def stored_problems(servers: Servers, checkpoint: Checkpoint) -> Iterator[WalferryError]:
    """The faults and the pauses that the checkpoint records, as findings for `doctor`."""
    if error := blocker(checkpoint):
        yield error
    for state in table_states(servers, checkpoint):
        status, holding = status_of(state), ""
        if status.paused_lsn:
            held = max(0, server.wal_end(servers.sql) - status.paused_lsn)
            holding = f"Table {state.name} is paused, and holds {held:,} bytes of WAL."
        if error := error_of(state):
            effect = holding or f"It stops the copy or sweep of {state.name}."
            error.why = f"{error.why} {effect}".strip()
            yield error
        elif status.state in STATES_NEEDING_ATTENTION:
            what = f"table {state.name} is {status.state}: {status.detail}"
            yield Advice(what, why=holding, fix=status.fix or "")
