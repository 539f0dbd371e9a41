"""Drives libpq through commands and the COPY sub-protocol, where psycopg has no API for it.

Every wait is a `poll` in Python, so it has a timeout and Ctrl-C interrupts it. The functions keep no state of
their own. If a COPY ends or fails after some data, they return that data first, and the next call finds the
end or the error in libpq.
"""

import select
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.errors import error_from_result
from psycopg.pq import ConnStatus, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGconn, PGresult

ANSWER_SECONDS = 30.0
"""How long the server may take over a step that involves no work, such as ending a copy."""

BATCH_BYTES = 1 << 20

_CHECK_SECONDS = 0.2
_COPYING = (ExecStatus.COPY_IN, ExecStatus.COPY_OUT, ExecStatus.COPY_BOTH)


def read_copy_data(pgconn: PGconn, timeout: float, max_bytes: int) -> list[memoryview] | None:
    """Like `receive`, and at the end of the copy also reads its results and raises the server's error."""
    payloads = receive(pgconn, timeout, max_bytes)
    if payloads is None:
        end_of_copy(pgconn, ExecStatus.COMMAND_OK)
    return payloads


def end_of_copy(pgconn: PGconn, status: ExecStatus) -> PGresult:
    """Reads the results after a copy's data, and gives the command's last, which must be of this kind."""
    results = read_results(pgconn, ANSWER_SECONDS)
    if not results or results[-1].status != status:
        raise psycopg.OperationalError("the copy stopped before the server had completed it")
    return results[-1]


def receive(pgconn: PGconn, timeout: float, max_bytes: int) -> list[memoryview] | None:
    """Wait up to `timeout` for a CopyData payload, then take all that have arrived, to about `max_bytes`.

    The list is empty after a timeout. None means that the copy is over and its results come next.
    """
    deadline = time.monotonic() + timeout
    payloads: list[memoryview] = []
    append, get_copy_data = payloads.append, pgconn.get_copy_data
    room_at_last_read = None
    try:
        while True:
            size, payload = get_copy_data(1)
            if size > 0:
                append(payload)
                max_bytes -= size
                if max_bytes <= 0:
                    return payloads
            elif size < 0:
                return payloads or None
            elif room_at_last_read != max_bytes:
                # Read before polling: TLS may hold decrypted bytes that the socket no longer shows.
                room_at_last_read = max_bytes
                pgconn.consume_input()
            elif not payloads and _wait(pgconn, select.POLLIN, deadline):
                pgconn.consume_input()
            else:
                return payloads
    except psycopg.OperationalError:
        if payloads:
            return payloads  # The next call meets the same fault.
        if pgconn.status == ConnStatus.OK:
            return None  # "No COPY in progress": the last call met the end, with payloads in hand.
        raise


def start_command(pgconn: PGconn, command: bytes) -> list[PGresult]:
    """Send a command, and wait without limit for it to end or to start a copy. See `read_results`."""
    send_command(pgconn, command)
    return read_results(pgconn, timeout=None)


def send_command(pgconn: PGconn, command: bytes) -> None:
    pgconn.send_query(command)
    _flush(pgconn)


def wait_for_result(pgconn: PGconn, deadline: float | None) -> bool:
    """Whether the next result, or the command's end, came before `deadline` on the monotonic clock."""
    while pgconn.is_busy():
        if not _wait(pgconn, select.POLLIN, deadline):
            return False
        pgconn.consume_input()
    return True


def await_result(pgconn: PGconn, status: ExecStatus, check: Callable[[], None] = lambda: None) -> PGresult:
    """Skips to the command's next result of this kind. While it waits, it keeps calling `check`."""
    while True:
        while not wait_for_result(pgconn, time.monotonic() + _CHECK_SECONDS):
            check()
        if (result := pgconn.get_result()) is None:
            raise psycopg.OperationalError("the command ended without the result that was expected")
        if result.status == status:
            return result
        if result.status == ExecStatus.FATAL_ERROR:
            with suppress(psycopg.OperationalError):  # a server that exits hangs up after saying why
                read_results(pgconn, ANSWER_SECONDS)
            raise error_from_result(result)


def send_copy_data(pgconn: PGconn, payload: bytes) -> None:
    while not pgconn.put_copy_data(payload):
        _flush(pgconn)
    _flush(pgconn)


def send_copy_done(pgconn: PGconn) -> None:
    while not pgconn.put_copy_end():
        _flush(pgconn)
    _flush(pgconn)


def read_results(pgconn: PGconn, timeout: float | None) -> list[PGresult]:
    """The results up to the end of the command, or up to and including one that starts a copy.

    The server's error is raised once the connection is ready for another command.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    results: list[PGresult] = []
    try:
        while (result := _next_result(pgconn, deadline)) is not None:
            results.append(result)
            if result.status in _COPYING:
                break
    except psycopg.OperationalError:
        # A server that exits says why, or that it has finished, and then hangs up.
        if not results or results[-1].status == ExecStatus.TUPLES_OK:
            raise
    for result in results:
        if result.status == ExecStatus.FATAL_ERROR:
            raise error_from_result(result)
    return results


def finish_command(pgconn: PGconn, timeout: float) -> list[PGresult]:
    """Close whichever directions of a copy are open, skip its unread data, and return the last results."""
    deadline = time.monotonic() + timeout
    while True:
        results = read_results(pgconn, deadline - time.monotonic())
        status = results[-1].status if results else None
        if status in (ExecStatus.COPY_BOTH, ExecStatus.COPY_IN):
            send_copy_done(pgconn)
        elif status == ExecStatus.COPY_OUT:
            while receive(pgconn, deadline - time.monotonic(), BATCH_BYTES) is not None:
                if time.monotonic() >= deadline:
                    raise _give_up(pgconn)
        else:
            return results


def abandon_command(connection: psycopg.Connection[Any]) -> None:
    """Cancel what the connection is doing, if anything. It is then either ready or closed."""
    if connection.info.transaction_status != TransactionStatus.ACTIVE:
        return
    try:
        connection.cancel_safe(timeout=ANSWER_SECONDS)
        finish_command(connection.pgconn, ANSWER_SECONDS)
    except psycopg.Error:
        # Normally the cancellation itself. Nobody is waiting for this command's outcome.
        if connection.info.transaction_status == TransactionStatus.ACTIVE:
            connection.close()


def row_values(result: PGresult, row: int = 0) -> list[bytes]:
    """A row of a command's answer, with null as empty. The columns' types differ between versions."""
    return [bytes(result.get_value(row, column) or b"") for column in range(result.nfields)]


def _next_result(pgconn: PGconn, deadline: float | None) -> PGresult | None:
    if not wait_for_result(pgconn, deadline):
        raise _give_up(pgconn)
    return pgconn.get_result()


def _flush(pgconn: PGconn) -> None:
    while pgconn.flush():
        if not _wait(pgconn, select.POLLOUT, time.monotonic() + ANSWER_SECONDS):
            raise _give_up(pgconn)


def _give_up(pgconn: PGconn) -> psycopg.OperationalError:
    """Closes the connection, which is unusable in the middle of an exchange, and returns the error."""
    pgconn.finish()
    return psycopg.OperationalError("the server did not answer in time, so the connection was closed")


def _wait(pgconn: PGconn, event: int, deadline: float | None) -> bool:
    poller = select.poll()
    poller.register(pgconn.socket, event)
    return bool(poller.poll(None if deadline is None else max(0, deadline - time.monotonic()) * 1000))
