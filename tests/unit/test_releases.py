import pytest

from tests.support.postgres import NEWEST_MAJOR
from walferry.errors import SetupError
from walferry.postgres.server_checks import check_version


@pytest.mark.parametrize("mended", [130021, 140018, 150013, 160009, 170005])
def test_the_minor_release_before_the_mend_is_warned_of_and_the_mended_one_is_not(mended):
    [advice] = check_version(mended - 1)
    assert "can lose changes" in advice.what
    assert list(check_version(mended)) == []


def test_only_a_major_release_after_the_one_that_the_suite_runs_on_is_too_new():
    assert list(check_version(NEWEST_MAJOR * 10000)) == []
    [advice] = check_version((NEWEST_MAJOR + 1) * 10000)
    assert "is newer than" in advice.what


def test_a_release_before_13_is_refused():
    with pytest.raises(SetupError, match="13 or later"):
        list(check_version(120022))
