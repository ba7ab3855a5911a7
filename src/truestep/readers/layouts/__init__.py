"""From a table's cells to its fields: which columns hold what."""
