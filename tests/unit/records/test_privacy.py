"""Excluded, hashed, masked and shortened columns."""

import hmac

import pytest

from tests.support.wire import UNCHANGED, brief, delete, encoder, insert, planner, run, table, update
from walferry.errors import SetupError, UnpublishableError

HASHED = {"hash_key": "pepper", "hash_columns": "public.t.email"}


def digest(text):
    return hmac.new(b"pepper", text.encode(), "sha256").hexdigest()


@pytest.mark.parametrize("envelope", ["debezium", "flat"])
@pytest.mark.parametrize("format_name", ["json", "json-with-schema", "avro"])
def test_a_clear_value_is_in_no_key_value_header_or_error(format_name, envelope):
    source = table(key=("email",), full=True, email="text", gone="text", starred="text")
    hiding = {"exclude_columns": "*.gone", "mask_columns": "*.starred=3"}
    stream = encoder(source, format=format_name, envelope=envelope, **HASHED, **hiding)
    old, new = ["secret-1"] * 3, ["secret-2"] * 3
    records = run(stream, insert(*old), update(*new, old=old), delete(old=new))
    plan = stream.plans[1]
    records += plan.copied([b"secret\tsecret\tsecret\n"], 1) + plan.deleted(records[0][1], 1)
    plan.size_limit.bytes = 10
    with pytest.raises(UnpublishableError, match=digest("secret-1")) as caught:
        run(stream, insert(*old))
    assert "secret" not in f"{records} {caught.value}"
    assert plan.row(records[0][2]) == {"email": digest("secret-1"), "starred": "***"}


def test_any_type_is_hashed_by_its_text_and_null_stays_null():
    records = run(encoder(table(id="int4", email="int8"), **HASHED), insert(1, 42), insert(2, None))
    assert [record[3]["email"] for record in brief(records)] == [digest("42"), None]


def test_a_value_that_is_read_again_is_hashed_too():
    [waiting] = run(encoder(table(id="int4", email="text"), **HASHED), update(1, UNCHANGED))
    assert brief(waiting.complete({"email": b"long"}))[0][3]["email"] == digest("long")


def test_text_and_bytea_are_shortened_and_other_types_warn():
    stream = encoder(table(id="int4", v="text", raw="bytea", n="int4"), truncate_columns="re:.*[vwn]=2")
    assert brief(run(stream, insert(1, "éèê", "\\x000102", 12345)))[0][3] == {
        "id": 1,
        "v": "éè",
        "raw": "AAE=",
        "n": 12345,
    }
    assert "public.t.n whole" in stream.plans[1].warnings[0]


@pytest.mark.parametrize(
    "settings",
    [
        {"exclude_columns": "*.email"},
        {"mask_columns": "*.email=1"},
        {"truncate_columns": "*.email=1"},
        HASHED | {"hash_method": "salted"},
    ],
)
def test_hiding_a_key_column_other_than_by_hmac_is_refused(settings):
    with pytest.raises(SetupError, match=r"key column public\.t\.email"):
        planner(**settings).plan(table(key=("email",), email="text"))


@pytest.mark.parametrize(
    ("name", "column"),
    [
        ("auth_user", "password"),
        ("users", "encrypted_password"),
        ("users", "password_digest"),
        ("AspNetUsers", "PasswordHash"),
        ("Account", "refreshToken"),
        ("clients", "client_secret"),
        ("django_session", "session_data"),
        ("sessions", "session_id"),
        ("webhooks", "hmac_key"),
        ("integrations", "secrets"),
        ("clients", "api_keys"),
    ],
)
def test_a_column_that_looks_like_a_secret_is_warned_of_until_it_is_hidden(name, column):
    source = table(f"public.{name}", id="int4", **{column: "varchar"})
    [warning] = planner().plan(source).warnings
    assert f"public.{name}.{column} looks like a secret" in warning
    assert "WALFERRY_EXCLUDE_COLUMNS" in warning
    assert planner(exclude_columns=f"public.{name}.{column}").plan(source).warnings == ()


def test_a_secret_in_the_key_is_warned_of_with_the_one_setting_that_can_hide_it():
    source = table("public.session", key=("session_key",), session_key="text")
    [warning] = planner().plan(source).warnings
    assert "WALFERRY_HASH_COLUMNS" in warning
    assert planner(hash_key="k", hash_columns="public.session.session_key").plan(source).warnings == ()


def test_columns_that_only_mention_a_secret_get_no_warning():
    source = table(
        id="int4", password_changed_at="timestamptz", is_secret="bool", session_id="text", token_count="int4"
    )
    assert planner().plan(source).warnings == ()
