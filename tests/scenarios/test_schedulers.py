"""Arrays on a real Slurm and a real Grid Engine, which these tests start and stop."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.cluster.standin import Site
from tests.lab import ROOT, Lab, until
from tests.services.s3 import s3, s3_server  # noqa: F401

pytestmark = pytest.mark.service

SERVICES = {"slurm": ROOT / "tests/services/slurm.sh", "sge": ROOT / "tests/services/gridengine.sh"}
HELD = """
def work(path):
    task = os.environ.get("SLURM_ARRAY_TASK_ID") or os.environ["SGE_TASK_ID"]
    note(f"{task} {path.name}")
    hold()
    return {"text": path.read_text(), "password": os.environ.get("DB_PASSWORD")}
"""
TWO_FOR_EACH_TASK = """
made = []

def work(path):
    if len(made) == 2:
        hold()  # until the walltime
    made.append(note(path.name))
    return {"text": path.read_text()}
"""
NOT_FROM_NODES = """#!/bin/bash
[ -z "$SLURMD_NODENAME$SGE_JOB_SPOOL_DIR" ] || { echo "This host may not submit." >&2; exit 1; }
PATH=${PATH#*/bin:} exec "${0##*/}" "$@"
"""
UNTIL_DONE = ("--array", 2, "--until-done", "--walltime", "20s", "--on-end", "echo $SHARDRUN_EXIT >> ended")
only_slurm = pytest.mark.parametrize("server", ["slurm"], indirect=True)


class Cluster:
    def __init__(self, name, folder, lab):
        self.name, self.lab = name, lab
        self._enter = (SERVICES[name], "exec", folder, "--")
        lab.env |= {"SHARDRUN_GPUS": None, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}

    def run(self, *words, code=0):
        return self.lab.start_program(*self._enter, *words).wait(code)

    def submit(self, *options, code=0):
        return self.run("shardrun", "submit", self.lab.inp, self.lab.out, *options, code=code)

    def queue(self):
        return self.run(*(["squeue", "-h"] if self.name == "slurm" else ["qstat"])).stdout

    def drain(self):
        until(lambda: not self.queue(), "an empty queue")

    def cancel(self, job, task):
        self.run(*(["scancel", f"{job}_{task}"] if self.name == "slurm" else ["qdel", job, "-t", task]))

    def clear(self):
        self.run(*(["scancel", "--me"] if self.name == "slurm" else ["qdel", "-u", "root"]), code=None)
        self.drain()

    def log(self, job, task):
        file = self.lab.out / f".shardrun/logs/{self.name}-{job}.{task}.log"
        return file.read_text() if file.exists() else ""


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """`servers(name)` starts that scheduler, once."""
    folders = {}

    def start(name):
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp(name)
            subprocess.run([SERVICES[name], "up", folders[name]], env=os.environ | {"GPUS": "3"}, check=True)
        return folders[name]

    yield start
    for name, folder in folders.items():
        subprocess.run([SERVICES[name], "down", folder], check=True)


@pytest.fixture(params=SERVICES)
def server(request):
    return request.param


@pytest.fixture
def cluster(server, servers, tmp_path):
    with Lab(tmp_path / "my $HOME's work") as lab:
        cluster = Cluster(server, servers(server), lab)
        yield cluster
        cluster.clear()


def test_an_array_finishes_although_one_task_is_cancelled_part_way(cluster):
    lab = cluster.lab
    lab.inp, lab.out = lab.path / 'in "$1"', lab.path / "out $JOB_ID %A\n#$ -q none"
    names = lab.inputs(60)
    lab.handler(HELD)
    options = ["--array", "3", "--walltime", "10m", "--setup", "export DB_PASSWORD='a, \"b\" $c'"]
    job = cluster.submit(*options).stdout.strip()
    until(lambda: len(lab.notes()) == 3, "three tasks at work")
    held = dict(note.split() for note in lab.notes())
    cluster.cancel(job, "2")
    until(lambda: "Stopped by SIG" in cluster.log(job, 2), "the cancelled task's clean stop")
    lab.open_gate()
    cluster.drain()

    lab.assert_complete(names)
    assert lab.result(names[0])["password"] == 'a, "b" $c'
    assert sorted(note.split()[1] for note in lab.notes()) == sorted([*names, held["2"]])
    runners = {(each["scheduler"], each["job"], str(each["task"])) for each in lab.status()["runners"]}
    assert runners == {(cluster.name, job, task) for task in held}

    again = cluster.submit(*options).stdout.strip()
    cluster.drain()
    assert "60 of 60 items done" in cluster.log(again, 1)
    assert len(lab.notes()) == len(names) + 1


def test_an_array_after_one_that_met_its_walltime_finishes_the_job(cluster, tmp_path):
    lab = cluster.lab
    lab.out = tmp_path / "out"  # a plain path, which the directives name
    names = lab.inputs(4)
    lab.handler(HELD)
    resources = ["--gpus-per-task", "0", "--memory", "100M", "--queue", "main" if cluster.name == "slurm" else "all.q"]
    first = cluster.submit("--array", "2", "--walltime", "16s", *resources).stdout.strip()
    options = ["--after", first, "--cpus-per-task", "2", "--account", "lab", "--setup", "touch go"]
    second = cluster.submit("--array", "2", *options, *resources).stdout.strip()
    cluster.drain()
    assert "Stopped by --max-time: 0 of 4" in cluster.log(first, 1)
    assert "4 of 4 items done" in cluster.log(second, 1)
    assert len(list((lab.out / ".shardrun/logs").glob(f"{cluster.name}-*"))) == 4
    lab.assert_complete(names)


@pytest.mark.parametrize("nodes_may", [True, False])
def test_a_job_of_three_walltimes_ends_by_itself(cluster, nodes_may):
    lab = cluster.lab
    names = lab.inputs(10)
    lab.handler(TWO_FOR_EACH_TASK)
    if not nodes_may:
        (wrapper := lab.path / "bin" / ("sbatch" if cluster.name == "slurm" else "qsub")).parent.mkdir()
        wrapper.write_text(NOT_FROM_NODES)
        wrapper.chmod(0o755)
    cluster.run("bash", "-c", 'PATH=$PWD/bin:$PATH exec "$@"', "-", "shardrun", "submit", "in", "out", *UNTIL_DONE)
    rounds = set()

    def is_empty():
        queue = cluster.queue()
        rounds.add(len(set(re.findall(r"(?m)^ *(\d+)", queue))))
        requeued = re.findall(r"(?m)^ *(\S+).*BeginTime", queue)
        time.sleep(2.5 if requeued else 0.5)  # it would wait two minutes, and a node refuses it within the same second
        for task in requeued:
            cluster.run("scontrol", "update", f"JobId={task}", "StartTime=now", code=None)
        return not queue

    until(is_empty, "an empty queue", patience=240)
    lab.assert_complete(names)
    assert (sorted(lab.notes()), (lab.path / "ended").read_text(), max(rounds)) == (names, "0\n", 2)
    (submission,) = json.loads(cluster.run("shardrun", "status", "out", "--json").stdout)["submissions"]
    assert (submission["outcome"], submission["failed"], submission["queued"]) == ("complete", 0, 0)
    assert len(submission["jobs"]) == (4 if nodes_may else 2)
    if cluster.name == "slurm":
        states = cluster.run("squeue", "-h", "-t", "all", "-j", ",".join(submission["jobs"]), "-o", "%T").stdout
        assert "COMPLETED" in states and "FAILED" not in states


def test_tasks_that_all_crash_stop_after_a_round_and_cancel_empties_the_queue(cluster):
    lab = cluster.lab
    lab.inputs(4)
    lab.handler("import nowhere\ndef work(path): pass")
    cluster.submit(*UNTIL_DONE)
    said = cluster.run("shardrun", "status", "out", "--watch", code=75).stdout
    assert "2 ended, 2 failed\n  Given up" in said and "No module named 'nowhere'" in said
    assert (cluster.queue(), (lab.path / "ended").read_text()) == ("", "75\n")

    lab.handler(HELD)
    job = cluster.submit("--array", 2, "--until-done").stdout.strip()
    until(lambda: len(lab.notes()) == 2, "two tasks at work")
    assert "2 queued, 2 running" in cluster.run("shardrun", "status", "out").stdout
    if cluster.name == "slurm":  # as when a task is preempted
        cluster.run("scontrol", "requeue", f"{job}_0")
        until(lambda: "3 queued, 1 running" in cluster.run("shardrun", "status", "out").stdout, "a requeued task")
    cluster.run("shardrun", "cancel", "out")
    cluster.drain()
    assert "4 ended\n  Cancelled" in cluster.run("shardrun", "status", "out").stdout


def test_the_schedulers_refusal_is_passed_on(cluster):
    cluster.lab.inputs(1)
    cluster.lab.handler()
    refused = cluster.submit("--array", "2", "--queue", "nowhere", code=2)
    assert "refused the job" in refused.error
    assert "nowhere" in refused.error
    assert cluster.queue() == ""


@only_slurm
@pytest.mark.parametrize(("command", "script"), [("qsub", "torque.pbs"), ("sbatch", "slurm.sbatch")])
def test_a_hand_written_script_does_the_job(cluster, command, script):
    lab = cluster.lab
    names = lab.inputs(30)
    lab.handler()
    job = cluster.run(command, ROOT / "examples/cluster" / script).stdout.split()[-1]
    cluster.drain()
    lab.assert_complete(names)
    assert sorted(lab.notes()) == names
    assert cluster.run("squeue", "-h", "-r", "-t", "all", "-j", job, "-o", "%T").stdout.split() == ["COMPLETED"] * 10


def test_with_out_in_a_bucket_the_script_goes_there_and_the_logs_stay_here(lab, s3):
    names = lab.inputs(3)
    lab.handler()
    lab.out = f"{s3.url}/out"
    site = Site(lab)  # the real schedulers have a network of their own, which the bucket is not on
    site.install("slurm")
    assert f"{lab.path}/.shardrun-logs" in site.submit().stderr
    (copy,) = s3.keys("out/.shardrun/scripts/")
    assert s3.get(f"out/.shardrun/scripts/{copy}").decode() == site.queued["script"]
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in site.queued["script"]
    site.start_task().wait()
    assert "3 of 3 items done" in (lab.path / ".shardrun-logs/slurm-21.1.log").read_text()
    assert [key for key in s3.keys("out/") if key[0] != "."] == [f"{name}.json" for name in names]
