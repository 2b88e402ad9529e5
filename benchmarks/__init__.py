"""shardrun against its peers, and against its own targets. docs/performance.md has the method."""
