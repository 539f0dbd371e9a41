"""One attempt at carrying changes: continuity, the stream, snapshot rounds and comparison."""
