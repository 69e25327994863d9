"""The defaults for a table, and for a series."""
