"""The file of `walferry --env-file`."""

import os

import pytest
from typer.testing import CliRunner

from walferry.cli.app import app
from walferry.errors import SetupError
from walferry.settings.env_file import added_variables


@pytest.fixture
def read(tmp_path):
    def variables(content, **environ):
        (tmp_path / ".env").write_bytes(content if isinstance(content, bytes) else content.encode())
        return added_variables(tmp_path / ".env", environ)

    return variables


@pytest.mark.parametrize(
    "text",
    [
        "A=host=db sslmode=require",
        "# ours\n\nexport A='host=db sslmode=require' # TLS\n",
        '\ufeffA="host=db sslmode=require"\r\n',
        "  A = host=db sslmode=require  \r",
        'A="host=${HOST} sslmode=${MODE:-require}"',
    ],
)
def test_quotes_comments_and_line_ends_give_the_same_value(read, text):
    assert read(text, HOST="db") == {"A": "host=db sslmode=require"}


def test_a_dollar_stays_in_single_quotes_and_in_a_routes_groups(read):
    assert read("A='p${w}d'\nB=re:(.*)=cdc.${1}.$1") == {"A": "p${w}d", "B": "re:(.*)=cdc.${1}.$1"}


def test_backslashes_mean_what_they_do_in_a_shell(read):
    assert read(r"""A='["re:a\\.b"]'""") == {"A": r'["re:a\\.b"]'}
    assert read(r'A="\${B} \\${B} \"\d\"\n"', B="b") == {"A": '${B} \\b "\\d"\n'}


def test_the_real_environment_wins_in_any_of_a_settings_forms(read):
    text = (
        "WALFERRY_NAME=a\nWALFERRY_HASH_KEY=b\nWALFERRY_SLOT_FILE=c\nWALFERRY_FORMAT=avro\nPGSSLMODE=require"
    )
    real = {"walferry_name": "x", "WALFERRY_HASH_KEY_FILE": "y", "WALFERRY_SLOT": "z", "WALFERRY_FORMAT": ""}
    assert read(text, **real) == {"WALFERRY_FORMAT": "avro", "PGSSLMODE": "require"}


@pytest.mark.parametrize(
    "line", ["B='hunter2", "B: hunter2", "hunter2", "\u200bB=hunter2", "set B=hunter2", "B=${hunter2}"]
)
def test_a_line_that_would_be_lost_is_named_by_its_number_alone(read, line):
    with pytest.raises(SetupError, match="line 4 of") as refused:
        read(f"A=1\n\n\n{line}\n")
    assert "hunter2" not in str(refused.value)


def test_a_file_that_cannot_be_read_is_refused(read, tmp_path):
    with pytest.raises(SetupError, match="save the file as UTF-8"):
        read("A=1".encode("utf-16"))
    with pytest.raises(SetupError, match="No such file"):
        added_variables(tmp_path / "none", {})


def test_a_command_takes_its_settings_from_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    (tmp_path / ".env").write_text("WALFERRY_POSTGRES_URL='dbname=shop'\nWALFERRY_TABELS=t\n")
    error = CliRunner().invoke(app, ["--env-file", str(tmp_path / ".env"), "doctor"]).exception
    assert "did you mean WALFERRY_TABLES" in str(error)
    assert "WALFERRY_POSTGRES_URL" not in str(error)
