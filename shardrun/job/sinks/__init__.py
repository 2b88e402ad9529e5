"""Sinks: how a job's results lie in OUT, as a file for each or as lines of pieces."""
