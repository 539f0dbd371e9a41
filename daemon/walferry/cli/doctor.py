"""The `doctor` command."""

from collections.abc import Iterable
from typing import Annotated

import typer

from walferry.cli.session import open_servers
from walferry.cli.terminal import describe, say, show_table
from walferry.errors import SetupError, WalferryError
from walferry.kafka.failures import ACL_FIX
from walferry.kafka.tools import acl_commands, topic_commands
from walferry.pipeline.startup.intent import has_nothing_to_carry
from walferry.pipeline.startup.preflight import Preflight, run_preflight
from walferry.postgres.table_checks import Inventory, read_inventory
from walferry.records import Plan, PlanKind
from walferry.settings import Settings

_TABLES_SHOWN = 30
_ALIKE_SHOWN = 5


def doctor(
    everything: Annotated[
        bool,
        typer.Option("--all", help="List every finding and table, and the commands for every topic and ACL."),
    ] = False,
) -> None:
    """Check the settings, PostgreSQL and Kafka, and print every fix. Changes nothing."""
    with open_servers() as servers:
        settings, preflight = servers.settings, run_preflight(servers, thorough=True)
        errors = [finding for finding in preflight.findings if finding not in preflight.advice]
        for group in (*_by_fix(errors), *_by_fix(preflight.advice)):
            _show_findings(group, everything)
        if preflight.catalog is not None:
            _show_tables(settings, preflight, read_inventory(servers.sql, preflight.tables), everything)
    _show_commands(settings, preflight, everything)
    say(f"Tables: {len(preflight.plans)}. Errors: {len(errors)}. Warnings: {len(preflight.advice)}.")
    if verdict := preflight.verdict():
        raise typer.Exit(verdict.exit_code)
    if has_nothing_to_carry(settings, len(preflight.tables)):
        say("`walferry run` would start, but would publish nothing.")
        raise typer.Exit(SetupError.exit_code)
    say("Ready for `walferry run`.")


def _topic_of(plan: Plan | None) -> str:
    if plan is None:
        return "none: see above"
    if plan.kind is PlanKind.SKIPPED:
        return "none: a step skips it"
    return plan.topic or "by event, as an outbox"


def _by_fix(findings: Iterable[WalferryError]) -> list[list[WalferryError]]:
    """Findings that have the same cause and the same fix form a group."""
    groups: dict[tuple[str, str], list[WalferryError]] = {}
    for finding in findings:
        groups.setdefault((finding.why, finding.fix or finding.what), []).append(finding)
    return list(groups.values())


def _show_findings(group: list[WalferryError], everything: bool) -> None:
    first = group[0]
    listed = group if everything else group[:_ALIKE_SHOWN]
    lines = [finding.what for finding in listed]
    if len(lines) < len(group):
        lines.append(f"and {len(group) - len(lines)} more, which --all lists")
    say(describe(type(first)("\n  ".join(lines), why=first.why, fix=first.fix)) + "\n")


def _show_tables(settings: Settings, preflight: Preflight, inventory: Inventory, everything: bool) -> None:
    carried = [
        (str(source.table), _topic_of(preflight.plans.get(oid))) for oid, source in preflight.tables.items()
    ]
    others = [
        (relation.name, _why_not_carried(settings, relation.name, relation.is_logged))
        for relation in inventory.not_carried()
    ]
    for header, rows in ((("Published", "Topic"), sorted(carried)), (("Not published", "Why"), others)):
        if shown := rows if everything else rows[:_TABLES_SHOWN]:
            show_table(header, shown)
            hidden = len(rows) - len(shown)
            say(f"and {hidden} more, which --all lists\n" if hidden else "")


def _why_not_carried(settings: Settings, name: str, is_logged: bool) -> str:
    if not is_logged:
        return "it is unlogged"
    if not settings.selects(name):
        return "WALFERRY_TABLES or WALFERRY_EXCLUDE_TABLES leaves it out"
    return f"it is not in publication {' or '.join(settings.publications)}"


def _show_commands(settings: Settings, preflight: Preflight, everything: bool) -> None:
    lacks_rights = any(ACL_FIX in str(finding) for finding in preflight.findings)
    lacks_topics = any(finding.reason == "topic" for finding in preflight.findings)
    topics = preflight.purposes
    if not everything:
        by_hand = lacks_topics or (lacks_rights and not settings.create_topics)
        topics = {name: topics[name] for name in topics if by_hand and name not in preflight.existing_topics}
    if topics:
        _show_list(
            "To create the topics by hand (of the configs, only cleanup.policy is needed):",
            topic_commands(settings, topics),
        )
    if everything or lacks_rights:
        _show_list("To grant the ACLs:", acl_commands(settings, preflight.purposes))


def _show_list(heading: str, commands: Iterable[str]) -> None:
    say("\n  ".join([heading, *commands]) + "\n")
