"""The tables that a pipeline carries, and what a change to one of them calls for.

These modules share a few terms:

- A look is one read of PostgreSQL's catalog. "Today" means as of the latest look. The stream can be behind
  that, and so can describe a table as it was in the past.
- A plan says how one table's changes become records.
- A definition is what the checkpoint stores of a table, so that a later look can be compared with it.
- A leaf is a table that holds rows: a partition, or an unpartitioned table itself.
- A remedy is the copy, sweep or comparison that makes a topic equal its table again.
"""
