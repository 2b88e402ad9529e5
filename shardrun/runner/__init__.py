"""One `shardrun` command: supervise workers, hand out items, stop cleanly. It imports no model code."""
