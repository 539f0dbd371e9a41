"""The state topic is a stored format. The file of each released format stays as it is for good."""

import json
from pathlib import Path

import pytest

from walferry.errors import SetupError
from walferry.kafka.checkpoint import Checkpoint

FORMAT_1 = json.loads((Path(__file__).parent / "data" / "state-format-1.json").read_text())


def parsed(stored):
    return Checkpoint.parse({key: json.dumps(value).encode() for key, value in stored.items()})


def test_format_1_opens_whole_and_is_written_back_unchanged_with_the_position_last():
    checkpoint = parsed(FORMAT_1)
    checkpoint.supersede(checkpoint)
    written = {key.decode(): json.loads(value) for _, key, value, _ in checkpoint.take_changes("state")}
    assert written == FORMAT_1
    assert list(written)[-1] == "position"
    assert checkpoint.tables[16390].copying.ratio == 0.25


def test_only_what_changed_is_written_and_what_went_gets_a_tombstone():
    checkpoint = parsed(FORMAT_1)
    checkpoint.set_topic("shop.public.orders", None)
    assert [(key, value is None) for _, key, value, _ in checkpoint.take_changes("state")] == [
        (b"topic:shop.public.orders", True),
        (b"position", False),
    ]
    assert [key for _, key, _, _ in checkpoint.take_changes("state")] == [b"position"]


def test_a_later_format_is_refused_by_number():
    with pytest.raises(SetupError, match="has format 2"):
        parsed({"position": {"format": 2}})


def test_tables_without_a_position_are_no_checkpoint():
    assert parsed({"table:16390": FORMAT_1["table:16390"]}) is None
