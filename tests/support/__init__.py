"""Real servers and real daemons for the tests, the demo and the benchmarks."""
