"""What a command's request does to the tables. The command checks it before sending, and the daemon again."""

from collections.abc import Iterable, Mapping

from walferry.errors import SetupError
from walferry.kafka.requests import Request
from walferry.pipeline.faults import TableFaults
from walferry.pipeline.planning import named_oids
from walferry.pipeline.schema.catalog_follower import CatalogFollower
from walferry.pipeline.table_store import TableStore
from walferry.state import transitions
from walferry.state.status import command, is_shown
from walferry.state.table_state import Position, TableState

PAUSING = ("pause", "discard", "resume")


def tables_to_pause(states: Mapping[int, TableState], request: Request, *, check: bool = True) -> list[int]:
    """Returns the tables that a pause, a discard or a resume applies to.

    Those are the named tables and any that share a topic with one, since a topic's records must stay in
    order. Names are looked up in the checkpoint, so that a dropped table can still be discarded.
    """
    shown = sorted((oid for oid in states if is_shown(states[oid])), key=lambda oid: not states[oid].gone_at)
    named = named_oids({oid: states[oid].name for oid in shown}, request.tables)
    names = {states[oid].name for oid in named}
    planned = {oid: states[oid].definition for oid in shown if states[oid].definition.is_planned}
    topics = {topic for oid in named if oid in planned for topic in planned[oid].topics}
    oids = [
        oid
        for oid in shown
        if states[oid].name in names
        or (oid in planned and planned[oid].topics & topics)
        # A table that was swapped out while it was paused is resumed too. Its waiting changes must reach the
        # topic first, so its successor would otherwise wait for ever.
        or (request.action == "resume" and (pause := states[oid].pause) and pause.topics & topics)
    ]
    for state in (states[oid] for oid in oids if check and request.action == "resume"):
        if state.fault and transitions.has_lost_its_topic(state):
            raise SetupError(f"{state.name} cannot catch up: {state.fault.what}", fix=state.fault.fix)
    return oids


def check_beside_copies(states: Mapping[int, TableState], oids: Iterable[int], request: Request) -> None:
    for state in (states[oid] for oid in oids if oid in states and request.action != "cancel"):
        if state.pause and state.pause.cause in transitions.ASKED_FOR:
            raise SetupError(f"{state.name} is paused", fix=f"first run `{command('resume', state.name)}`")
        # A table has one copy at a time, and a few rows are not worth starting a whole one again.
        if request.where and state.copying and not state.copying.where:
            raise SetupError(
                f"{state.name} is being copied whole, so --where cannot be served now",
                fix=f"wait for it, or stop it: {command('snapshot --cancel', state.name)}",
            )


def obey(
    request: Request,
    oid: int,
    position: Position,
    store: TableStore,
    faults: TableFaults,
    follower: CatalogFollower,
) -> None:
    """Applies a request to one table. A pause begins at `position`, the main stream's."""
    match request.action:
        case "copy":
            faults.cause_changed(oid)
            follower.request_copy(oid, sweep=request.where is None, where=request.where)
        case "repair":
            store.apply(oid, transitions.repair_requested)
        case "relocate":
            _relocate(oid, store, follower)
        case "cancel":
            store.apply(oid, transitions.cancelled)
        case "pause":
            faults.pause(oid, "request", position)
        case "discard":
            store.apply(oid, transitions.discarded, position)
            follower.forget_topics({store.states[oid].definition.topic})
        case "resume":
            faults.cause_changed(oid)
            _resume(oid, store, follower)


def _resume(oid: int, store: TableStore, follower: CatalogFollower) -> None:
    pause = store.paused.get(oid)
    if pause is None or pause.cause == "copy":
        return
    store.apply(oid, transitions.resumed)
    if pause.discarded and store.states[oid].definition.topic:
        _relocate(oid, store, follower)


def _relocate(oid: int, store: TableStore, follower: CatalogFollower) -> None:
    """Deleting misplaced records takes others along, so every table of the topic is copied."""
    topic = store.states[oid].definition.topic
    for each in {oid, *(each for each, table in store.carried.items() if table.plan.topic == topic)}:
        if (pause := store.paused.get(each)) and pause.discarded:
            continue  # it is copied when it is resumed
        follower.request_copy(each, sweep=True)
        if (table := store.carried.get(each)) is None or table.plan.key:
            store.apply(each, transitions.relocation_requested)
