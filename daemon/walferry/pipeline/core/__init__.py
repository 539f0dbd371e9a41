"""What the parts of the loop share: the tables' states, their faults, and the open batch."""
