"""`flink-sql`: declares a pipeline's topics as tables of Flink SQL. It does no I/O."""
