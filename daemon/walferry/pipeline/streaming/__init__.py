"""The main loop, and what feeds it: frames, values read again, DDL and requests."""
