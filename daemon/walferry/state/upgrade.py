"""Reading what earlier releases stored in a form that today's no longer writes.

Each function takes a stored value as JSON gives it, and returns it in today's form.
"""

from walferry.records.table import HiddenBy

_HIDDEN_BY_SUFFIX = {
    " (dropped or masked by a step)": HiddenBy.STEP,
    " (left out by a keep step)": HiddenBy.KEEP,
}


def hidden_column(stored: object) -> object:
    """Up to 0.2.0, a hidden column was `schema.table.column`, with a suffix if a step hid it."""
    if not isinstance(stored, str):
        return stored
    suffix = next((each for each in _HIDDEN_BY_SUFFIX if stored.endswith(each)), "")
    table, _, column = stored.removesuffix(suffix).rpartition(".")
    by = _HIDDEN_BY_SUFFIX.get(suffix, HiddenBy.SETTING)
    return {"hidden_as": {"table": table, "column": column, "by": by}, "names": [column]}
