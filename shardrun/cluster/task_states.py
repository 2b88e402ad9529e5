"""Tell queued, running, ended and failed tasks apart: by their records, and by the scheduler where those are open."""

import functools
import getpass
import socket
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from shardrun.cluster.records import Ending, Order, Submission, TaskRecord
from shardrun.cluster.schedulers import SCHEDULERS, Queue, TaskId, job_number
from shardrun.job.protocol.runners import read_runners
from shardrun.storage import RetryingStorage

STATES = ("queued", "running", "ended", "failed")
ASK_EVERY = 30
_MOST_FAILURES = 100
_KILLED = "It was killed before it could say why, as for its time or its memory, or its node was lost."
_NEVER_RAN = "The scheduler did not start it: it was cancelled, or its node or its log could not be used."


def can_ask(order: Order) -> bool:
    """A site may hide other users' jobs, and they would seem to have ended."""
    if order.user != getpass.getuser():
        return False
    return order.host == socket.gethostname() or (bool(order.site) and order.site == _site(order.scheduler))


@functools.cache
def _site(scheduler: str) -> str:
    return SCHEDULERS[scheduler].site()


@functools.lru_cache(maxsize=32)
def _queue(scheduler: str, jobs: tuple[str, ...], user: str, period: int) -> Queue | None:
    return SCHEDULERS[scheduler].queue(jobs, user)


def read_submissions(storage: RetryingStorage, runners: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """`runners` are those of `status`."""
    latest = {TaskId(job_number(each["job"] or ""), each["task"] or 0): each["state"] for each in runners}
    return [describe(each, latest) for each in Submission.all(storage)]


def is_busy(storage: RetryingStorage) -> bool:
    """Whether a runner lives, or a submission that has not ended has a task to come."""
    histories = {each: each.look() for each in Submission.all(storage)}
    # The runner of a task that has just been killed would still seem alive.
    over = {job_number(job) for history in histories.values() if history.ending for job in history.rounds}
    beats = (each.beat for each in read_runners(storage, fresh=True) if each.is_alive)
    if any(job_number(beat.details.get("job") or "") not in over for beat in beats):
        return True
    return any(describe(each)["active"] for each, history in histories.items() if not history.ending)


def describe(submission: Submission, runners: Mapping[TaskId, str] = {}) -> dict[str, Any]:
    """Return its entry in `status --json`. `runners` has the state of each task's latest runner."""
    order, history, queue = submission.order, submission.look(), None
    rounds, is_dequeued = history.rounds, history.ending and history.ending.is_dequeued
    tasks = sorted(history.started.union(*map(submission.tasks_of, rounds)), key=lambda t: (int(t.job), t.number))
    unsure = {task.job for task in tasks if not history.is_over(task) and (task in history.started or not is_dequeued)}
    jobs = tuple(job for job in rounds if job_number(job) in unsure)
    if jobs and can_ask(order):
        queue = _queue(order.scheduler, jobs, order.user, int(time.monotonic() // ASK_EVERY))
        history = submission.look()  # a task that has just left the queue has recorded its end
    ending, asked = history.ending, set(map(job_number, jobs))
    counts, failures = Counter[str](), list[dict[str, Any]]()
    for task, record in zip(tasks, submission.storage.map(history.record, tasks), strict=True):
        listed = queue.get(task, "gone") if queue is not None and task.job in asked else None
        state, error = _judge(record, listed, runners.get(task), ending, order)
        counts[state] += 1
        if state == "failed" and len(failures) < _MOST_FAILURES:
            if not (record and record.error) and (words := submission.last_words(task)):
                error = f"{error if record else 'It could not start.'} Its log ends:\n{words}"
            place = {"job": task.job, "task": task.number, "log": submission.log(task)}
            failures.append(place | {"exit_code": record and record.exit_code, "error": error})
    in_first = {state for task, state in (queue or {}).items() if task.job == job_number(jobs[0])}
    is_blocked = in_first == {"failed"}  # later rounds wait until those tasks are removed
    return {
        "scheduler": order.scheduler,
        "host": order.host,
        "submitted": order.time,
        "until_done": order.until_done,
        "jobs": rounds,
        **{state: counts[state] for state in STATES},
        "active": bool(counts["running"] or (counts["queued"] and not (ending or is_blocked))),
        "confirmed": queue is not None or not jobs,
        "outcome": ending and ending.outcome,
        "reason": (ending and ending.reason) or None,
        "failures": failures,
        "checked": bool(ending and ending.outcome == "complete") or submission.has_been_completed(),
    }


def _judge(
    record: TaskRecord | None, listed: str | None, runner: str | None, ending: Ending | None, order: Order
) -> tuple[str, str]:
    """Return a task's state and error. `listed` is None if the scheduler has not been asked."""
    if record and record.state in ("ended", "failed"):
        return record.state, record.error
    if record and record.state == "running":
        is_late = time.time() > record.time + (order.walltime or float("inf")) + 600
        if listed in ("queued", "running") or not (listed or runner == "stale" or is_late):
            return "running", ""
        return ("ended", "") if ending and ending.outcome == "cancelled" else ("failed", _KILLED)
    if ending and (ending.is_dequeued or listed == "gone"):
        return "ended", ""
    return ("failed", _NEVER_RAN) if listed in ("gone", "failed") else (listed or "queued", "")
