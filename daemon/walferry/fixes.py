"""A fix as data: text, and between its words the commands to type, each marked as safe or lossy.

The first command of a fix cures the fault. Commands that give something up come after all the safe ones.
A fix that is a plain string is text alone, and nothing looks for commands in it.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self


@dataclass(frozen=True)
class Command:
    """One line for a shell, or one SQL statement, that can be run exactly as it stands."""

    line: str
    language: Literal["shell", "sql"] = "shell"
    is_lossy: bool = False
    """It gives up history, or someone's work, for good."""

    def __str__(self) -> str:
        text = f"`{self.line}`" if self.language == "shell" else self.line
        return f"{text} (lossy)" if self.is_lossy else text


class Fix(str):
    """Text and commands in the order in which they are read.

    It is a string, since `WalferryError.fix` is public as one. To add to a fix, pass it as a part of another.
    """

    parts: tuple[str | Command, ...]

    def __new__(cls, *parts: str | Command) -> Self:
        fix = super().__new__(cls, "".join(map(str, parts)))
        fix.parts = tuple(each for part in parts for each in parts_of(part))
        return fix


def parts_of(fix: str | Command) -> tuple[str | Command, ...]:
    if isinstance(fix, Fix):
        return fix.parts
    return (fix,) if fix else ()


def commands_of(fix: str) -> list[Command]:
    return [part for part in parts_of(fix) if isinstance(part, Command)]


def in_turn(commands: Sequence[Command]) -> Fix:
    """Commands that are to be run one after another."""
    parts: list[str | Command] = [commands[0]]
    for command in commands[1:]:
        parts += [" and ", command]
    return Fix(*parts)


def sql(statement: str, *, is_lossy: bool = False) -> Command:
    return Command(statement, "sql", is_lossy)


def table_command(words: str, table: str, *, is_lossy: bool = False) -> Command:
    return Command(f"walferry {words} {shlex.quote(table)}", is_lossy=is_lossy)


def discard(table: str) -> Command:
    return table_command("pause --discard", table, is_lossy=True)


def start_over(table: str) -> Command:
    """Gives up the table's waiting changes, and copies it again."""
    return Command(f"{discard(table).line} && {table_command('resume', table).line}", is_lossy=True)


def alter_topic(topic: str, config: str) -> Command:
    return Command(
        f"kafka-configs.sh --bootstrap-server $BROKERS --alter --topic {topic} --add-config {config}"
    )


def alter_system(setting: str, value: str) -> Fix:
    """Two commands, since `psql -c` would run one line as a transaction, which PostgreSQL refuses."""
    return in_turn([sql(f"ALTER SYSTEM SET {setting} = {value};"), sql("SELECT pg_reload_conf();")])


RESET_COMMAND = Command("walferry reset --yes", is_lossy=True)
RESET = Fix("run ", RESET_COMMAND, ", which makes a new slot, and copies and sweeps every table")
DOCTOR = Fix("run ", Command("walferry doctor"), ", which checks both servers and prints each problem's fix")
