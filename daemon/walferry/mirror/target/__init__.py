"""What a mirror does to its target, in terms that hold for every kind of database.

`transactions` applies events and commits them. `tables` creates, alters and names the mirrored tables, and
`spool` holds the rows of one that is being reloaded. `bookkeeping` has the mirror's own tables.
"""
