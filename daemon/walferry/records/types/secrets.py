"""Guesses from a column's name whether it holds a secret, such as a password, a token or a card number."""

import re
from functools import lru_cache

from walferry.records.table import Column, Table
from walferry.records.types.types import CHARACTER_TYPES, type_name

_SECRET = re.compile(
    r"(.*_)?("
    r"pass_?(words?|wd|phrase|hash)|pwd|secrets?|credentials?|ssn|cvv|cvc|(credit_)?card_number"
    r"|(api|access|private|secret|session|signing|encryption|hmac|master|auth|app)_?keys?"
    r"|session_data"
    r"|(api|access|auth|authentication|bearer|confirmation|password|refresh|remember|reset|session)_?tokens?"
    r")(_?(hash|digest|salt|encrypted))?|token"
)
_TABLE_OF_SECRETS = re.compile(r"(.*_)?(session|(auth|access)?token|api_?key)s?")
_ITS_SECRET = ("key", "sid", "session_id")


def looks_secret(table: Table, column: Column) -> bool:
    if type_name(column.type) not in (*CHARACTER_TYPES, "bytea", "uuid"):
        return False
    name = _words(column.name)
    return bool(
        _SECRET.fullmatch(name) or (name in _ITS_SECRET and _TABLE_OF_SECRETS.fullmatch(_words(table.name)))
    )


@lru_cache(4096)  # thousands of tables can have the same columns
def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).lower()
