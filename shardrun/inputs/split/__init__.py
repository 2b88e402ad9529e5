"""From one input to its parts: rows of a table, or members of an archive. `splitter.py` has the interface."""
