"""One attempt at carrying changes. `attempt.py` starts it, and `loop.py` runs it."""
