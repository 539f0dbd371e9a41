"""WALFERRY_TRANSFORMS: steps that reshape a table's records once, when its plan is built.

The steps do not run on rows. They run on the *layout* of each kind of record, in which a *cell* marks where
each column's value will go. The kernel's templates are built from the layouts that the steps leave, so the
kernel writes a row just as it would without any step. An ordinary table is one to which no step applies.
Only the user's functions run for each row, and what `compute` gives is one more cell.
"""
