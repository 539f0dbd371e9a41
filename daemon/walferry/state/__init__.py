"""What a pipeline remembers in its state topic, and every way in which that changes."""
