"""The process that runs under the sanitizers: `python -m tests.fuzz.sanitized SEED CASES`."""

import ctypes
import gc
import sys

from tests.fuzz.cases import Fuzzer
from tests.fuzz.streams import fuzz_streams
from tests.fuzz.transactions import fuzz_transactions
from walferry.records import _kernel

WARM_UP = 100_000  # until every template that is built on demand has been
ALLOWED_GROWTH = 256 * 1024  # bytes, whatever the number of cases: buffers and caches settle within it


def live_bytes():
    """All that is allocated, as the address sanitizer counts it."""
    count = getattr(ctypes.CDLL(None), "__sanitizer_get_current_allocated_bytes")
    count.restype = ctypes.c_size_t
    gc.collect()
    return count()


def main(seed, cases):
    print(f"Fuzzing {_kernel.__file__} with seed {seed}", flush=True)
    fuzzer = Fuzzer(seed)
    fuzzer.run(WARM_UP)
    before = live_bytes()
    for _ in range(10):
        fuzzer.run(cases // 10)
        growth = live_bytes() - before
        print(f"{dict(fuzzer.outcomes)}, memory {growth:+} bytes since the warm-up", flush=True)
    if growth > ALLOWED_GROWTH:
        sys.exit("The kernel leaks.")
    print(f"Streams of protocol 2: {dict(fuzz_streams(seed, cases // 250))}", flush=True)
    print(f"Runs of transactions: {dict(fuzz_transactions(seed, cases // 50))}", flush=True)
    print("No memory error, undefined behaviour, leak or unexpected exception.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
