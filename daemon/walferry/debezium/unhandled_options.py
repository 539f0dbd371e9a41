"""Deals with the options that no translator takes.

Each is ignored as harmless, or refused because walferry lacks the feature. Debezium silently ignores an
option that it does not know, and so do we, unless it looks like a misspelling of a real one. Its author then
expects an effect, such as a hidden column, that it does not have.
"""

import difflib
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from walferry.debezium.files import is_comment
from walferry.debezium.options import Options

_HIDING = re.compile(r".*(exclude|include\b|blacklist|whitelist|mask|truncate|fields$).*")
_HIDING_WORD = re.compile(r"exclude|blacklist|mask|redact")
_SLIP = 0.9
_RESEMBLANCE = 0.75

# Options that walferry lacks. Each has the reason for refusing it, then the values that are harmless.
_LACKING = {
    "converters": ("A custom converter is Java code that changes values.",),
    "column.propagate.source.type": ("walferry adds no source types to schemas.",),
    "datatype.propagate.source.type": ("walferry adds no source types to schemas.",),
    "include.schema.comments": ("walferry adds no comments to schemas.", "false"),
    "skip.messages.without.change": ("walferry publishes every update.", "false"),
    "money.fraction.digits": ("walferry gives money two decimal places.", "2"),
    "topic.delimiter": ("walferry joins the parts of a topic's name with dots.", "."),
    "topic.naming.strategy": (
        "walferry names a topic prefix.schema.table.",
        "io.debezium.schema.schematopicnamingstrategy",
    ),
    "sourceinfo.struct.maker": (
        "walferry writes Debezium's standard source block.",
        "io.debezium.connector.postgresql.postgressourceinfostructmaker",
    ),
    "source.struct.version": ("walferry writes Debezium's current source block.", "v2"),
    "transaction.metadata.factory": (
        "walferry writes Debezium's standard transaction block.",
        "io.debezium.pipeline.txmetadata.defaulttransactionmetadatafactory",
    ),
    "xmin.fetch.interval.ms": ("walferry leaves source.xmin null.", "0"),
    "slot.stream.params": ("walferry sets pgoutput's options itself; see WALFERRY_SKIP_ORIGINS.",),
    "snapshot.select.statement.overrides": (
        "walferry copies what the publication streams; give the publication a row filter.",
    ),
    "database.initial.statements": ("walferry runs no statements of yours; use ALTER ROLE ... SET.",),
    "database.sslfactory": (
        "It is Java code; name the certificates in sslrootcert, sslcert and sslkey.",
        "org.postgresql.ssl.libpqfactory",
        "org.postgresql.ssl.nonvalidatingfactory",
    ),
    "debezium.sink.type": ("walferry publishes only to Kafka.", "kafka"),
}

_HARMLESS = {
    "it only tunes Debezium or Kafka Connect": """
        tasks.max tasks.max.enforce max.batch.size max.queue.size* poll.interval.ms query.fetch.size errors.*
        retriable.restart.* slot.max.retries slot.retry.delay.ms status.update.interval.ms lsn.flush.*
        flush.lsn.source streaming.delay.ms schema.refresh.mode table.ignore.builtin database.tcpKeepAlive
        database.query.timeout.ms database.*Timeout database.ApplicationName connection.validation.*
        executor.* internal.* guardrail.* memory.management.* custom.* statistics.* topic.cache.size
        config.action.reload config.providers* connector.plugin.version offset.* offsets.* quarkus.*
        debezium.sink.kafka.* poll.dispatch.interval.ms queue.provider.type
        openlineage.* consumer.override.* admin.override.* *.converter.plugin.version
    """,
    "walferry delivers exactly once by itself": "exactly.once.support transaction.boundary*",
    "walferry stops at a change that it cannot publish, and skips none": "event.*.failure.handling.mode",
    "walferry copies tables in its own way, with `walferry snapshot` in the place of signals": """
        snapshot.* incremental.snapshot.* legacy.snapshot.* signal.* notification.* read.only
    """,
    "walferry lets go of WAL on a quiet database without writing to it": "heartbeat.action.query",
    "walferry never alters a publication or a table": """
        publication.autocreate.mode publish.via.partition.root replica.identity.autoset.values
    """,
    "a slot that walferry makes is a failover slot where the server has them": "slot.failover",
    "walferry writes no __debezium.context headers": "extended.headers.enabled",
    "Debezium does not use it in this configuration either": """
        database.history* schema.history.* database.server.id include.schema.changes database.include.list
        database.exclude.list database.whitelist database.blacklist topic.heartbeat.* heartbeat.topics.prefix
        topic.transaction transaction.topic header.converter.* predicates.*
    """,
}

# With those above, these are all the options of Debezium 3.7 and of Connect that shape or select records.
_TRANSLATED = """
    binary.handling.mode column.exclude.list column.include.list column.blacklist column.whitelist
    column.mask.hash.v2.sha.256.with.salt.x column.mask.with.8.chars column.truncate.to.8.chars
    decimal.handling.mode field.name.adjustment.mode heartbeat.interval.ms hstore.handling.mode
    include.unknown.datatypes interval.handling.mode key.converter message.key.columns
    message.prefix.exclude.list message.prefix.include.list plugin.name post.processors predicates
    provide.transaction.metadata publication.name schema.exclude.list schema.include.list schema.blacklist
    schema.whitelist schema.name.adjustment.mode skipped.operations slot.drop.on.stop slot.name snapshot.mode
    table.exclude.list table.include.list table.blacklist table.whitelist time.precision.mode
    tombstones.on.delete topic.prefix transforms unavailable.value.placeholder value.converter
    key.converter.schemas.enable value.converter.schemas.enable
"""
# Any name under these reaches the JDBC driver, a converter or Debezium Server.
_PASSED_ON = ("database.", "driver.", "key.converter.", "value.converter.", "debezium.")


def ignore_comments(options: Options) -> None:
    for name in filter(is_comment, options.names()):
        options.take(name)
        options.env_file.ignore(_without_salt(name), "it is a comment")


def account_for_rest(options: Options) -> None:
    for name, (why, *harmless) in _LACKING.items():
        options.only(name, *harmless, why=why)
    for name in options.names():
        for why, globs in _HARMLESS.items():
            if any(fnmatchcase(name, glob) for glob in globs.split()):
                options.ignore(name, why)
                break
    for name in options.names():
        if name.startswith(_PASSED_ON):
            options.refuse(name, "walferry does not know it, so it cannot tell whether records would change.")
    account_for_unknown(options, [*_TRANSLATED.split(), *_LACKING])


def account_for_unknown(options: Options, real: Iterable[str]) -> None:
    """Ignores or refuses each option that is left. `real` lists those that it may be a misspelling of."""
    real = list(real)
    for name in options.names():
        spelt = re.sub(r"[^a-z0-9.]+", ".", name.lower()).strip(".")
        meant = next(iter(difflib.get_close_matches(spelt, real, 1, _RESEMBLANCE)), "")
        if not meant and _HIDING_WORD.search(spelt):
            meant = next(iter(difflib.get_close_matches(spelt, filter(_HIDING.fullmatch, real), 1, 0)), "")
        shown = _without_salt(name)
        options.take(name)
        if not meant:
            options.env_file.ignore(options.prefix + shown, "Debezium and Connect ignore it too")
        elif _HIDING.fullmatch(meant) or difflib.SequenceMatcher(None, spelt, meant).ratio() >= _SLIP:
            leak = " What it should leave out may be getting published." if _HIDING.fullmatch(meant) else ""
            options.refuse(
                shown,
                f"Debezium ignores it, but it looks like a slip for {options.prefix}{meant}.{leak}",
                "correct its name in a copy of the file, or remove it to publish what Debezium does",
            )
        else:
            options.env_file.ignore(options.prefix + shown, "Debezium and Connect ignore it too")
            options.env_file.note(
                f"{options.prefix}{shown} has no effect. Was {options.prefix}{meant} meant?"
            )


def _without_salt(name: str) -> str:
    """A hash's salt is part of its option's name."""
    return re.sub(r"(?i)(salt\W).*", r"\1...", name)
