"""Schedulers: their variables and their scripts. Every run imports this, so it stays light."""

from shardrun.cluster.detect import Task, current_task

__all__ = ["Task", "current_task"]
