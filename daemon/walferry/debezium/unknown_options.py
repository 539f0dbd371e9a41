"""Handles *strays*: options that Debezium and Connect do not know, and silently ignore.

Most are listed as ignored. One that looks like a misspelling of a real option is refused, because its author
expects an effect, such as a hidden column, that it does not have.
"""

import difflib
import re
from collections.abc import Iterable

from walferry.debezium.sheet import Options

_HIDING = re.compile(r".*(exclude|include\b|blacklist|whitelist|mask|truncate|fields$).*")
_HIDING_WORD = re.compile(r"exclude|blacklist|mask|redact")
_SLIP = 0.9
_RESEMBLANCE = 0.75


def account_for(options: Options, names: Iterable[str], real: Iterable[str]) -> None:
    """Ignores or refuses each of `names`. `real` lists the valid options that it may be a misspelling of."""
    real = list(real)
    for name in names:
        spelt = re.sub(r"[^a-z0-9.]+", ".", name.lower()).strip(".")
        meant = next(iter(difflib.get_close_matches(spelt, real, 1, _RESEMBLANCE)), "")
        if not meant and _HIDING_WORD.search(spelt):
            meant = next(iter(difflib.get_close_matches(spelt, filter(_HIDING.fullmatch, real), 1, 0)), "")
        shown = re.sub(r"(?i)(salt\W).*", r"\1...", name)  # a hash's salt is part of its option's name
        options.take(name)
        if not meant:
            options.sheet.ignore(options.prefix + shown, "Debezium and Connect ignore it too")
        elif _HIDING.fullmatch(meant) or difflib.SequenceMatcher(None, spelt, meant).ratio() >= _SLIP:
            leak = " What it should leave out may be getting published." if _HIDING.fullmatch(meant) else ""
            options.refuse(
                shown,
                f"Debezium ignores it, but it looks like a slip for {options.prefix}{meant}.{leak}",
                "correct its name in a copy of the file, or remove it to publish what Debezium does",
            )
        else:
            options.sheet.ignore(options.prefix + shown, "Debezium and Connect ignore it too")
            options.sheet.note(f"{options.prefix}{shown} has no effect. Was {options.prefix}{meant} meant?")
