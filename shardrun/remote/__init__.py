"""`--from`: the files that a table's cells give."""
