"""Tables and changes as the mirror sees them, and what it decides about them. No I/O."""
