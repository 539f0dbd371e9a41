"""A program that follows the manual of `walferry.consumer` in release 0.2.0. Every version runs this file.

It reads on from the place in its argument, and prints as JSON what it got.
"""

import json
import sys

from walferry.consumer import Change, Consumer, Truncation

if __name__ == "__main__":
    changes, emptied, doubts = [], [], []
    with Consumer.from_environment(place=sys.argv[1] or None) as consumer:
        for batch in consumer.batches(until_caught_up=True):
            for event in batch:
                if isinstance(event, Truncation):
                    emptied.append(event.table.name)
                elif isinstance(event, Change):
                    changes.append([event.table.name, event.op, event.row and event.row["n"]])
            doubts.extend(consumer.progress.inconsistent.items())
        ending = {"place": consumer.place, "consistent": consumer.progress.consistent}
    print(json.dumps({"changes": changes, "emptied": emptied, "doubts": doubts, **ending}))
