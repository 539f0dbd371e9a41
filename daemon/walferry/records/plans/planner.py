"""Builds each table's plan, and runs the checks that need all tables, such as for topics that clash."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from walferry.errors import SetupError
from walferry.records._kernel import Variant
from walferry.records.formats import formats
from walferry.records.formats.store import SchemaStore
from walferry.records.plans import topics
from walferry.records.plans.columns import Columns
from walferry.records.plans.events import Events
from walferry.records.plans.metadata import ConsumerMetadata
from walferry.records.plans.outbox import OutboxPlan
from walferry.records.plans.plan import Context, Plan, SkippedPlan
from walferry.records.plans.row_routed import RowRoutedPlan
from walferry.records.plans.table_plan import TablePlan
from walferry.records.table import Table
from walferry.records.transforms.chain import TableLayout
from walferry.records.types.types import TypeTable
from walferry.settings.records import RecordSettings
from walferry.settings.values import Pattern, matches_any
from walferry.sharing import shared


class Planner:
    """Builds a pipeline's plans, and remembers which topics they use.

    A plan whose format uses a registry can write records only after `Registry.register` has been given it.
    """

    def __init__(self, settings: RecordSettings, database: str, schemas: SchemaStore | None) -> None:
        by_name = formats(schemas, exact_numbers=settings.json_mode == "embedded")
        self.settings = settings
        self._context = Context(settings, database, TypeTable(settings), by_name)
        self.size_limits = self._context.size_limits
        self.events = Events(self._context)
        self.event_topics = tuple(self.events.topics.values())
        self._event_owners = {
            topics.clash_name(topic): kind.value for kind, topic in self.events.topics.items()
        }
        self.metadata = ConsumerMetadata(settings) if settings.consumer_metadata else None
        if self.metadata:
            self._event_owners[topics.clash_name(self.metadata.topic)] = "the definitions of tables"
        self._owners = dict(self._event_owners)
        self._users: dict[str, tuple[int, ...]] = {}

    def plan(self, table: Table) -> Plan:
        plan = self._plan(table)
        if self.metadata:
            self.metadata.attach(plan)
        return plan

    def _plan(self, table: Table) -> Plan:
        if matches_any(self.settings.outbox_tables, str(table)):
            return OutboxPlan(table, self._context, self._owners)
        route = topics.route(table, self.settings)
        columns = Columns(table, self.settings, self._context.types)
        published = shared(tuple(columns.published.values()))
        layout = TableLayout(table, route, self._context, published, shared(columns.key()))
        created = layout.record(Variant.CREATE)
        if created.is_skipped:
            return SkippedPlan(table, frozenset(created.matched))
        if created.topic_cell:
            return RowRoutedPlan(layout, created, columns, self._owners)
        plan = TablePlan(layout, created, columns)
        name = topics.clash_name(plan.route.topic)
        self._owners[name] = f"table {table}"
        self._users[name] = tuple({*self._users.get(name, ()), table.oid})
        return plan

    def forget(self, oids: Collection[int]) -> None:
        """Frees the topics of these tables. Call it only once no more of their changes can arrive."""
        for name, users in list(self._users.items()):
            self._users[name] = tuple(oid for oid in users if oid not in oids)
            if not self._users[name] and name not in self._event_owners:
                del self._users[name], self._owners[name]
        self._context.types.forget()

    def check(self, plans: Sequence[Plan]) -> list[SetupError]:
        sharing: defaultdict[str, dict[str, Plan]] = defaultdict(dict)
        for plan in plans:
            if plan.topic is not None:
                sharing[topics.clash_name(plan.topic)][str(plan.table)] = plan
        problems = []
        for name, by_table in sharing.items():
            group = list(by_table.values())
            if name in self._event_owners:
                plan = group[0]
                what = f"table {plan.table} and {self._event_owners[name]} would share topic {plan.topic}"
                problems.append(SetupError(what, fix=_send_elsewhere(plan)))
            elif len(group) > 1 and (problem := _sharing_problem(group)):
                problems.append(problem)
        return problems

    def unmatched(self, tables: Sequence[Table], excused: Collection[str] = ()) -> list[SetupError]:
        """An error for each pattern that matches nothing, except the `SETTING=pattern` items in `excused`."""
        return [
            SetupError(
                f"{pattern.text!r} in WALFERRY_{setting} matches no published {kind}",
                why="With a misspelt pattern, records would have a shape or values that you did not mean.",
                fix="correct the pattern, or remove it",
            )
            for setting, patterns, candidates, kind in self._uses(tables)
            for pattern in patterns
            if f"{setting}={pattern.text}" not in excused and not any(map(pattern.matches, candidates))
        ]

    def patterns(self, matching: Collection[str] | None = None) -> frozenset[str]:
        """The patterns that shape records, as `SETTING=pattern`: all, or those that match a given name."""
        return frozenset(
            f"{setting}={pattern.text}"
            for setting, patterns, *_ in self._uses([])
            for pattern in patterns
            if matching is None or any(map(pattern.matches, matching))
        )

    def _uses(self, tables: Sequence[Table]) -> Sequence[tuple[str, Sequence[Pattern], list[str], str]]:
        settings = self.settings
        names = [str(table) for table in tables]
        columns = [f"{table}.{column.name}" for table in tables for column in table.columns]
        routable = names + [topics.default_topic(table, settings) for table in tables]
        column, table = "column (as schema.table.column)", "table (as schema.table)"
        return (
            ("EXCLUDE_COLUMNS", settings.exclude_columns, columns, column),
            ("HASH_COLUMNS", settings.hash_columns, columns, column),
            ("MASK_COLUMNS", _patterns(settings.mask_columns), columns, column),
            ("TRUNCATE_COLUMNS", _patterns(settings.truncate_columns), columns, column),
            ("KEY_COLUMNS", _patterns(settings.key_columns), names, table),
            ("OUTBOX_TABLES", settings.outbox_tables, names, table),
            ("TOPIC_ROUTES", _patterns(settings.topic_routes), routable, f"{table}, nor its topic"),
        )


def _patterns(pairs: Iterable[tuple[Pattern, str]]) -> tuple[Pattern, ...]:
    return tuple(pattern for pattern, _ in pairs)


def _send_elsewhere(plan: Plan) -> str:
    return f"send one elsewhere, as with WALFERRY_TOPIC_ROUTES={plan.table}=ANOTHER-TOPIC"


def _sharing_problem(group: list[Plan]) -> SetupError | None:
    first = group[0]
    tagged: dict[str | None, Plan] = {}
    for plan in group:
        tables = f"tables {first.table} and {(group[1] if plan is first else plan).table}"
        if plan.topic != first.topic:
            return SetupError(
                f"{tables} would have the topics {first.topic} and {plan.topic}",
                why="Kafka refuses two topics whose names differ only in '.' against '_'.",
                fix=_send_elsewhere(plan),
            )
        if plan.route is None or not plan.route.routed:
            return SetupError(
                f"{tables} would share topic {plan.topic}",
                why="Their rows would overwrite each other.",
                fix=_send_elsewhere(plan),
            )
        if bool(plan.key) != bool(first.key):
            return SetupError(
                f"{tables} are routed to topic {plan.topic}, but only one has a key",
                why="Keyed rows need a compacted topic, which takes no record without a key.",
                fix=_send_elsewhere(plan),
            )
        if plan.key and first.route and plan.route.tag_fields != first.route.tag_fields:
            return SetupError(
                f"{tables} are routed to topic {plan.topic}, but their keys have different constant fields",
                why="A sweep of one could not tell the other's keys from its own.",
                fix="add one field to the keys of both, as the step `key add source={table}` does",
            )
        twin = tagged.setdefault(plan.route.tag, plan)
        if plan.key and twin is not plan:
            return SetupError(
                f"tables {twin.table} and {plan.table} are routed to {plan.topic} with keys of one form",
                why="Their rows would overwrite each other, and a sweep of one would delete the other's.",
                fix="keep them apart with a field in the key, as with WALFERRY_ROUTE_KEY_FIELD=source"
                if plan.route.tag is None
                else f"make WALFERRY_ROUTE_KEY_VALUES differ for them: both get {plan.route.tag!r}",
            )
    return None
