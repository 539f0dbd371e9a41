"""A short run of the fuzzer. `make fuzz` runs it for long, under sanitizers."""

from contextlib import suppress

import pytest

from tests.fuzz.cases import SAMPLES, SETTINGS, Fuzzer
from tests.fuzz.transactions import fuzz_transactions
from tests.support.wire import encoder, insert, run, table
from walferry.errors import UnpublishableError


def test_damaged_input_gives_readable_records_or_a_known_error():
    fuzzer = Fuzzer(seed=0)
    fuzzer.run(10_000)
    assert set(fuzzer.outcomes) == {"converted", "ProtocolError", "UnpublishableError"}
    assert fuzzer.outcomes["converted"] > 2500


def test_a_run_of_transactions_gives_the_same_records_as_one_at_a_time():
    outcomes = fuzz_transactions(seed=0, cases=500)
    assert set(outcomes) == {"went on", "stopped", "refused"}


@pytest.mark.parametrize("settings", SETTINGS)
def test_no_undamaged_sample_is_a_protocol_error(settings):
    converted = 0
    for kind, samples in SAMPLES.items():
        stream = encoder(table(id="int4", note="text", v=kind), **settings)
        for sample in samples:
            with suppress(UnpublishableError):
                run(stream, insert(1, "note", sample))
                converted += 1
    assert (
        converted >= sum(map(len, SAMPLES.values())) - 5
    )  # NaN, a late year, and arrays of several dimensions
