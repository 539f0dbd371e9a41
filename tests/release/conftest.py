import pytest

from tests.support.release import released_walferry


@pytest.fixture(params=[pytest.param("0.1.0", marks=pytest.mark.extended), "0.2.0"])
def release(request):
    return request.param


@pytest.fixture
def released(pipeline, release):
    """A pipeline whose daemons and commands are those of the release, until `upgrade`."""
    pipeline.program = released_walferry(release)
    return pipeline
