"""What every command but `run` starts with."""

import os

from walferry import settings
from walferry.cli import logs
from walferry.errors import SetupError
from walferry.pipeline.planning import plan_tables
from walferry.pipeline.servers import Servers
from walferry.records import Plan
from walferry.source.catalog import Catalog, load_catalog, require_publications


def open_servers(**defaults: str) -> Servers:
    loaded = settings.load(os.environ, **defaults)
    logs.configure(loaded, is_daemon=False)
    return Servers(loaded, read_only=True)


def carried_tables(servers: Servers) -> tuple[Catalog, dict[int, Plan]]:
    require_publications(servers.sql, servers.settings)
    catalog = load_catalog(servers.sql, servers.settings)
    plans, problems = plan_tables(servers.planner, catalog.tables.values(), {})
    if problems:
        raise SetupError.of_all(problems)
    return catalog, plans
