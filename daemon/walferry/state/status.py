"""A table's state in an operator's words. `status`, `doctor`, the page and the log all use these."""

from psycopg.sql import Identifier

from walferry.errors import WalferryError
from walferry.fixes import Command, Fix, discard, sql, table_command
from walferry.health.facts import TableStatus
from walferry.state.table_state import Move, Pause, TableState
from walferry.state.transitions import OWNED_TOPIC, awaits_its_topic, has_lost_its_topic

_PAUSES = {
    "request": "it was paused on request",
    "discard": "it was paused on request, and its changes are discarded",
    "resumed": "it is about to catch up",
    "fault": "it has a fault",
    "lock": "it is locked, so its unchanged values cannot be read again",
    "topic": "it shares a topic with a paused table",
}


def command(words: str, table: str) -> str:
    """The command line, for a message that only mentions it."""
    return table_command(words, table).line


def is_shown(state: TableState) -> bool:
    return not state.gone_at or bool(state.move) or bool(state.pause and not state.pause.discarded)


def error_of(state: TableState) -> WalferryError | None:
    """The table's fault as an error. If it paused the table, the fix also says how to free the WAL."""
    if state.fault is None:
        return None
    error = state.fault.error(state.name)
    if state.pause and state.pause.given_up:
        error.why = f"Its history was given up, since {state.pause.given_up}."
    if awaits_its_topic(state):
        if state.move and error.reason == OWNED_TOPIC and not (state.pause and state.pause.given_up):
            error.why, error.fix = (
                _as_sentence(_move_stage(state, state.move)),
                _next_step(state) or error.fix,
            )
        return error
    if state.pause and state.pause.cause == "fault" and not has_lost_its_topic(state):
        sequel = Fix(
            "walferry then catches the table up. To give up its history instead, run ", discard(state.name)
        )
        separator = " " if error.fix.endswith((";", ".")) else ". "
        error.fix = Fix(error.fix, separator, sequel) if error.fix else sequel
    return error


def status_of(state: TableState) -> TableStatus:
    name, pause = state.name, state.pause
    error = error_of(state)
    detail, reason, fix = (error.what, error.reason, error.fix) if error else (None, None, None)
    held = pause.position.lsn if pause and not pause.discarded else None
    progress = None
    move = _move_stage(state, state.move) if state.move else None
    if state.move and state.move.cut and not error and (pause is None or pause.cause == "resumed"):
        phase, detail = "moving", move
    elif pause and pause.cause != "copy":
        phase, detail, fix = "paused", detail or _why_paused(pause), fix or _way_out(name, pause)
    elif state.copying or state.overlap or pause:
        phase, detail = "copying", detail or _why_busy(state, "copied")
        progress = round(state.copying.ratio, 4) if state.copying else 1
    elif state.has_work:
        verb = "compared" if state.sweep == "values" else "swept"
        phase, detail = "sweeping", detail or _why_busy(state, verb)
    elif state.lost_events:
        phase, detail, fix = "incomplete", "some of its events were never published", resending_fix(state)
    elif state.incomplete or state.stale:
        phase, detail = ("incomplete", state.incomplete) if state.incomplete else ("stale", state.stale)
        fix = Fix("run ", table_command("snapshot", name))
    elif state.misplaced:
        phase = "stale"
        detail = f"a new plain consumer can miss rows until the next check ({state.misplaced:,} misplaced)"
        fix = Fix(
            "wait until Kafka has removed the misplaced records; or delete them and all before them with ",
            table_command("verify --repair", name, is_lossy=True),
        )
    else:
        phase = "streaming"
        if move:
            detail, fix = move, _next_step(state)
        elif state.difference:
            detail = f"{state.difference}, which has been mended"
        elif state.former_topic:
            detail = f"its records went to topic {state.former_topic} before"
            fix = f"to keep that topic, set WALFERRY_TOPIC_ROUTES={name}={state.former_topic}"
    definition = state.definition
    return TableStatus(
        name,
        definition.topic,
        phase,
        progress,
        detail,
        reason,
        fix,
        held,
        definition.is_outbox,
        move,
        _last_equal_at(state),
    )


def _last_equal_at(state: TableState) -> float | None:
    definition = state.definition
    has_key = definition.shape.key if definition.shape else definition.key
    return (state.equal_at or 0) if definition.topic and has_key else None


def resending_fix(state: TableState) -> Fix:
    """The condition has single quotes, and nothing that a shell reads within double ones."""
    resend = Command(f'{command("snapshot", state.name)} --where "{state.lost_events}"')
    dismiss = table_command("snapshot --cancel", state.name, is_lossy=True)
    return Fix(
        "to send those that the table still holds, run ", resend, "; to do without them, run ", dismiss
    )


def _is_ready_to_move(state: TableState) -> bool:
    proof, pause = state.shared_listing, state.pause
    if not (state.move and state.move.publications):
        return False
    if state.move.stage == "offered":
        return True
    return proof is not None and (pause is None or (not pause.discarded and pause.position.lsn <= proof.lsn))


def _move_stage(state: TableState, move: Move) -> str:
    other = f"pipeline {move.pipeline}"
    match move.stage:
        case "offered":
            return f"it is ready to move to {other}"
        case "leaving":
            return f"it is moving to {other}, which takes it once its last changes here are published"
        case "released":
            return f"it has been let go, and {other} has yet to take it"
        case "arriving":
            return f"it has moved here from {other}, and has yet to catch up"
        case "waiting" if _is_ready_to_move(state):
            return f"it is ready to move here from {other}"
        case "waiting" if move.publications:
            return f"it can move here from {other} without a copy once its open transactions have ended"
        case "waiting":
            return f"it moves here once {other} has let its topic go"


def _as_sentence(words: str) -> str:
    return f"{words[0].upper()}{words[1:]}."


def _next_step(state: TableState) -> str | None:
    if not (state.move and state.move.publications):
        return None
    if not _is_ready_to_move(state):
        return "wait until it is ready, and only then take it out of the other pipeline's publication"
    table = Identifier(*state.name.split(".", 1)).as_string()
    statements = (
        f"ALTER PUBLICATION {Identifier(name).as_string()} DROP TABLE {table};"
        for name in state.move.publications
    )
    return Fix("to finish the move, run: ", sql(" ".join(statements)))


def _why_paused(pause: Pause) -> str:
    if pause.given_up:
        return f"its history was given up, since {pause.given_up}"
    return "it is catching up" if pause.catching_up else _PAUSES[pause.cause]


def _why_busy(state: TableState, verb: str) -> str | None:
    return state.why and f"{state.why}, so it is being {verb}"


def _way_out(name: str, pause: Pause) -> str | None:
    resume = table_command("resume", name)
    ways = {
        "request": Fix(
            "run ", resume, "; or give up its history, and the WAL that it holds, with ", discard(name)
        ),
        "discard": Fix("run ", resume, ", which copies it again"),
        "lock": Fix("end the transaction that locks it; or give up its history with ", discard(name)),
    }
    return None if pause.catching_up or pause.resumes_by_itself else ways.get(pause.cause)
