"""Whether a topic can still equal its table after the steps have changed its keys or its values."""

from walferry.errors import SetupError
from walferry.records._kernel import Variant
from walferry.records.plans.keys import set_identity
from walferry.records.plans.row_reader import RowReader
from walferry.records.transforms.chain import TableLayout
from walferry.records.transforms.layout import Cell, RecordLayout


class StepVerdict:
    """Judges what the steps leave of a keyed table's records. It raises SetupError for an unusable key."""

    def __init__(
        self, layout: TableLayout, created: RecordLayout, key: tuple[str, ...], operations: frozenset[str]
    ) -> None:
        self.warnings: list[str] = []
        self.incomparable = ""
        """As `Plan.incomparable`."""
        self.has_unsent_key = False
        """PostgreSQL does not send a column of the key with a delete."""
        self.moved_by: tuple[Variant, ...] = (Variant.KEY,)
        """The keys whose change turns an update into a delete and a create."""
        self._layout, self._table, self._key = layout, layout.table, key
        self._first_key = tuple(column.name for column in layout.key_columns)
        self._named = f"the key {'+'.join(key)} that WALFERRY_TRANSFORMS gives {layout.table}"
        self._changes = operations & {"update", "delete"}
        if layout.table.key_facts:
            self._changes &= layout.table.key_facts.operations
        if created.key and created.key_steps:
            self._check_alike(created.key.outline())
            self._check_unique([cell for _, _, cell in created.key.cells()])
            self._check_sent()
            self._check_moves()
        if created.value_steps:
            self._check_value(created)

    def _fault(self, why: str, warning: str) -> None:
        self.incomparable = self.incomparable or f"WALFERRY_TRANSFORMS {why}"
        self.warnings.append(warning)

    def _check_alike(self, outline: object) -> None:
        for variant in (Variant.READ, Variant.UPDATE):
            key = self._layout.record(variant).key
            if key is None or key.outline() != outline:
                what = f"{self._named} differs by operation"
                raise SetupError(what, fix="make the key from columns", reason="table")

    def _check_unique(self, cells: list[Cell]) -> None:
        facts = self._table.key_facts
        faithful = {cell.column.name for cell in cells if cell.is_faithful}
        unique = [self._first_key, self._table.key, *(facts.unique if facts else ())]
        if not any(columns and faithful.issuperset(columns) for columns in unique):
            self._fault(
                "gives it a key that is not unique",
                f"{self._named} is not known to be unique. Rows that share it replace and delete each "
                "other's records, and a compacted topic keeps one; choose columns with a unique index",
            )

    def _check_sent(self) -> None:
        table = self._table
        identity = {column.name for column in table.columns if column.in_identity}
        self.has_unsent_key = bool(identity) and not identity.issuperset(self._key)
        fixes = [set_identity(table, "FULL")] if self.has_unsent_key else []
        if table.key_facts:
            fixes += [
                f"ALTER TABLE {partitions[0]} REPLICA IDENTITY FULL; and likewise for any other partition"
                for columns, partitions in table.key_facts.partition_identities
                if not columns.issuperset(self._key)
            ]
        if self._changes and fixes:
            self._fault(
                "gives it a key that its deletes do not carry",
                f"PostgreSQL does not send the old value of {self._named}, so deleted rows' records "
                f"stay in the topic; run: {fixes[0]}",
            )

    def _check_moves(self) -> None:
        """Debezium decides that a row has moved before any transform sees its key."""
        if self._layout.context.settings.compat != "debezium":
            return
        self.moved_by = (Variant.KEY_HEADER,) if self._first_key else ()
        is_followed = set(self._key) <= set(self._first_key)
        if "update" in self._changes and not self.has_unsent_key and not is_followed:
            self.warnings.append(
                f"an update that changes {self._named} leaves the old key in the topic, as in Debezium; "
                f"to have it deleted, set WALFERRY_KEY_COLUMNS={self._table}={'+'.join(self._key)}"
            )

    def _check_value(self, created: RecordLayout) -> None:
        if not created.value.cells():
            self._fault(
                "leaves no column in its values",
                f"after WALFERRY_TRANSFORMS, no column of {self._table} is left in its records' values",
            )
        has_tombstones = self._layout.context.settings.tombstones and not self.has_unsent_key
        if "delete" in self._changes and not has_tombstones and not RowReader(self._layout).shows_deletes:
            self._fault(
                "leaves nothing that marks a delete",
                f"after WALFERRY_TRANSFORMS, a delete from {self._table} looks like any other row; "
                "keep the field that marks it, or set WALFERRY_TOMBSTONES=true",
            )
