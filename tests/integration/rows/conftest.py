import pytest

from tests.support.pipelines import shared_pipeline


@pytest.fixture(scope="module")
def running(postgres, kafka):
    """One daemon that carries every table. Each test makes tables of its own."""
    with shared_pipeline(postgres, kafka) as pipeline:
        # Ten kilobytes that do not compress, and so are stored out of line.
        pipeline.db.execute(
            """CREATE FUNCTION long(seed text) RETURNS text LANGUAGE sql
               AS $$ SELECT string_agg(md5(seed || n), '') FROM generate_series(1, 320) n $$"""
        )
        pipeline.publish()
        pipeline.start()
        yield pipeline
