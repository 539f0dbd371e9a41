"""Fetches Kafka and the named PostgreSQL majors ahead of the tests, where the progress can be seen."""

import sys

from tests.support.kafka import kafka_libs
from tests.support.postgres import MAJOR, postgres_bin

kafka_libs()
for major in [MAJOR, *map(int, sys.argv[1:])]:
    postgres_bin(major)
