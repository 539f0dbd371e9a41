"""Reading the slot: the main stream, and a second one through which paused tables catch up."""
