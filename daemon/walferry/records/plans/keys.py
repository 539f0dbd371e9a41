"""Whether a key can be trusted: it must be unique at every moment, and sent with every delete."""

from collections.abc import Sequence

from walferry.errors import SetupError
from walferry.records.table import KeyFacts, Table
from walferry.settings.records import RecordSettings

_PARTITIONS_NAMED = 20


class KeyVerdict:
    """Judges a table's key. It raises SetupError for an unusable key, and collects warnings for a weak one.

    The facts come from the catalog, so a table that is known only from an older Relation message is not
    judged.
    """

    def __init__(self, table: Table, key: Sequence[str], settings: RecordSettings) -> None:
        self.warnings: list[str] = []
        self.may_repeat = False
        """Two rows can share the key, so a delete may have removed the key of a row that is still there."""
        self._table, self._key = table, key
        if facts := table.key_facts:
            changes = facts.operations - set(settings.skip_operations)
            self._check_generated(facts)
            if changes & {"update", "delete"}:
                self._check_partitions(facts)
                self._check_unique(facts, is_compatible=settings.compat == "debezium")

    def _check_generated(self, facts: KeyFacts) -> None:
        if self._key or not facts.unsent_generated:
            return
        fix = (
            "set publish_generated_columns = stored on its publication"
            if facts.can_send_generated
            else f"key it by ordinary columns, or run: {set_identity(self._table, 'FULL')}"
        )
        self.warnings.append(
            f"table {self._table} is published without a key, and its updates and deletes cannot name their "
            f"rows: PostgreSQL does not send the generated column {', '.join(facts.unsent_generated)}; {fix}"
        )

    def _check_partitions(self, facts: KeyFacts) -> None:
        """A partition does not inherit its table's replica identity, and its own decides what is sent."""
        table = self._table
        needed = self._key or [column.name for column in table.columns if column.in_identity]
        lacking = [
            (partition, [name for name in needed if name not in identity])
            for identity, partitions in facts.partition_identities
            if not identity.issuperset(needed)
            for partition in partitions
        ]
        if not lacking:
            return
        (first, columns), others = lacking[0], len(lacking) - 1
        which = f"partition {first}" + (f", and of {others} more," if others else "")
        what = f"the deletes of {which} do not carry {', '.join(columns)}"
        alters = (f"ALTER TABLE {name} REPLICA IDENTITY FULL;" for name, _ in lacking[:_PARTITIONS_NAMED])
        fix = f"run: {' '.join(alters)}"
        if len(lacking) > _PARTITIONS_NAMED:
            fix += " and likewise for the rest"
        if not self._key:
            self.warnings.append(f"{what}, so the old rows of {table} have nulls there; {fix}")
            return
        raise SetupError(
            f"{what}, which is in the key of {table}",
            why="A partition has a replica identity of its own. A deleted row would stay in the topic.",
            fix=fix,
            reason="table",
        )

    def _check_unique(self, facts: KeyFacts, *, is_compatible: bool) -> None:
        table, key = self._table, set(self._key)
        if not key or (table.key and key >= set(table.key)) or any(key >= each for each in facts.unique):
            return
        is_deferred = any(key >= each for each in facts.deferrable)
        # With Debezium, a key that rows share is a common way to choose their partition in Kafka.
        self.may_repeat = is_deferred or not is_compatible
        lack = "is unique only by a deferrable constraint" if is_deferred else "is not known to be unique"
        remedy = ", so each delete has the topic compared with the table" if self.may_repeat else ""
        self.warnings.append(
            f"the key {'+'.join(self._key)} that WALFERRY_KEY_COLUMNS gives {table} {lack}. Rows that share "
            f"it replace and delete each other's records{remedy}; choose NOT NULL columns that have a "
            "unique index which is not deferrable"
        )


def set_identity(table: Table, identity: str) -> str:
    name = ".".join('"' + part.replace('"', '""') + '"' for part in (table.schema, table.name))
    return f"ALTER TABLE {name} REPLICA IDENTITY {identity};"
