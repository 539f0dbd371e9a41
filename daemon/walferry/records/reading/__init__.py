"""A record's fields as Python values: those that `walferry.consumer` gives, and that a function gets."""
