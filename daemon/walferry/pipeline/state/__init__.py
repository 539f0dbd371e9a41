"""What a leader knows and keeps: its position, its tables, their topics and the open batch."""
