"""What a submitted task does before and after its run: record itself, add a round, or end the submission.

A task may be killed at any point, so each round is also judged by the first tasks of the next.
"""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Self

from shardrun.cluster import queueing
from shardrun.cluster.records import Ending, History, Submission, TaskRecord
from shardrun.cluster.schedulers import TaskId, job_number
from shardrun.cluster.task_states import is_busy
from shardrun.errors import UnfinishedError, UsageError
from shardrun.job.protocol import layout
from shardrun.job.protocol.heartbeat import Beat
from shardrun.runner.on_end import has_worked, run_command
from shardrun.storage import RetryingStorage
from shardrun.summary import Summary
from shardrun.util.logs import log

_NOTHING = "a round finished nothing"
_FEW = 32


def queue_round(submission: Submission, after: str, environ: Mapping[str, str]) -> str:
    if (script := submission.script()) is None:
        raise UsageError(f"{submission.script_key} has been changed or removed, so it is not queued again.")
    job = queueing.submit_script(submission.scheduler, script, environ, after)
    # Another may have queued one meanwhile, or have ended the submission without seeing this round.
    if not submission.add_round(job, job_number(after)) or submission.look(fresh=True).ending:
        queueing.dequeue(submission.scheduler, [job])
    return job


class SubmittedTask:
    def __init__(self, submission: Submission, task: TaskId, on_end: str | None) -> None:
        self._submission, self._id, self._on_end = submission, task, on_end
        self._until_done, self._scheduler = submission.order.until_done, submission.scheduler

    @classmethod
    def current(cls, storage: RetryingStorage, name: str, on_end: str | None) -> Self | None:
        """Return None for a script that `submit` has not queued."""
        if not (submission := Submission.open(storage, name)):
            return None
        scheduler = submission.scheduler
        job, number = (
            job_number(os.environ.get(scheduler.job_variable, "")),
            os.environ.get(scheduler.index_variable, ""),
        )
        task = TaskId(job, int(number) if number.isdecimal() else scheduler.first_index)
        return cls(submission, task, on_end) if job else None

    def begin(self) -> bool:
        """Return whether the task is needed."""
        history = self._submission.look(fresh=True)
        numbers = [*map(job_number, history.rounds)]
        if self._id.job in numbers[1:] and not history.ending:
            if not self._has_advanced(numbers[numbers.index(self._id.job) - 1]):
                self._give_up(_NOTHING)
            else:
                self._add_round(history, "begin")
            history = self._submission.look()
        if (ending := history.ending) and (self._until_done or ending.outcome == "cancelled"):
            log.info("This task is not needed: the job is %s.", ending.outcome)
            self._note("ended", 0)
            return False
        self._note("running")
        return True

    def end(self, code: int, summary: Summary | None, error: str | None = None) -> int:
        """Return the status to exit with. Without a summary the task has failed, and by default its log says why."""
        if code > 128 and self._scheduler.will_restart(self._id):
            self._note("queued", code)
            return code
        if summary and summary.complete and not summary.stopped_by:
            self._close(Ending("complete"))  # before this task's record lets another take itself for the last
        if summary is None:
            self._note("failed", code, (error or self._submission.last_words(self._id)) + _other_python(error or ""))
        elif (status := self._requeue(summary)) is not None:
            return status
        else:
            self._note("ended", code)
        history = self._submission.look(fresh=True)
        # After a signal it may yet be started again, so any next round is left to judge this one.
        if not (code > 128 and history.has_round_after(self._id.job)) and self._is_last(history):
            if not self._until_done:
                self._give_up("its tasks ended with work left")
            elif not self._has_advanced(self._id.job):
                self._give_up(_NOTHING)
            elif refusal := self._add_round(history, "end"):
                self._give_up(f"its rounds were used up, and a node could not queue another. {refusal.rstrip('.')}")
        return 0 if self._until_done and summary and summary.stopped_by else code

    def _note(self, state: str, code: int | None = None, error: str = "") -> None:
        self._submission.note(self._id, TaskRecord(state, time.time(), code, error))

    def _has_advanced(self, job: str) -> bool:
        """Whether a runner of that round has settled anything. Heartbeats tell it of one that was killed, too."""
        storage = self._submission.storage
        names = storage.list(layout.RUNNERS, fresh=True).files
        beats = filter(None, (Beat.decode(storage.peek(layout.heartbeat(name))) for name in names))
        own = (each for each in beats if each.details.get("scheduler") and job_number(each.details["job"] or "") == job)
        return any(map(has_worked, own))

    def _add_round(self, history: History, when: str) -> str:
        """See that a round follows this one. One task tries when it begins, and one when it ends. Return a refusal."""
        own = next((job for job in history.rounds if job_number(job) == self._id.job), None)
        if own and not history.has_round_after(self._id.job) and self._submission.claim(f"{when}-{self._id.job}"):
            try:
                log.info("Queued the next round as job %s.", queue_round(self._submission, own, os.environ))
            except UsageError as error:
                log.warning("The next round could not be queued from this node. %s", error)
                return str(error)
        return ""

    def _requeue(self, summary: Summary) -> int | None:
        """With no round behind its own, a task that is getting on starts again, where the scheduler allows that."""
        if not (
            self._until_done and summary.stopped_by == "--max-time" and (summary.computed or summary.items_computed)
        ):
            return None
        history = self._submission.look(fresh=True)
        if history.ending or history.has_round_after(self._id.job):
            return None
        self._note("queued", summary.exit_code)
        return self._scheduler.requeue(self._id)

    def _is_last(self, history: History) -> bool:
        """Only the scheduler knows of a task that was killed or cannot start. It is asked near a round's end."""
        if history.ending:
            return False
        left = {task for task in self._submission.tasks_of(self._id.job) if not history.is_over(task)}
        running = left & history.started
        hook_is_ours = self._on_end and not history.has_round_after(self._id.job)
        if not left or len(running) > (_FEW if hook_is_ours else 0):
            return not left
        own = [job for job in history.rounds if job_number(job) == self._id.job]
        if self._id not in (queue := (own and self._scheduler.queue(own, self._submission.order.user)) or {}):
            return False
        if self._until_done:  # the next round would wait for these for ever
            stuck = [self._scheduler.task_id(own[0], task.number) for task in left if queue.get(task) == "failed"]
            queueing.dequeue(self._scheduler, stuck)
        return all(queue.get(task, "failed") == "failed" for task in left)

    def _give_up(self, reason: str) -> None:
        storage = self._submission.storage
        if self._submission.has_been_completed():
            self._close(Ending("complete", "none of its tasks saw --on-end run to its end" if self._on_end else ""))
        elif self._close(Ending("given up", reason)):
            log.warning("No further task will run, since %s.", reason)
            # Of submissions that give up together, one says so.
            if self._on_end and not is_busy(storage) and Submission.all(storage)[-1].claim("on-end"):
                run_command(self._on_end, UnfinishedError.exit_code, storage.location)

    def _close(self, ending: Ending) -> bool:
        """End the submission, and take back the tasks that have not started. Return False if it had ended before."""
        submission = self._submission
        if not submission.end(ending):
            return False
        if self._until_done:
            if complaint := queueing.dequeue(self._scheduler, [*self._not_started(submission.look(fresh=True))]):
                log.info("The queued tasks could not be removed, so each will leave when it starts: %s", complaint)
            else:
                submission.end(replace(ending, is_dequeued=True), replace=True)
        return True

    def _not_started(self, history: History) -> Iterator[str]:
        """Yield the later rounds, the last first since removing one releases the next, and then this round's tasks."""
        for job in reversed(history.rounds):
            if job_number(job) == self._id.job:
                others = (task for task in self._submission.tasks_of(job) if task != self._id)
                yield from (self._scheduler.task_id(job, task.number) for task in others if not history.has_begun(task))
                return
            yield job


def _other_python(error: str) -> str:
    """`submit` cannot see what a file that --setup reads activates."""
    active = os.environ.get("VIRTUAL_ENV") or os.environ.get("CONDA_PREFIX") or sys.prefix
    if "ModuleNotFoundError" not in error or os.path.realpath(active) == os.path.realpath(sys.prefix):
        return ""
    return f"\nTasks run the Python of {sys.prefix}, not {active}. To use that one, activate it before you submit."
