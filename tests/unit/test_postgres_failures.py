"""PostgreSQL's errors are told apart by their kind, and never by the names that they quote."""

import pytest
from psycopg import OperationalError, errors

from walferry.postgres.failures import explain


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (OperationalError("connection failed: SSL error: certificate verify failed"), "sign_in"),
        (
            OperationalError('connection failed: FATAL:  password authentication failed for user "u"'),
            "sign_in",
        ),
        (OperationalError('connection failed: FATAL:  database "certificates" does not exist'), "server"),
        (errors.InsufficientPrivilege("permission denied for table certificate"), "rights"),
        (errors.UndefinedTable('relation "user role assignments" does not exist'), "postgres"),
        (errors.UndefinedObject('publication "certificate" does not exist'), "publication_gone"),
    ],
)
def test_an_error_gets_the_reason_of_its_kind(error, reason):
    assert explain(error).reason == reason


def test_a_value_that_an_error_quotes_is_left_out():
    explained = explain(errors.InvalidTextRepresentation('invalid input value for enum mood: "secret"'))

    assert explained.reason == "postgres"
    assert "secret" not in str(explained)
