"""Quoting for replication commands, whose grammar is not SQL's, and the options of pgoutput."""

from collections.abc import Iterable, Mapping
from typing import Literal


def identifier(name: str) -> str:
    return _quoted(name, '"')


def literal(text: str) -> str:
    """Replication commands know no `E''` strings, and a backslash in them is just a backslash."""
    return _quoted(text, "'")


def option_list(options: Mapping[str, str]) -> str:
    """` ("name" 'value', ...)`, or nothing, since an empty list is a syntax error."""
    listed = ", ".join(f"{identifier(name)} {literal(value)}" for name, value in options.items())
    return f" ({listed})" if listed else ""


def _quoted(text: str, quote: str) -> str:
    if "\0" in text:
        raise ValueError(f"{text!r} holds a zero byte, which PostgreSQL cannot take")
    return quote + text.replace(quote, quote * 2) + quote


def publication_names(publications: str | Iterable[str]) -> list[str]:
    """A lone string is one name, not a sequence of letters."""
    names = [publications] if isinstance(publications, str) else list(publications)
    if not names:
        raise ValueError("name at least one publication")
    return names


def pgoutput_options(
    publications: str | Iterable[str],
    *,
    proto_version: int = 1,
    messages: bool = False,
    binary: bool = False,
    streaming: bool | Literal["parallel"] = False,
    two_phase: bool = False,
    origin: Literal["any", "none"] = "any",
) -> dict[str, str]:
    """The plugin options for `start_logical` or the SQL interface. Names are taken exactly as given."""
    options = {
        "proto_version": str(proto_version),
        "publication_names": ",".join(map(identifier, publication_names(publications))),
    }
    # Defaults are left out, because older servers do not know these options.
    chosen = {"messages": messages, "binary": binary, "streaming": streaming, "two_phase": two_phase}
    options |= {name: "on" if value is True else value for name, value in chosen.items() if value}
    if origin != "any":
        options["origin"] = origin
    return options
