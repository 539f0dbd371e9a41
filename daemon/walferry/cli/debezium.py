"""`walferry import-debezium`: prints the settings that reproduce a Debezium connector."""

from pathlib import Path
from typing import Annotated

import typer

from walferry.errors import SetupError


def import_debezium(
    file: Annotated[
        Path,
        typer.Argument(
            help="Connect JSON or properties, a Strimzi KafkaConnector, or Debezium Server's properties."
        ),
    ],
    worker: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The Connect worker's properties, or a Strimzi KafkaConnect: Kafka and default converters.",
        ),
    ] = None,
    raw: Annotated[
        bool,
        typer.Option("--raw", help="Quote nothing, for `docker run --env-file` and `kubectl`."),
    ] = False,
) -> None:
    """Print the settings that reproduce a Debezium connector, as an env file.

    Options that walferry does not need are listed in comments. Exits 2 if one cannot be translated.
    """
    from walferry.debezium.translation import translate  # the daemon starts without the parsers

    env_file = translate(file, worker)
    typer.echo(env_file.render(raw=raw), nl=False)
    if env_file.problems:
        raise SetupError.of_all(env_file.problems)
