"""`python -m tests.unit.simulation FIRST LAST` runs those seeds. Given one, it tells that run's story."""

import sys
from collections import Counter

from tests.unit.simulation.world import World, redirected_log


def tell(seed):
    with redirected_log(print):
        world = World(seed, print)
        print(world.scenario)
        world.run()


def search(seeds):
    failures, seen = 0, Counter()
    with redirected_log():
        for seed in seeds:
            try:
                seen += World(seed).run()
            except Exception as failure:  # noqa: BLE001 - any of them is a finding
                failures += 1
                print(f"seed {seed}: {failure!r:.200}", flush=True)
    print(f"{failures} of {len(seeds)} seeds failed; the others saw {dict(seen)}")
    return bool(failures)


if __name__ == "__main__":
    first, *last = map(int, sys.argv[1:])
    sys.exit(search(range(first, last[0] + 1)) if last else tell(first))
