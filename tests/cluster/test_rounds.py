"""The rounds of `--until-done`, and the states of tasks, with a scheduler in this process."""

import os
import random
import socket
from dataclasses import replace

import pytest

from shardrun.cli.watch import Watch
from shardrun.cluster import queueing, rounds, task_states
from shardrun.cluster.cancelling import cancel_all
from shardrun.cluster.records import Order, Submission, seal
from shardrun.cluster.schedulers import SCHEDULERS, TaskId
from shardrun.errors import UsageError
from shardrun.job.ops.status import before_any_run
from shardrun.job.protocol.heartbeat import Beat, Heartbeat
from shardrun.storage import open_output
from shardrun.summary import Counts, Summary


class Cluster:
    """Grid Engine, since its tasks requeue themselves without a command."""

    def __init__(self, out, monkeypatch, items=0, tasks=3, nodes_may=True, until_done=True):
        self.left, self.nodes_may, self.on_node = items, nodes_may, False
        self.jobs, self.hooks, self.runs, self.asked = {}, [], 0, 0
        order = Order("sge", "site", socket.gethostname(), "ada", 0.0, tasks, None, until_done, "")
        self.submission = Submission(open_output(str(out), False), seal("name", "run name"), order)
        self.submission.create(f"run {self.submission.name}".encode())
        task_states._queue.cache_clear()
        monkeypatch.setenv("LOGNAME", "ada")
        monkeypatch.setattr(queueing, "submit_script", lambda scheduler, script, environ, after: self._submit())
        monkeypatch.setattr(queueing, "dequeue", self._dequeue)
        monkeypatch.setattr(SCHEDULERS["sge"], "queue", self._queue)
        monkeypatch.setattr(rounds, "run_command", lambda command, code, out: self.hooks.append(code))
        self.submission.add_round(self._submit(), None)
        if until_done:
            rounds.queue_round(self.submission, "1", {})

    def _submit(self):
        if self.on_node and not self.nodes_may:
            raise queueing.NotQueuedError("Not a submit host.")
        job = str(len(self.jobs) + 1)
        self.jobs[job] = dict.fromkeys(self.submission.tasks_of(job), "queued")
        return job

    def _dequeue(self, scheduler, ids):
        if self.on_node and not self.nodes_may:
            return "Not a submit host."
        for job, tasks in self.jobs.items():
            self.jobs[job] = {task: state for task, state in tasks.items() if not {job, "{}.{}".format(*task)} & {*ids}}
        return ""

    def _queue(self, jobs, user):
        self.asked += 1
        return {task: state for tasks in self.jobs.values() for task, state in tasks.items()}

    def begin(self, task):
        self.on_node, self.jobs[task.job][task] = True, "running"
        if not rounds.SubmittedTask(self.submission, task, "mail").begin():
            del self.jobs[task.job][task]

    def end(self, task, most=0, fate="stops"):
        made = 0 if fate == "crashes" else min(most, self.left)
        self.left, self.runs = self.left - made, self.runs + 1
        beat = Beat(f"r{self.runs}", 60, state="ended", done=made, details={"scheduler": "sge", "job": task.job})
        beat.state = "running" if fate == "is killed" else "ended"
        Heartbeat(self.submission.storage, beat).beat()
        code = None
        if fate == "crashes":
            code = rounds.SubmittedTask(self.submission, task, "mail").end(2, None, "No model.")
        elif fate == "stops":
            summary = Summary(9, 0, 0, made, 1.0, 75, Counts(), made, stopped_by="--max-time")
            summary = summary if self.left else replace(summary, exit_code=0, stopped_by=None, complete=True)
            code = rounds.SubmittedTask(self.submission, task, "mail").end(summary.exit_code, summary)
        if code == 99:
            self.jobs[task.job][task] = "queued"
        else:
            del self.jobs[task.job][task]
        return code

    def play(self, chance, fates, most=(1, 3)):
        while queue := [tasks for tasks in self.jobs.values() if tasks]:
            assert len(queue) <= 2 and self.runs < 200
            task, state = chance.choice([*queue[0].items()])
            if state == "queued":
                self.begin(task)
            elif (fate := chance.choice(fates)) == "stops":
                assert self.end(task, chance.randint(*most)) in (0, 99)
            else:
                self.end(task, chance.randint(*most), fate)

    def status(self):
        self.on_node = False
        return task_states.describe(self.submission)


@pytest.mark.parametrize("seed", range(12))
def test_while_each_round_does_something_the_job_is_completed_with_two_rounds_queued(tmp_path, monkeypatch, seed):
    cluster = Cluster(tmp_path, monkeypatch, items=25, nodes_may=seed % 3 > 0)
    cluster.play(random.Random(seed), ["stops", "stops", "is killed"] if cluster.nodes_may else ["stops"])
    now = cluster.status()
    assert (cluster.left, cluster.hooks, now["outcome"], now["queued"], now["running"]) == (0, [], "complete", 0, 0)


@pytest.mark.parametrize("fates", [["stops"], ["crashes"], ["is killed"], ["stops", "crashes", "is killed"]])
@pytest.mark.parametrize("nodes_may", [True, False])
def test_a_round_that_finishes_nothing_is_the_last(tmp_path, monkeypatch, fates, nodes_may):
    cluster = Cluster(tmp_path, monkeypatch, items=5, nodes_may=nodes_may)
    cluster.play(random.Random(1), fates, most=(0, 0))
    assert (cluster.runs, cluster.hooks, cluster.status()["reason"]) == (3, [75], "a round finished nothing")


def test_rows_that_a_killed_runner_had_not_saved_are_no_progress():
    beat = Beat("r", 60, rows_done=50, rows_per_second=10.0)
    assert not rounds.has_worked(beat)
    assert rounds.has_worked(replace(beat, state="ended")) and rounds.has_worked(replace(beat, rows_done=500))


def test_a_script_that_was_changed_in_out_is_never_queued(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path, monkeypatch)
    (tmp_path / cluster.submission.script_key).write_text(f"harm {cluster.submission.name}")
    with pytest.raises(UsageError, match="has been changed"):
        rounds.queue_round(cluster.submission, "2", {})


def test_the_last_task_of_a_plain_array_gives_up_although_another_was_killed(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path, monkeypatch, items=9, until_done=False)
    for task, fate in zip([*cluster.jobs["1"]], ("stops", "is killed", "stops"), strict=True):
        assert cluster.hooks == []
        cluster.begin(task)
        cluster.end(task, 1, fate)
    assert cluster.hooks == [75]


def test_a_task_that_cannot_start_does_not_hold_up_the_next_round(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path, monkeypatch, items=9, tasks=2)
    cluster.jobs["1"] = dict.fromkeys(cluster.jobs["1"], "failed")
    assert (cluster.status()["queued"], cluster.status()["active"]) == (2, False)
    cluster.begin(TaskId("1", 2))
    cluster.end(TaskId("1", 2), 1)
    assert cluster.jobs["1"] == {}


def test_only_a_job_completed_since_the_submission_counts_as_checked_and_is_never_given_up(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path, monkeypatch, items=1)
    (mark := tmp_path / ".shardrun/complete").touch()
    os.utime(mark, (1, 1))
    assert not cluster.status()["checked"]
    mark.touch()
    cluster.play(random.Random(0), ["is killed"], most=(0, 0))
    assert (cluster.hooks, cluster.status()["outcome"], cluster.status()["checked"]) == ([], "complete", True)


def test_the_scheduler_is_asked_sparingly_and_only_by_the_submitter_on_its_cluster(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path, monkeypatch, tasks=4, until_done=False)
    monkeypatch.setattr(task_states.time, "monotonic", lambda: 0.0)
    for number in (1, 2):
        cluster.begin(TaskId("1", number))
    cluster.end(TaskId("1", 2), fate="is killed")
    cluster.jobs["1"][TaskId("1", 3)] = "failed"
    here = [cluster.status() for _ in range(3)][-1]
    assert ([here[state] for state in task_states.STATES], cluster.asked) == ([1, 1, 0, 2], 1)
    assert [each["error"][:13] for each in here["failures"]] == ["It was killed", "The scheduler"]
    for change in ({"user": "bo"}, {"host": "far"}):
        cluster.submission.order, before = replace(cluster.submission.order, **change), cluster.submission.order
        far = cluster.status()
        assert ([far[state] for state in task_states.STATES], far["confirmed"]) == ([2, 2, 0, 0], False)
        cluster.submission.order = before


def test_cancel_from_elsewhere_says_where_to_go_and_queued_tasks_still_leave(tmp_path, monkeypatch):
    cluster = Cluster(tmp_path, monkeypatch, items=5)
    monkeypatch.setenv("LOGNAME", "bo")
    with pytest.raises(UsageError, match="Run this again as ada on"):
        cancel_all(cluster.submission.storage)
    cluster.play(random.Random(0), ["stops"])
    assert (cluster.runs, cluster.hooks) == (0, [])


def watched(*moments):
    """Return the exit code at each of these statuses, ten seconds apart."""
    watch = Watch(patience=3)
    return [
        watch.exit_code(before_any_run() | {"submissions": []} | each, 10.0 * at) for at, each in enumerate(moments)
    ]


def test_watch_waits_for_queued_tasks_also_of_a_job_that_was_complete_before():
    queued = {"active": True, "checked": False}
    done, lost = queued | {"checked": True}, queued | {"active": False}
    before = {"complete": True, "submissions": [queued]}
    assert watched(before, before, before | {"submissions": [done], "failed_rows": 1}) == [None, None, 1]
    assert watched(before, *[before | {"submissions": [lost]}] * 2) == [None, None, 75]
    assert watched(before | {"submissions": [lost, done]}) == [0]


def test_watch_waits_for_a_runner_that_only_seems_stale():
    def silent(*seconds):
        return watched(*({"runners": [{"id": "r", "state": "stale", "silent_seconds": each}]} for each in seconds))

    assert silent(905, 909, 901, 908, 902) == [None] * 5
    assert silent(905, 915, 925) == [None, None, 75]
