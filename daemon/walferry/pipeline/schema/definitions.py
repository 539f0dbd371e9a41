"""A table that the pipeline carries: what the catalog says, its plan, and the definition to store."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace

from walferry.pipeline.core.table_store import CarriedTable
from walferry.pipeline.schema.record_settings import key_shape, omissions, value_settings
from walferry.postgres.catalog import SourceTable
from walferry.postgres.types import CatalogType
from walferry.records import PgType, Plan, PlanKind
from walferry.settings import Settings
from walferry.sharing import StampedColumns, shared, shared_mapping
from walferry.state.table_definition import (
    ColumnDefinition,
    ColumnHistory,
    HiddenColumn,
    LeafState,
    Shape,
    TableDefinition,
    TypeDefinition,
)


def only_learns_key_id(stored: TableDefinition, before: CarriedTable, now: CarriedTable) -> bool:
    """Whether the table is as it was, and its keys' schema id has just become known."""
    is_same = before.source is now.source and before.plan is now.plan
    return is_same and stored.key_schema_id is None and now.definition.key_schema_id is not None


def define(
    source: SourceTable,
    plan: Plan,
    settings: Settings,
    old: TableDefinition | None = None,
    hidden: Mapping[int, HiddenColumn] | None = None,
    history: ColumnHistory | None = None,
) -> TableDefinition:
    published, shape = source.published, _shape(source, plan, settings)
    # The stored id stays until the registry gives another, unless the keys have a new schema anyway.
    keeps_id = old and old.shape and (old.topic, old.shape.key_schema) == (plan.topic, shape.key_schema)
    listed = sorted(published.columns) if published.has_column_list else None
    return TableDefinition(
        name=str(source.table),
        topic=plan.topic,
        key=source.table.key,
        selection=_digest(
            plan.topic,
            key_shape(plan, settings),
            published.row_filter,
            listed,
            sorted(published.operations),
            *plan.value_steps,
        ),
        columns=_digest(
            [(column.name, column.type.name, column.type.modifier) for column in source.table.columns]
        ),
        hidden=dict(hidden or {}),
        history=history,
        leaves={
            leaf.oid: LeafState(filenode=leaf.filenode, memberships=leaf.memberships)
            for leaf in published.leaves
        },
        shape=shape,
        key_schema_id=old.key_schema_id if old and keeps_id else None,
        is_skipped=plan.kind is PlanKind.SKIPPED,
    )


def _shape(source: SourceTable, plan: Plan, settings: Settings) -> Shape:
    traces, attributes = source.traces, source.definition.attributes
    written = {column.name: column for column in plan.published}
    key_numbers = {attributes[name].number for name in plan.key}
    traced = dict(traces.columns)
    columns = {
        attributes[column.name].number: ColumnDefinition(
            name=column.name,
            declared=traced[column.name].declared,
            type=_without_labels(column.type),
            stamp=traced[column.name].stamp,
            is_omitted=column.name not in written,
            is_hidden=column.name in written and written[column.name].hidden,
        )
        for column in source.table.columns
    }
    return Shape(
        columns=StampedColumns(columns),
        last_number=traces.last_number,
        types={oid: _type(traces.types[oid]) for name in written for oid in traced[name].types},
        key=plan.key,
        key_settings=_digest(key_shape(plan, settings, with_types=False)),
        key_schema=_digest(plan.key_schema),
        key_indexes=frozenset(
            oid for numbers, oids in traces.unique_indexes if numbers <= key_numbers for oid in oids
        ),
        value_steps=plan.value_steps,
        rows=_digest(source.published.row_filter, sorted(source.published.operations)),
        publications=traces.publications,
        schema_xmins=source.published.schema_xmins,
        value_settings=shared_mapping(
            {name: _digest(value) for name, value in value_settings(plan, settings).items()}
        ),
        functions=shared_mapping(
            {call.function.reference: call.function.digest for call in plan.function_calls}
        ),
        omissions=shared(omissions(plan, settings)),
    )


def _type(user_type: CatalogType) -> TypeDefinition:
    labels = {int(oid): (label, xmin) for oid, label, xmin in user_type.labels}
    return TypeDefinition(labels=labels, attributes=tuple(user_type.attributes))


def _without_labels(pg_type: PgType) -> PgType:
    element = pg_type.element and _without_labels(pg_type.element)
    return shared(replace(pg_type, labels=(), schema="", element=element))


def _digest(*values: object) -> str:
    return shared(hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16])
