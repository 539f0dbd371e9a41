"""The CPU time that each format takes for a row, with no servers: `python -m benchmarks.formats`."""

import time
from collections.abc import Iterator

from tests.support import wire

_FORMATS = {
    "JSON": {"format": "json"},
    "Avro": {"format": "avro"},
    "Protobuf": {"format": "protobuf"},
    "Protobuf with Avro's modes": {"format": "protobuf", "decimal_mode": "logical", "time_mode": "logical"},
}
ORDER = {
    "id": ("int8", "123456"),
    "customer_id": ("int4", "23456"),
    "status": ("text", "shipped"),
    "total": (wire.numeric(12, 2), "234.56"),
    "note": ("text", "Leave it at the door of house 123456"),
    "attrs": ("jsonb", '{"gift": true, "channel": "web"}'),
    "paid": ("bool", "t"),
    "ref": ("uuid", "e10adc39-49ba-59ab-be56-e057f20f883e"),
    "created_at": ("timestamptz", "2024-02-29 11:14:15.123456+00"),
    "qty": ("int2", "4"),
}
_ROWS, _RUNS = 5000, 40


def row_costs() -> Iterator[tuple[str, float, int]]:
    """Each format's microseconds for a streamed insert at their best, and the bytes of its value."""
    table = wire.table(**{name: kind for name, (kind, _) in ORDER.items()})
    frames = [wire.insert(*(text for _, text in ORDER.values()), lsn=30_000_000 + n) for n in range(_ROWS)]
    encoders = {name: wire.encoder(table, **settings) for name, settings in _FORMATS.items()}
    best = dict.fromkeys(encoders, float("inf"))
    for _ in range(_RUNS):  # the formats take turns, so that a busy moment slows them alike
        for name, encoder in encoders.items():
            started = time.process_time()
            wire.run(encoder, *frames)
            best[name] = min(best[name], time.process_time() - started)
    for name, encoder in encoders.items():
        yield name, best[name] / _ROWS * 1e6, len(wire.run(encoder, frames[0])[0][2])


if __name__ == "__main__":
    for name, micros, size in row_costs():
        print(f"{name}: {micros:.2f} µs a row, {size} bytes")
