"""What a mirror does to its target, in terms that hold for every kind of database.

`transactions` applies events and commits them. `tables` creates, alters and names the mirrored tables,
`rows` writes to them, and `spool` holds the rows of one that is being reloaded. `histories` decides what each
table's history takes, and `history_table` writes it. `bookkeeping` has the mirror's own tables.
"""
