"""Reading what earlier releases stored in a form that today's no longer writes.

Each function takes a stored value as JSON gives it, and returns it in today's form.
"""

from typing import Any

from walferry.records.table import HiddenBy
from walferry.replication.copying import TIDS_IN_A_PAGE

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


def definition(stored: dict[str, object]) -> dict[str, object]:
    """Up to 0.2.0, a table that had no plan was one with an empty digest."""
    return {"is_planned": bool(stored.get("selection")), **stored}


def table_state(stored: dict[str, object]) -> dict[str, object]:
    """Up to 0.2.0, one text said whether a copy was cancelled, given up, or the one and then the other."""
    text = stored.get("incomplete")
    if not isinstance(text, str):
        return stored
    given_up = text.removeprefix("cancelled").removeprefix(", and then ")
    return {"is_cancelled": text.startswith("cancelled"), "given_up": given_up or None, **stored}


def is_format_1_table(stored: dict[str, object]) -> bool:
    return "name" in stored


def format_1_table(stored: dict[str, Any]) -> dict[str, object]:
    """Release 0.1.0 kept a table's definition in its `table:` record, and copied a leaf's pages in order."""
    state = {**table_state(stored), "definition": definition(stored)}
    if copying := stored.get("copying"):
        leaves = {oid: _format_1_leaf(leaf) for oid, leaf in copying["leaves"].items()}
        state["copying"] = {**copying, "leaves": leaves}
    return state


def _format_1_leaf(stored: dict[str, Any]) -> dict[str, object]:
    page = stored.get("next_page")
    return {**stored, "landed": [(0, page * TIDS_IN_A_PAGE)]} if page else stored
