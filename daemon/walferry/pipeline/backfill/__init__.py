"""Copies and sweeps, which workers read beside the stream and the loop lands in it."""
