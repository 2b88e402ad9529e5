"""Torque's and PBS Pro's lines follow their qsub manuals. The other two also run on the real thing, in scenarios."""

import pytest

from shardrun.cluster.resources import Resources
from shardrun.cluster.schedulers import SCHEDULERS, Request
from shardrun.errors import UsageError

EVERYTHING = {
    "array": "10",
    "walltime": "1d2h3m",
    "gpus_per_task": "2",
    "cpus_per_task": "4",
    "memory": "16G",
    "queue": "gpu",
    "account": "lab-7",
}


@pytest.fixture(autouse=True)
def qconf(tmp_path, monkeypatch):
    """`qconf(rows)` gives the site a Grid Engine with these resources. Until then it has none."""
    monkeypatch.setenv("PATH", str(tmp_path))

    def install(rows):
        (tmp_path / "qconf").write_text(f"#!/bin/sh\necho '#name shortcut type relop requestable consumable\n{rows}'")
        (tmp_path / "qconf").chmod(0o755)

    return install


def directives(scheduler, logs="/logs", shares_gpus=False, **typed):
    return set(SCHEDULERS[scheduler].directives(Request(Resources.read({"array": "3"} | typed), logs, shares_gpus)))


@pytest.mark.parametrize(
    ("scheduler", "lines"),
    [
        ("torque", "-t 0-9|-l nodes=1:ppn=4:gpus=2|-l mem=16384mb|-l walltime=26:03:00|-q gpu|-A lab-7|-V|-o /logs/"),
        ("pbs", "-J 0-9|-r y|-l select=1:ncpus=4:ngpus=2:mem=16384mb|-l walltime=26:03:00|-q gpu|-A lab-7|-V"),
        ("slurm", "--array=0-9|--gres=gpu:2|--cpus-per-task=4|--mem=16384M|--time=26:03:00|--partition=gpu"),
        ("sge", "-t 1-10|-l gpu=2|-pe smp 4|-l mem_free=16384M|-l h_rt=26:03:00|-q gpu|-A lab-7|-S /bin/bash|-notify"),
    ],
)
def test_each_scheduler_is_asked_in_its_own_words(scheduler, lines):
    assert set(lines.split("|")) <= directives(scheduler, **EVERYTHING)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_one_gpu_is_the_default_and_zero_asks_for_none(scheduler):
    assert sum("gpu" in line for line in directives(scheduler)) == 1
    assert not any("gpu" in line for line in directives(scheduler, gpus_per_task="0"))


def test_torque_shares_a_gpu_only_among_several_workers():
    assert "-l nodes=1:gpus=1" in directives("torque")
    assert "-l nodes=1:gpus=1:shared" in directives("torque", shares_gpus=True)
    assert "-l nodes=1" in directives("torque", shares_gpus=True, gpus_per_task="0")


@pytest.mark.parametrize(
    ("scheduler", "jobs", "line"),
    [
        ("torque", ("21[].head",), "-W depend=afteranyarray:21[].head"),
        ("torque", ("20.head", "21[]", "22"), "-W depend=afteranyarray:21[],afterany:20.head:22"),
        ("pbs", ("21[].head", "22"), "-W depend=afterany:21[].head:22"),
        ("slurm", ("21", "22_3"), "--dependency=afterany:21:22_3"),
        ("sge", ("21", "22"), "-hold_jid 21,22"),
    ],
)
def test_after_waits_for_whole_arrays_however_they_end(scheduler, jobs, line):
    assert SCHEDULERS[scheduler].dependency(Resources.read({"array": "1", "after": jobs}).after) == line


@pytest.mark.parametrize(
    ("rows", "gpus", "lines", "warns"),
    [
        ("gpu_card gc INT <= YES JOB 0 0\nmem_free mf MEMORY <= YES YES 0 0", "1", "gpu_card=1 mem_free=4096M", False),
        ("gpu gpu DOUBLE <= YES YES 0 0\nmem_free mf MEMORY <= YES NO 0 0", "1", "gpu=0.25 mem_free=16384M", False),
        ("ngpus g INT <= YES YES 0 0", "4", "ngpus=1", False),
        ("gpu gpu INT <= YES YES 0 0", "1", "gpu=1", True),
    ],
)
def test_grid_engine_is_asked_by_the_sites_names_and_units(qconf, caplog, rows, gpus, lines, warns):
    qconf(rows)
    assert {f"-l {line}" for line in lines.split()} <= directives("sge", **EVERYTHING | {"gpus_per_task": gpus})
    assert ("reserves 4 GPUs, not 1" in caplog.text) == warns


@pytest.mark.parametrize(("walltime", "seconds"), [("10s", 5), ("1m", 40), ("1h", 3420), ("2d", 172_500)])
def test_work_stops_a_little_before_the_walltime(walltime, seconds):
    assert Resources.read({"array": "1", "walltime": walltime}).working_time == seconds


@pytest.mark.parametrize(
    ("name", "value", "says"),
    [
        ("array", "0", "1 or more"),
        ("array", "0-9", "whole number"),
        ("walltime", "30", "not minutes"),
        ("walltime", "4:00", "such as"),
        ("memory", "16", "such as 6GiB"),
        ("queue", "a b", "--directive"),
        ("account", "a\nid", "--directive"),
        ("after", ("",), "job's id"),
        ("after", ("2.1-4:1",), "job's id"),
        ("directive", ("-q a\nid",), "one line"),
    ],
)
def test_a_value_that_a_directive_would_garble_is_refused(name, value, says):
    with pytest.raises(UsageError, match=f"--{name} cannot be .*{says}"):
        Resources.read({"array": "1", name: value})
