"""Which columns are hidden, through renames, copies and other DDL."""
