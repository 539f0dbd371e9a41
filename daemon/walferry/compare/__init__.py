"""Comparing a topic with its table, for sweeps and for `verify`."""
