"""Fetches Kafka, the releases and named PostgreSQL majors ahead of the tests, where the progress shows."""

import sys

from tests.support.kafka import kafka_libs
from tests.support.postgres import MAJOR, postgres_bin
from tests.support.release import RELEASES, released_python

kafka_libs()
for release in RELEASES:
    released_python(release)
for major in [MAJOR, *map(int, sys.argv[1:])]:
    postgres_bin(major)
