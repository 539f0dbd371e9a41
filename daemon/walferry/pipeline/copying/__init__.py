"""Copies and sweeps, in rounds beside the stream."""
