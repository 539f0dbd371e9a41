"""`walferry mirror`: keeps tables in another database, the *target*, equal to the topics.

It reads Kafka only through the public API of `walferry.consumer`. `service` runs the loop, `applying` and
`batch` reduce changes to the rows to write, and `target` applies them. `target_tables` creates and alters the
tables, `migrations` says when one must be reloaded instead, and `spool` holds its rows during a reload.
`targets/` has the SQL for each kind of database.
"""
