"""Sending the daemon a request, and following what becomes of it."""

import time
from collections.abc import Callable, Collection

from walferry.cli.waiting import Wait
from walferry.errors import SetupError
from walferry.pipeline.commands.status import existing
from walferry.pipeline.diagnostics import blocker
from walferry.pipeline.servers import Servers
from walferry.pipeline.servers.continuity import check_origin, origin_of
from walferry.state.checkpoint import Checkpoint
from walferry.state.reader import CheckpointReader
from walferry.state.status import error_of, status_of
from walferry.state.table_state import TableState

_POLL_SECONDS = 0.1
_NO_DAEMON = "waiting for a daemon, since none is streaming"


def own_checkpoint(servers: Servers, reader: CheckpointReader) -> Checkpoint:
    checkpoint = existing(reader.read(), servers)
    check_origin(checkpoint.pipeline_state.origin, origin_of(servers), servers.settings.name)
    return checkpoint


def is_streaming(servers: Servers) -> bool:
    return (slot := servers.slot()) is not None and slot.active_pid is not None


def await_taken(servers: Servers, reader: CheckpointReader, offset: int, wait: Wait) -> None:
    topic = servers.settings.requests_topic
    topic_id = servers.topics.layouts([topic])[topic].id
    while (pipeline_state := existing(reader.read(), servers).pipeline_state).next_request(
        topic_id
    ) <= offset:
        wait.show("waiting for the daemon to take the request" if is_streaming(servers) else _NO_DAEMON)
        time.sleep(_POLL_SECONDS)
    if offset in pipeline_state.refusals:
        raise SetupError(f"the daemon refused the request: {pipeline_state.refusals[offset]}")


def await_tables(
    servers: Servers,
    reader: CheckpointReader,
    oids: Collection[int],
    is_busy: Callable[[TableState], bool],
    wait: Wait,
) -> dict[int, TableState]:
    """Waits until none of these tables is busy, and returns their states. Raises a fault that stops one."""
    while True:
        checkpoint = existing(reader.read(), servers)
        states = {oid: checkpoint.tables[oid] for oid in oids if oid in checkpoint.tables}
        if not (busy := [state for state in states.values() if is_busy(state)]):
            return states
        wait.raise_if_lasting(blocker(checkpoint) or next(filter(None, map(error_of, busy)), None))
        status = status_of(busy[0])
        label = f"{status.table} is {status.state}" + (f": {status.detail}" if status.detail else "")
        done = sum(state.copying.ratio if state.copying else 1 for state in states.values()) / len(states)
        wait.show(label if is_streaming(servers) else _NO_DAEMON, done)
        time.sleep(_POLL_SECONDS)
