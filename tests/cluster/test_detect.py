"""Each scheduler is played by the variables that its manual lists."""

import socket

import pytest

from shardrun.cluster import Task, current_task
from shardrun.devices import Grant


def task(variables, **more):
    return current_task(dict(word.split("=") for word in variables.split()) | more)


@pytest.mark.parametrize(
    ("variables", "scheduler", "job", "index", "cpus"),
    [
        ("SLURM_JOB_ID=9 SLURM_ARRAY_JOB_ID=6 SLURM_ARRAY_TASK_ID=0 SLURM_CPUS_ON_NODE=4", "slurm", "6", 0, 4),
        ("SLURM_JOB_ID=9 SLURM_CPUS_ON_NODE=8 SLURM_CPUS_PER_TASK=2", "slurm", "9", None, 8),
        ("SLURM_JOB_ID=9 SLURM_CPUS_ON_NODE=8 SLURM_CPUS_PER_TASK=2 SLURM_STEP_ID=0", "slurm", "9", None, 2),
        ("SLURM_JOB_ID=9 PBS_JOBID=9 SGE_ROOT=/sge JOB_ID=9", "slurm", "9", None, None),
        ("PBS_JOBID=21[3].head PBS_ARRAYID=3 PBS_NUM_PPN=4", "torque", "21[].head", 3, 4),
        ("PBS_JOBID=21.head PBS_VERSION=TORQUE-6.1.3", "torque", "21.head", None, None),
        ("PBS_JOBID=21[3].head PBS_ARRAY_ID=21[].head PBS_ARRAY_INDEX=3 NCPUS=6", "pbs", "21[].head", 3, 6),
        ("PBS_JOBID=21.head NCPUS=many", "pbs", "21.head", None, None),
        ("SGE_ROOT=/sge JOB_ID=2 SGE_TASK_ID=1 NSLOTS=3", "sge", "2", 1, 3),
        ("SGE_ROOT=/sge JOB_ID=2 SGE_TASK_ID=undefined NSLOTS=1", "sge", "2", None, 1),
        ("LSB_JOBID=77 LSB_JOBINDEX=10 LSB_DJOB_NUMPROC=2", "lsf", "77", 10, 2),
        ("LSB_JOBID=77 LSB_JOBINDEX=0", "lsf", "77", None, None),
    ],
)
def test_a_job_is_recognised(variables, scheduler, job, index, cpus):
    assert task(variables) == Task(scheduler, job, index, Grant(scheduler, cpus=cpus))


@pytest.mark.parametrize(
    "variables",
    ["", "SGE_ROOT=/sge", "JOB_ID=5", "SLURM_CONF=/etc/slurm SLURM_JOB_ID=", "NCPUS=4", "KUBERNETES_SERVICE_HOST=k"],
)
def test_a_login_node_or_a_plain_pod_is_no_job(variables):
    assert task(variables) is None


@pytest.mark.parametrize(("host", "job"), [("label-photos-0", "label-photos"), ("renamed", None)])
def test_an_indexed_job_owns_the_gpus_that_its_pod_shows(host, job):
    expected = Task("kubernetes", job, 0, Grant("kubernetes", isolated=True))
    assert task(f"JOB_COMPLETION_INDEX=0 HOSTNAME={host}") == expected


@pytest.mark.parametrize(
    ("ids", "gpus"),
    [("2 0", ("2", "0")), ("gpu1 GPU3 gpu1", ("1", "3")), ("GPU-1a2b-33", ("GPU-1a2b-33",)), ("", None)],
)
def test_grid_engine_names_gpus_by_the_sites_ids(ids, gpus):
    assert task("SGE_ROOT=/sge JOB_ID=2", SGE_HGR_gpu=ids).grant.gpus == gpus


@pytest.mark.parametrize(
    ("text", "nodes", "gpus"),
    [
        ("a-gpu1-gpu3\na-gpu1-gpu0\n", 1, ("3", "0")),
        ("other-gpu0\nA-gpu1.example.org-gpu2\n", 2, ("2",)),
        ("alias-gpu1\n", 1, ("1",)),
        ("other-gpu1\n", 2, None),
        ("", 1, None),
        (None, 1, None),
    ],
)
def test_torque_names_this_hosts_gpus_in_a_file(tmp_path, monkeypatch, text, nodes, gpus):
    monkeypatch.setattr(socket, "gethostname", lambda: "a-gpu1.cluster")
    path = tmp_path / "21.headgpu"
    if text is not None:
        path.write_text(text)
    assert task(f"PBS_JOBID=21.head PBS_NUM_NODES={nodes}", PBS_GPUFILE=str(path)).grant == Grant("torque", gpus)
