import psycopg
import pytest

from walferry.errors import GapError, OutageError, SetupError, UnpublishableError
from walferry.postgres.server_checks import has_logical_wal, standby_names
from walferry.protocol import ProtocolError
from walferry.service import error_policy


@pytest.mark.parametrize(
    ("error", "at_start", "later", "exit_code"),
    [
        (OutageError("away"), "retry", "retry", 2),
        (psycopg.OperationalError("connection refused"), "retry", "retry", 2),
        (SetupError("wrong"), "exit", "block", 2),
        (psycopg.errors.InsufficientPrivilege("permission denied for table t"), "exit", "block", 2),
        (GapError("gone"), "block", "block", 3),
        (UnpublishableError("large"), "block", "block", 4),
        (ProtocolError("short"), "block", "block", 4),
    ],
)
def test_each_kind_of_error_has_its_action(error, at_start, later, exit_code):
    explained = error_policy.explain(error)
    assert error_policy.action_for(explained, has_started=False) == at_start
    assert error_policy.action_for(explained, has_started=True) == later
    assert explained.exit_code == exit_code


def test_a_value_that_the_server_quotes_is_not_repeated():
    error = psycopg.errors.InvalidTextRepresentation('invalid input syntax for type integer: "secret"')
    assert "secret" not in str(error_policy.explain(error))


@pytest.mark.parametrize(
    ("listed", "names"),
    [("", set()), ("a, B", {"a", "b"}), ('ANY 1 ("Walferry:x", *)', {"any", "1", "walferry:x", "*"})],
)
def test_synchronous_standby_names_are_read_in_any_case(listed, names):
    assert standby_names(listed) == names


def test_replica_is_enough_only_where_the_server_raises_the_level_itself():
    assert has_logical_wal("logical", None)
    assert has_logical_wal("replica", "replica")
    assert not has_logical_wal("replica", None)
    assert not has_logical_wal("minimal", "minimal")


def test_an_outage_that_recurs_at_one_position_blocks_and_names_that_position():
    error = error_policy.recurring(
        OutageError("the server closed the connection", table="public.t"), 0x1_0000_00FF, 5
    )
    assert error_policy.action_for(error, has_started=True) == "block"
    assert (error.reason, error.table, error.exit_code) == ("recurring", "public.t", 4)
    assert "1/FF" in error.what
    assert "the server closed the connection" in error.what
