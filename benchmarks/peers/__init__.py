"""The same work without shardrun. Each is run as: python -m benchmarks.peers.NAME WORK IN OUT PROCESSES."""
