"""Reads bare keys: text, or a big-endian integer, as Kafka's own serializers write them.

`walferry.records.plans.record_key` writes them. The keys of heartbeats, messages and transactions stay JSON.
"""

from walferry.records.formats.framing import Format


class StringKeys(Format):
    """Keys that are text in UTF-8."""

    def read(self, data: bytes) -> str:
        return data.decode()


class IntegerKeys(Format):
    """Keys that are a signed integer of `size` bytes."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size

    def read(self, data: bytes) -> int:
        if len(data) != self.size:
            raise ValueError(f"the key is no integer of {self.size} bytes")
        return int.from_bytes(data, signed=True)
