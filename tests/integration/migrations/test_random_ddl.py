import pytest

from tests.integration.migrations.random_ddl import Trial


@pytest.mark.extended
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_random_migrations_writes_and_kills_leave_topics_and_mirrors_equal_to_the_source(pipeline, seed):
    trial = Trial(pipeline, seed, tables=12)
    trial.run(48)
    assert trial.done["while the daemon was stopped"]
    assert trial.done["in several transactions"]
    assert len(trial.done) > 20, "too few kinds of migration were accepted"
