"""A short run of the fuzzer. `make fuzz` runs it for long, under sanitizers."""

from tests.fuzz.cases import Fuzzer


def test_damaged_input_gives_readable_records_or_a_known_error():
    fuzzer = Fuzzer(seed=0)
    fuzzer.run(10_000)
    assert set(fuzzer.outcomes) == {"converted", "ProtocolError", "UnpublishableError"}
    assert fuzzer.outcomes["converted"] > 2500
