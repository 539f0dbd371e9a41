"""The image, built and entered for real."""

import pytest

from tests.shipping.image import built_image, check_contents, check_pipeline

pytestmark = pytest.mark.extended


@pytest.mark.timeout(1200)
def test_the_image_runs_a_pipeline_as_a_plain_user_on_a_read_only_root(pipeline):
    with built_image() as image:
        check_contents(image)
        check_pipeline(image, pipeline)
