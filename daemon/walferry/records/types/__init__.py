"""How a value of each PostgreSQL type is published."""
