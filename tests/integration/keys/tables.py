"""Steps that the tests of keys and of hidden columns share."""

import re

from walferry.postgres.catalog import source_tables
from walferry.replication.publications import copy_plan
from walferry.settings import Settings

LONG = "(SELECT string_agg(md5(n::text), '') FROM generate_series(1, 320) n)"
"""Ten kilobytes that do not compress, and so are stored out of line."""


def settings(**given):
    """For a pipeline whose slot and publication are named `p`, and that reaches no server by itself."""
    return Settings(
        **{"name": "p", "postgres_url": "dbname=unused", "kafka_bootstrap_servers": "unused"} | given
    )


def source(connection, name):
    [table] = source_tables(
        connection, [each for each in copy_plan(connection, ["p"]) if each.name == name]
    ).values()
    return table


def printed_sql(text):
    """The statements that a message tells its reader to run."""
    return re.search(r"run: (.*;)", text)[1]
