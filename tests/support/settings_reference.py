"""Writes the manual's tables of settings, and the names in the chart's schema, from the settings classes.

Run it as `python -m tests.support.settings_reference`.
"""

import inspect
import re
from pathlib import Path

from pydantic import ByteSize

from walferry.settings import Settings
from walferry.settings.environment import NAMES

ROOT = Path(__file__).parents[2]
PAGES = (ROOT / "docs" / "settings.md", ROOT / "docs" / "from-debezium.md")
SCHEMA = ROOT / "helm" / "walferry" / "values.schema.json"

# These exist only to match Debezium, so they are on its page instead of in their classes' tables.
DEBEZIUM_ONLY = ("compat", "interval_mode", "binary_mode", "hstore_mode", "unknown_types", "hash_method")

# A comment before each of the manual's tables names its class, or DEBEZIUM_ONLY.
_TABLE = re.compile(r"^<!-- generated from (\w+) -->\n(?:\|.*\n)*", re.MULTILINE)
_SCHEMA_NAMES = re.compile(r'("settingName": .*?"enum": \[\n).*?(\n *\])', re.DOTALL)
_DEFAULTS = Settings(postgres_url="dbname=any", kafka_bootstrap_servers="any")


def _default(name):
    field, value = Settings.model_fields[name], getattr(_DEFAULTS, name)
    if field.is_required():
        return "required"
    if field.default_factory is None:
        value = field.default  # as it is written, such as 1Gi
    elif not field.default_factory_takes_validated_data:
        return ""  # it depends on the machine
    if value in (None, "", ()):
        return ""
    if isinstance(value, ByteSize):
        return f"`{value.human_readable().replace('.0', '').removesuffix('B')}`"
    if isinstance(value, bool):
        return f"`{str(value).lower()}`"
    return f"`{','.join(value) if isinstance(value, tuple) else value}`"


def _names(source):
    if source == "DEBEZIUM_ONLY":
        return DEBEZIUM_ONLY
    [group] = [each for each in Settings.__mro__ if each.__name__ == source]
    return [
        name
        for name in inspect.get_annotations(group)
        if name in NAMES.values() and name not in DEBEZIUM_ONLY
    ]


def _table(marker):
    lines = [f"<!-- generated from {marker[1]} -->", "| Setting | Default | Meaning |", "| --- | --- | --- |"]
    for name in _names(marker[1]):
        row = f"| `{name.upper()}` | {_default(name)} | {Settings.model_fields[name].description} |"
        lines.append(row.replace("|  |", "| |"))
    return "\n".join([*lines, ""])


def generated():
    """The text that each file should have."""
    names = ",\n".join(f'            "{name}"' for name in sorted(map(str.upper, NAMES.values())))
    texts = {page: _TABLE.sub(_table, page.read_text()) for page in PAGES}
    return texts | {SCHEMA: _SCHEMA_NAMES.sub(rf"\1{names}\2", SCHEMA.read_text())}


if __name__ == "__main__":
    for file, text in generated().items():
        file.write_text(text)
