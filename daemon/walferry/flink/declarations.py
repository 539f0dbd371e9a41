"""The statements that declare a table: an `upsert-kafka` table over its topic, and a view of its rows.

`upsert-kafka` keeps the last record of each key, so it needs no old rows, and takes a row that is copied
again as an update. Flink's `debezium-json` format would need REPLICA IDENTITY FULL.
"""

from collections.abc import Container, Iterable

from walferry.errors import SetupError, escaped
from walferry.flink.types import FlinkType, flink_type
from walferry.records import Plan, PlanKind
from walferry.records.plans.envelope import DELETED_FIELD
from walferry.settings import Settings

_KEY_PREFIX = "key_"
"""It keeps a key column that is named `op` or `after` apart from the envelope's fields."""


def check_settings(settings: Settings) -> None:
    """Refuses the settings under which no table can be declared."""
    problems = []
    for name, chosen in (("FORMAT", settings.format), ("KEY_FORMAT", settings.key_format)):
        if chosen != "json":
            what = f"flink-sql declares plain JSON, and WALFERRY_{name} is {chosen}"
            problems.append(SetupError(what, fix=f"set WALFERRY_{name}=json"))
    if settings.on_truncate != "delete":
        what = f"under WALFERRY_ON_TRUNCATE={settings.on_truncate}, Flink would keep truncated rows"
        problems.append(SetupError(what, fix="set WALFERRY_ON_TRUNCATE=delete"))
    if settings.on_oversize == "trim":
        what = "under WALFERRY_ON_OVERSIZE=trim, Flink would store the placeholder as if it were a value"
        problems.append(SetupError(what, fix="set WALFERRY_ON_OVERSIZE=block"))
    if problems:
        raise SetupError.of_all(problems)


def why_no_rows(plan: Plan) -> SetupError | None:
    """Why a table's records do not stand for rows that Flink could keep by their key, if they do not."""
    table = plan.table
    if plan.kind is PlanKind.SKIPPED:
        return SetupError(f"table {table} has no topic", fix="remove its `skip` from WALFERRY_TRANSFORMS")
    if plan.kind is PlanKind.OUTBOX:
        return SetupError(
            f"the rows of table {table} are events, which choose their own topics",
            fix="declare each of those topics by hand, with Flink's `kafka` connector",
        )
    required = {column.name for column in table.columns if column.not_null}
    if not plan.key or not required.issuperset(plan.key):
        return SetupError(
            f"table {table} has no key of NOT NULL columns, by which Flink could keep its rows",
            fix="give it a primary key, or name such columns in WALFERRY_KEY_COLUMNS",
        )
    return None


def declare(plan: Plan, settings: Settings, native_columns: Container[str] = ()) -> str:
    """The statements for one table. Raises SetupError with every reason why they would be wrong."""
    if problem := why_no_rows(plan):
        raise problem
    problems = _table_problems(plan, settings)
    types: dict[str, FlinkType] = {}
    for column in plan.published:
        try:
            types[column.name] = flink_type(
                f"{plan.table}.{column.name}",
                column,
                plan.table.columns[column.position].type,
                is_key=column.name in plan.key,
                is_native=column.name in native_columns,
            )
        except SetupError as error:
            problems.append(error)
    if problems:
        raise SetupError.of_all(problems)
    caveat = f"-- This can differ from the table: {escaped(plan.incomparable)}\n" if plan.incomparable else ""
    return f"{caveat}{_topic_table(plan, settings, types)}\n\n{_view(plan, settings, types)}"


def _table_problems(plan: Plan, settings: Settings) -> list[SetupError]:
    table, problems = plan.table, []
    if steps := (*plan.key_steps, *plan.value_steps):
        problems.append(
            SetupError(
                f"the step `{steps[0]}` reshapes the records of {table}, which flink-sql cannot declare",
                fix="remove the step from WALFERRY_TRANSFORMS and reshape the rows in Flink; "
                "to hide a column, use WALFERRY_EXCLUDE_COLUMNS or WALFERRY_MASK_COLUMNS",
            )
        )
    if plan.shares_topic:
        problems.append(
            SetupError(
                f"topic {plan.topic} is meant for several tables, and Flink would read them all as {table}",
                fix="give the table a topic of its own, and no WALFERRY_ROUTE_KEY_FIELD",
            )
        )
    if settings.unchanged_toast == "placeholder" and not all(each.in_identity for each in table.columns):
        problems.append(
            SetupError(
                f"Flink would store the placeholder over a large value of {table} that an update left alone",
                fix="set WALFERRY_UNCHANGED_TOAST=reread",
            )
        )
    names = [str(table), *(column.name for column in plan.published)]
    problems += [
        SetupError(
            f"the name {name!r}, in table {escaped(str(table))}, has a character that cannot be printed",
            fix="rename it, or leave it out with WALFERRY_EXCLUDE_COLUMNS or WALFERRY_EXCLUDE_TABLES",
        )
        for name in names
        if not name.isprintable()
    ]
    return problems


def _topic_table(plan: Plan, settings: Settings, types: dict[str, FlinkType]) -> str:
    lines = []
    if settings.envelope == "flat":
        key = list(plan.key)
        lines += _fields(types, ",")
        if settings.flat_deletes == "rewrite":
            lines.append(f"{_name(DELETED_FIELD)} STRING,")
    else:
        key = [_KEY_PREFIX + name for name in plan.key]
        lines += _fields({_KEY_PREFIX + name: types[name] for name in plan.key}, ",")
        lines.append("`op` STRING,")
        if others := {name: each for name, each in types.items() if name not in plan.key}:
            lines += ["`after` ROW<", *_indented(_fields(others, "")), ">,"]
    lines.append(f"PRIMARY KEY ({', '.join(map(_name, key))}) NOT ENFORCED")
    return "\n".join(
        [
            f"CREATE TEMPORARY TABLE {_topic_name(plan)} (",
            *_indented(lines),
            ") WITH (",
            *_indented(_connector_options(plan, settings)),
            ");",
        ]
    )


def _fields(types: dict[str, FlinkType], end: str) -> list[str]:
    """One line for each field. `end` follows the last, in place of a comma."""
    lines = []
    for count, (name, flink) in enumerate(types.items(), start=1):
        separator = "," if count < len(types) else end
        comment = f"  -- {flink.note}" if flink.note else ""
        lines.append(f"{_name(name)} {flink.sql}{separator}{comment}")
    return lines


def _connector_options(plan: Plan, settings: Settings) -> list[str]:
    security = _security(settings)
    options = {
        "connector": "upsert-kafka",
        "topic": plan.topic or "",
        "properties.bootstrap.servers": settings.kafka_bootstrap_servers,
        "properties.isolation.level": "read_committed",
        **security,
        "key.format": "json",
        "key.json.timestamp-format.standard": "ISO-8601",
        "value.format": "json",
        "value.json.timestamp-format.standard": "ISO-8601",
        "value.fields-include": "EXCEPT_KEY",
    }
    if settings.envelope != "flat":
        options["key.fields-prefix"] = _KEY_PREFIX
    lines = ",\n".join(f"{_text(name)} = {_text(value)}" for name, value in options.items()).split("\n")
    if security:
        lines.insert(0, "-- Add the credentials and certificates of the job, as further properties.")
    return lines


def _security(settings: Settings) -> dict[str, str]:
    """How the cluster is reached, in the Java client's words. No other client property is ever printed."""
    chosen = {}
    if settings.kafka_msk_region:
        chosen = {"security.protocol": "SASL_SSL", "sasl.mechanism": "AWS_MSK_IAM"}
    for ours, theirs in (
        ("security.protocol", "security.protocol"),
        ("sasl.mechanism", "sasl.mechanism"),
        ("sasl.mechanisms", "sasl.mechanism"),
    ):
        if ours in settings.librdkafka:
            chosen[theirs] = settings.librdkafka[ours].get_secret_value().upper()
    if chosen.get("security.protocol", "PLAINTEXT") == "PLAINTEXT":
        return {}
    return {f"properties.{name}": value for name, value in chosen.items()}


def _view(plan: Plan, settings: Settings, names: Iterable[str]) -> str:
    if settings.envelope == "flat":
        columns = [_name(name) for name in names]
        condition = f" WHERE {_name(DELETED_FIELD)} <> 'true'" if settings.flat_deletes == "rewrite" else ""
    else:
        columns = [f"{_source_of(name, plan)} AS {_name(name)}" for name in names]
        condition = " WHERE `op` <> 'd'"
    selected = ",\n".join(_indented(columns))
    return (
        f"CREATE TEMPORARY VIEW {_name(str(plan.table))} AS SELECT\n{selected}\n"
        f"FROM {_topic_name(plan)}{condition};"
    )


def _source_of(column: str, plan: Plan) -> str:
    """A key column comes from the record's key, so that Flink knows that the view has the same key."""
    return _name(_KEY_PREFIX + column) if column in plan.key else f"`after`.{_name(column)}"


def _topic_name(plan: Plan) -> str:
    return _name(f"topic {plan.topic}")


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _name(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def _text(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
