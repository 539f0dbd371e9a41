"""The daemon's decisions about a real slot and catalog, without Kafka, so that a test of them is quick."""

import json
from collections import defaultdict

from tests.integration.keys.tables import settings
from walferry.pipeline.schema.catalog_reader import CatalogReader
from walferry.privacy.known_tables import Remembered
from walferry.protocol import Begin, Insert, Relation, Type
from walferry.records import Encoder, Planner
from walferry.replication import SqlSlots, pgoutput_options
from walferry.replication.copying import copy_lines, select_rows
from walferry.state.table_definition import DEFINITION_JSON


class Follower:
    """`streamed` and `copied` hold each table's rows by its name, and `warnings` what was said of them."""

    def __init__(self, connection, slot, **given):
        self._connection, self._slot, self._stored = connection, slot, {}
        self.streamed, self.warnings, self._unpublished = defaultdict(list), [], {}
        self.faults, self.expects_faults = {}, False
        connection.execute("SELECT pg_create_logical_replication_slot(%s, 'pgoutput')", [slot])
        self.restart(**given)
        self.look()

    def restart(self, **given):
        """With other settings, if any are given. Nothing is kept but what the checkpoint would store."""
        if given:
            self._settings = settings(slot=self._slot, **given)
        stored = {oid: DEFINITION_JSON.validate_json(text) for oid, text in self._stored.items()}
        self._planner = Planner(self._settings, "db", None)
        remembered = Remembered(stored, self._unpublished)
        self._reader, self.tables = CatalogReader(self._settings, self._planner, stored, None, remembered), {}

    def reset_in_another_database(self):
        stored = {oid: DEFINITION_JSON.validate_json(text) for oid, text in self._stored.items()}
        remembered = Remembered(stored, self._unpublished, is_same_database=False)
        self._reader = CatalogReader(self._settings, self._planner, {}, None, remembered)
        self.tables, self._stored = {}, {}
        self.look()

    def store_as_0_2_0(self):
        """For columns that the privacy settings hide."""
        for oid, text in self._stored.items():
            stored = json.loads(text)
            hidden = stored["hidden"].items()
            stored["hidden"] = {number: "{table}.{column}".format(**it["hidden_as"]) for number, it in hidden}
            (stored["history"] or {}).pop("newly_named", None)
            self._stored[oid] = json.dumps(stored)

    def store_as_format_1(self):
        self.store_as_0_2_0()
        new = {"shape": None, "history": None}
        self._stored = {oid: json.dumps(json.loads(text) | new) for oid, text in self._stored.items()}

    def look(self):
        update = self._reader.look(self._connection)
        assert self.expects_faults or not update.faults
        self.faults, self._unpublished = update.faults, update.unpublished_hidden
        self.tables = {
            oid: each for oid, each in self.tables.items() if oid not in update.gone
        } | update.tables
        self._stored |= {
            oid: DEFINITION_JSON.dump_json(each.definition) for oid, each in update.tables.items()
        }
        self.warnings += [warning for each in update.tables.values() for warning in each.plan.warnings]

    def catch_up(self):
        self.look()
        self._connection.execute("SELECT pg_logical_emit_message(true, 'flush', '')")
        [(end,)] = self._connection.execute("SELECT pg_current_wal_flush_lsn()::text")
        with SqlSlots(self._connection).peek(self._slot, pgoutput_options("p")) as pending:
            changes = list(pending)
        encoder, types, described = Encoder(self._planner), {}, []
        for change in changes:
            match message := change.message:
                case Type():
                    types[message.oid] = message
                case Relation():
                    described.append(message)
                case Begin():
                    encoder.begin(message.xid, message.final_lsn, 0)
                case Insert():
                    if described:
                        encoder.plans[message.relation_oid] = self._plan(types, *described)
                    records, described = [], []
                    encoder.rows([b"w" + change.lsn.to_bytes(8) * 2 + bytes(8) + change.data], 0, records)
                    for topic, _, value, _ in records:
                        self.streamed[topic.rpartition(".")[2]].append(json.loads(value)["after"])
        self._connection.execute("SELECT pg_replication_slot_advance(%s, %s::pg_lsn)", [self._slot, end])
        self.look()
        self._stored = {oid: text for oid, text in self._stored.items() if oid in self.tables}

    def copied(self):
        rows = {}
        for table in self.tables.values():
            published = table.source.published
            queries = [select_rows(published, leaf) for leaf in published.leaves]
            lines = [line for it in queries for chunk in copy_lines(self._connection, it) for line in chunk]
            rows[published.name] = [json.loads(each[2])["after"] for each in table.plan.copied(lines, 1)]
        return rows

    def _plan(self, types, relation, partition=None):
        if partition:
            self._reader.note_partition(self._connection, relation.oid, partition, types)
            self.look()
        today = self.tables.get(relation.oid)
        if today and today.source.relation == relation:
            return today.plan
        past = self._reader.plan_past(self._connection, relation, types)
        if self._reader.is_outdated:
            self.look()
        return past.plan
