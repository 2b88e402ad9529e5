"""`shardrun cancel`: end a job's submissions, and have the scheduler remove their tasks."""

from dataclasses import replace

from shardrun.cluster import queueing
from shardrun.cluster.records import Ending, Submission
from shardrun.cluster.task_states import can_ask, describe
from shardrun.errors import UsageError
from shardrun.storage import RetryingStorage
from shardrun.util.humanize import counted
from shardrun.util.logs import log


def cancel_all(storage: RetryingStorage) -> int:
    """Return how many submissions had tasks left. The latest goes first, since it may wait for an earlier one."""
    count, problems = 0, []
    for submission in reversed(Submission.all(storage)):
        if (before := describe(submission))["queued"] or before["running"]:
            count += 1
            if problem := _cancel(submission):
                problems.append(problem)
            else:
                running = counted(before["running"], "running task")
                job = f"{submission.scheduler.title} job {before['jobs'][0]}"
                log.info("Cancelled %s: %s, and %s queued.", job, running, f"{before['queued']:,}")
        elif stopped := _stopped_by_signals(submission):  # a scheduler that preempts a task may have queued it again
            queueing.dequeue(submission.scheduler, stopped)
    if problems:
        raise UsageError("\n".join([*problems, "Queued tasks will leave when they start, but running ones go on."]))
    return count


def _stopped_by_signals(submission: Submission) -> list[str]:
    history = submission.look()
    records = filter(None, map(history.record, submission.tasks_of(job := "".join(history.rounds[-1:]))))
    return [job] if any((each.exit_code or 0) > 128 for each in records) and can_ask(submission.order) else []


def _cancel(submission: Submission) -> str:
    """Return what went wrong, if anything. The ending comes first, so that no task queues another round."""
    order, title = submission.order, submission.scheduler.title
    submission.end(Ending("cancelled"))
    history = submission.look(fresh=True)
    if not can_ask(order):
        return f"{title} cannot be reached from here. Run this again as {order.user} on {order.host}."
    left = [at for at, job in enumerate(history.rounds) if not all(map(history.is_over, submission.tasks_of(job)))]
    first = max(0, min(left, default=0) - 1)  # the round before may have a task that was preempted
    if complaint := queueing.dequeue(submission.scheduler, history.rounds[first:][::-1]):
        return f"{title} did not cancel the tasks: {complaint}"
    submission.end(replace(history.ending or Ending("cancelled"), is_dequeued=True), replace=True)
    return ""
