"""`walferry mirror`: keeps tables in another database, the *target*, equal to the topics.

It reads Kafka only through `walferry.consumer`. `service` runs the loop under the user's `options`,
`applying` hands each batch to the target, and `health` reports on them. Below those:

- `model/` decides, without I/O: the rows to write, the versions of a history, and when to reload a table.
- `target/` carries that out in transactions: tables, their histories, reloads and the bookkeeping.
- `databases/` has the SQL of each kind of database.
- `checking/` compares the target with the topics, by a way of its own.
"""
