"""Bring a full-text index of one table up to date, in an SQLite file, and search it.

Usage: WALFERRY_NAME=shop WALFERRY_KAFKA_BOOTSTRAP_SERVERS=... python search_index.py TABLE FILE WORDS

The table needs a key. The place is stored with the index, so each run reads only what is new.
"""

import json
import sqlite3
import sys
from contextlib import closing

from walferry.consumer import Change, Consumer, Event, Truncation

SCHEMA = """
    CREATE TABLE IF NOT EXISTS place (id INTEGER PRIMARY KEY, place TEXT);
    CREATE TABLE IF NOT EXISTS keys (id INTEGER PRIMARY KEY, key TEXT UNIQUE);
    CREATE VIRTUAL TABLE IF NOT EXISTS documents USING fts5(words)"""


def remove(index: sqlite3.Connection, key: str) -> None:
    index.execute("DELETE FROM documents WHERE rowid = (SELECT id FROM keys WHERE key = ?)", [key])
    index.execute("DELETE FROM keys WHERE key = ?", [key])


def apply(index: sqlite3.Connection, event: Event) -> None:
    if isinstance(event, Truncation):
        index.execute("DELETE FROM documents")
        index.execute("DELETE FROM keys")
    elif isinstance(event, Change):
        if not event.table.key:
            sys.exit(f"{event.table} has no key, so a search could not name its rows.")
        if event.old_key:
            remove(index, json.dumps(event.old_key, default=bytes.hex))
        if event.values:
            key = json.dumps(event.key, default=bytes.hex)
            remove(index, key)
            number = index.execute("INSERT INTO keys (key) VALUES (?)", [key]).lastrowid
            words = " ".join(value for value in event.values if isinstance(value, str))
            index.execute("INSERT INTO documents (rowid, words) VALUES (?, ?)", [number, words])


def main(table: str, path: str, words: str) -> None:
    with closing(sqlite3.connect(path)) as index:
        index.executescript(SCHEMA)
        (place,) = index.execute("SELECT max(place) FROM place").fetchone()
        with Consumer.from_environment(tables=[table], place=place, text=True) as consumer:
            for batch in consumer.batches(until_caught_up=True):
                with index:
                    for event in batch:
                        apply(index, event)
                    index.execute("REPLACE INTO place VALUES (1, ?)", [consumer.place])
        phrase = '"' + words.replace('"', '""') + '"'
        search = (
            "SELECT key FROM documents JOIN keys ON id = documents.rowid WHERE words MATCH ? ORDER BY rank"
        )
        for (key,) in index.execute(search, [phrase]):
            print(key)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(*sys.argv[1:])
