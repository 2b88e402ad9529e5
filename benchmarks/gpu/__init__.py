"""Everything worth knowing from one GPU, offline, in under nine minutes: `python -m benchmarks.gpu --help`."""
