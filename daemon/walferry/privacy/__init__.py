"""Which columns are hidden, whatever DDL does to them.

The settings hide a column by its name, and DDL moves values from one name to another. It can do so in two
ways, and each has its rule:

1. The values stay in their column, which is renamed. So a hidden column is remembered by its number.
2. The values go to another column, as in a copy of the table or a detached partition. That column then has
   a name that the hidden one has had, or holds whole rows of its table. So a column that appears under such
   a name, or with such a type, is hidden in the same way. Nothing guesses whether it really is a copy.

The rules need numbers, but a Relation message has only names. So the message of a table with hidden columns
waits for a look at the catalog that sees its transaction. That look shows which columns DDL has touched,
and so which numbers each name can have had. A column is published only if none of those is hidden.

A column that was published in clear before its name became a hidden one stays published.

- `hiding_rules.py` is what the settings say of a column, whatever its past.
- `column_history.py` finds the numbers that the columns of a message can have.
- `known_tables.py` is what is remembered of one table.
- `hidden_values.py` says which hidden values a new column may have got.
- `hidden_columns.py` applies the two rules to all tables.
"""
