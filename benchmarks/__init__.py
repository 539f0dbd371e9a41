"""walferry, Debezium and the walsender alone, side by side on the same rows. Run `python -m benchmarks`."""
