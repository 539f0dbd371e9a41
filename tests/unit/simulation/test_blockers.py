"""What a new attempt says of the error that blocked the one before it."""

import pytest

from tests.unit.simulation.daemon import Daemon
from tests.unit.simulation.world import ORDINARY, World, redirected_log
from walferry.errors import GapError
from walferry.metrics import Counters
from walferry.pipeline.core.observations import Observations
from walferry.pipeline.servers import Restart


@pytest.mark.parametrize("was_met_in_the_stream", [False, True])
def test_the_first_commit_repeats_only_a_blocker_that_the_checks_cannot_see(was_met_in_the_stream):
    world = World(0, **ORDINARY | {"troubles": ()})
    observations = world.observations = Observations(Counters(table_label=False))
    observations.stream_is_open = was_met_in_the_stream
    observations.enter("blocked", GapError("a gap"))

    with redirected_log():
        world.daemon = Daemon(world, Restart())
        world.daemon.turn()

    assert (world.audit.checkpoint.pipeline_state.blocked is not None) == was_met_in_the_stream
    assert (observations.phase == "blocked") == was_met_in_the_stream
