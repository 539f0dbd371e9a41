"""The `doctor` command."""

import typer

from walferry.cli.session import open_servers
from walferry.cli.terminal import describe, say
from walferry.kafka.tools import acl_commands, topic_commands
from walferry.pipeline.starting.preflight import Preflight


def doctor() -> None:
    """Check the settings, PostgreSQL and Kafka, and print every fix. Changes nothing."""
    with open_servers() as servers:
        preflight = Preflight(servers, thorough=True)
    say("A cluster that is locked down needs these topics:")
    for command in topic_commands(servers.settings, preflight.purposes):
        say(f"  {command}")
    say("and these ACLs:")
    for command in acl_commands(servers.settings, preflight.purposes):
        say(f"  {command}")
    errors = [finding for finding in preflight.findings if finding not in preflight.advice]
    for finding in (*preflight.advice, *errors):
        say(f"\n{describe(finding)}")
    say(f"\nTables: {len(preflight.plans)}. Errors: {len(errors)}. Warnings: {len(preflight.advice)}.")
    if verdict := preflight.verdict():
        raise typer.Exit(verdict.exit_code)
    say("Ready for `walferry run`.")
