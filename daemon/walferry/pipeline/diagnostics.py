"""What is wrong with a pipeline, as its checkpoint and topics show. `status` and `doctor` both say it."""

from collections.abc import Iterator

from walferry.errors import Advice, WalferryError
from walferry.pipeline.continuity import changed_topics
from walferry.pipeline.schema.catalog_follower import lost_topic_error
from walferry.pipeline.servers import Servers
from walferry.postgres import server
from walferry.state import transitions
from walferry.state.checkpoint import Checkpoint
from walferry.state.status import error_of, is_shown, status_of
from walferry.state.table_state import Fault, TableState


def table_states(servers: Servers, checkpoint: Checkpoint) -> list[TableState]:
    """A table whose topic has changed counts as paused, even if no daemon has noticed yet."""
    lost, head = changed_topics(servers.topics, checkpoint.topics, servers.watchdog), checkpoint.head
    states = []
    for state in filter(is_shown, checkpoint.tables.values()):
        what = lost.get(state.definition.topic or "")
        fault = Fault.of(lost_topic_error(what, state.name)) if what else None
        states.append(
            transitions.paused(state, "fault", head.position, head.floor, fault) if fault else state
        )
    return sorted(states, key=lambda state: state.name)


def blocker(checkpoint: Checkpoint) -> WalferryError | None:
    """What stopped every table when a daemon last ran."""
    head = checkpoint.head
    return head.blocked.error(head.blocked_table) if head.blocked else None


def lasting_troubles(servers: Servers, checkpoint: Checkpoint) -> Iterator[WalferryError]:
    if error := blocker(checkpoint):
        yield error
    for state in table_states(servers, checkpoint):
        status = status_of(state)
        held = status.paused_lsn and max(0, server.wal_end(servers.sql) - status.paused_lsn)
        holding = (
            f"Table {state.name} is paused, and holds {held:,} bytes of WAL." if status.paused_lsn else ""
        )
        if error := error_of(state):
            error.why = f"{error.why} {holding or f'It stops the copy or sweep of {state.name}.'}".strip()
            yield error
        elif status.state in ("paused", "stale", "incomplete"):
            yield Advice(
                f"table {state.name} is {status.state}: {status.detail}", why=holding, fix=status.fix or ""
            )
