"""The tables that a pipeline carries, and what a change to one of them calls for.

These modules share a few terms:

- A look is one read of PostgreSQL's catalog. "Today" means as of the latest look. The stream can be behind
  that, and so can describe a table as it was in the past.
- A plan says how one table's changes become records.
- A definition is what the checkpoint stores of a table, so that a later look can be compared with it.
- A leaf is a table that holds rows: a partition, or an unpartitioned table itself.
- A remedy is the copy, sweep or comparison that makes a topic equal its table again.

A DDL statement takes this way:

1. `catalog_reader.py` finds the table changed, plans it, and has `definitions.py` define it.
2. `catalog_worker.py` gets its topic ready, and `catalog_jobs.py` brings the report to the loop.
3. `differences.py` says how its definition has changed, and `remedies.py` what that calls for.
4. `catalog_follower.py` notes that work in the table's state.

A table that goes to another pipeline, or comes from one, also passes through `move_reads.py` on the worker
and `move_follower.py` on the loop. `moves.py` has the rules.
"""
