"""Puts the decimal point right in `money` that lies within an array, a composite or a range.

PostgreSQL stores a count of the currency's smallest unit, and `lc_monetary` says where the point goes. Our
sessions print money in the C locale, which always shows two places. Other currencies get a plain number here.
"""

import re
from itertools import chain, repeat

from walferry.records.table import PgType
from walferry.records.types import literals

_MONEY = re.compile(rb"-?\$[\d,]+\.\d\d")
_ELEMENT = re.compile(rb'"(?:[^"\\]|\\.)*+"|[^,{}"]+', re.DOTALL)
_ATTRIBUTE = re.compile(rb'(?<=[(,])(?:"(?:[^"]|"")*+"|[^,()"]*)')
_BOUND = re.compile(rb'"(?:[^"]|"")*+"|[^,()\[\]{}"]+')
_ESCAPED = re.compile(rb'["\\](.)', re.DOTALL)
_TO_ESCAPE = re.compile(rb'["\\]')


def with_true_amounts(pg_type: PgType, text: bytes) -> bytes:
    """PostgreSQL's text of a value of a type that has `money_parts`, or of money itself."""
    parts = pg_type.money_parts
    if not parts:
        is_money = _MONEY.fullmatch(text)
        return literals.money_in(text, pg_type.modifier, pg_type.modifier) if is_money else text
    if pg_type.kind == "c":
        types = chain(parts, repeat(None))  # a change may be from before an attribute was dropped
        return _ATTRIBUTE.sub(lambda found: _member(next(types), found[0], rb"\g<0>\g<0>"), text)
    if pg_type.element:
        return _ELEMENT.sub(lambda found: _member(parts[0], found[0], rb"\\\g<0>"), text)
    return _BOUND.sub(lambda found: _member(parts[0], found[0], rb"\g<0>\g<0>"), text)


def _member(pg_type: PgType | None, text: bytes, escape: bytes) -> bytes:
    """`escape` is what stands for a quote or a backslash within quotes."""
    if pg_type is None:
        return text
    if not text.startswith(b'"'):
        return with_true_amounts(pg_type, text)
    inner = _ESCAPED.sub(rb"\1", text[1:-1])
    mended = with_true_amounts(pg_type, inner)
    if mended == inner:
        return text
    return b'"' + _TO_ESCAPE.sub(escape, mended) + b'"' if pg_type.money_parts else mended
