import sys

import pytest

from walferry.consumer import SetupError
from walferry.mirror.databases import database_at
from walferry.mirror.databases.postgres import connection_parameters


@pytest.mark.parametrize(
    "url",
    [
        *("", "duckdb:", "duckdb::memory:", "shop.duckdb", "mysql://user:hunter2@host/shop"),
        *("postgresql://user:x@hunter2@host/shop", "postgresql://user:hunter2/x@host/shop"),
        "postgresql://user:hunter2@host/shop?unknown=1",
    ],
)
def test_a_target_that_is_no_url_is_refused_without_quoting_it(url):
    with pytest.raises(SetupError, match=r"(?s)--to .*fix: write postgresql://") as raised:
        database_at(url)
    assert "hunter2" not in str(raised.value)


def test_duckdb_without_its_package_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    monkeypatch.delitem(sys.modules, "walferry.mirror.databases.duckdb", raising=False)
    with pytest.raises(SetupError, match=r"\[duckdb\]"):
        database_at("duckdb:shop.duckdb")


def test_the_systems_authorities_are_looked_for_where_python_finds_them(monkeypatch, tmp_path):
    authorities = tmp_path / "authorities.pem"
    authorities.touch()
    monkeypatch.setenv("SSL_CERT_FILE", str(authorities))
    parameters = connection_parameters("postgresql://host/shop?sslrootcert=system")
    assert (parameters["sslrootcert"], parameters["sslmode"]) == (str(authorities), "verify-full")
