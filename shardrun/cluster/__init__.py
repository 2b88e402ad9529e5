"""Schedulers: their variables and their scripts. Every run imports this, so it stays light."""

from shardrun.cluster.detect import Task, current_task

__all__ = ["NOT_NEEDED", "SUBMISSION_VARIABLE", "Task", "current_task"]

SUBMISSION_VARIABLE = "_SHARDRUN_SUBMISSION"
"""It tells the runner of a submitted task where to record its end."""
NOT_NEEDED = 3
"""The status that tells a job script to leave without running."""
