"""Remove the cached files of each row that changes, until Ctrl-C.

Usage: WALFERRY_NAME=shop WALFERRY_KAFKA_BOOTSTRAP_SERVERS=... python cache_invalidator.py FOLDER [TABLE...]

The application caches row 7 of public.orders in the file FOLDER/public.orders/7.cached. The past does not
matter to an empty cache, so this empties it, starts from now, and stores no place.
"""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from walferry.consumer import AsyncConsumer, Change, Event, SchemaChange


def remove(folder: Path, pattern: str) -> None:
    for file in folder.glob(f"{pattern}.cached"):
        file.unlink(missing_ok=True)


def outdated(event: Event) -> set[str]:
    """Patterns for the files that this event makes wrong."""
    table = event.old if isinstance(event, SchemaChange) else event.table
    if table is None:
        return set()
    names = {"*"}
    if isinstance(event, Change) and table.key:
        names = {quote(",".join(map(str, key)), safe=",") for key in (event.key, event.old_key) if key}
    return {f"{quote(str(table), safe='')}/{name}" for name in names}


async def main(folder: Path, tables: list[str]) -> None:
    async with AsyncConsumer.from_environment(tables=tables, start="now") as consumer:
        await consumer.connect()  # "now" is this moment, so what is cached after the next line is watched
        await asyncio.to_thread(remove, folder, "*/*")
        print("watching", flush=True)
        async for batch in consumer.batches(1000):
            async for event in batch:
                for pattern in outdated(event):
                    await asyncio.to_thread(remove, folder, pattern)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with suppress(KeyboardInterrupt):
        asyncio.run(main(Path(sys.argv[1]), sys.argv[2:]))
