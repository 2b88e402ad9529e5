"""What is peculiar to Torque and OpenPBS, on the stand-in: the login shell, qdel, GPU modes, cgroups and limits."""

import os
import signal
import sys
from collections import Counter

import psutil
import pytest

from tests.cluster.standin import Site
from tests.lab import until
from tests.services.nvml import gpu_uuid

WORKERS = """
note(f'{os.environ["CUDA_VISIBLE_DEVICES"]} {os.environ["OMP_NUM_THREADS"]}')

def work(path):
    hold()
    return 1
"""
STUCK_ON_THE_THIRD = """
def work(path):
    note(path.name)
    if len((HERE / "notes").read_bytes().split(b"\\0")) > 3:
        hold()
    return {"text": path.read_text()}
"""
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere RLIMIT_DATA does not limit mmap")


@pytest.fixture
def site(lab):
    lab.inputs(6)
    lab.handler()
    lab.env["OMP_NUM_THREADS"] = None
    site = Site(lab)
    site.install("torque")
    return site


def run_workers(site, count):
    """Return each worker's GPU and threads."""
    task = site.start_task()
    until(lambda: len(site.lab.notes()) >= count or not task.is_running, f"{count} workers")
    site.lab.open_gate()
    task.wait()
    return [note.split(" ") for note in site.lab.notes()]


@pytest.mark.parametrize(("gpus", "cgroups", "used"), [(1, False, [2]), (1, True, [2]), (2, True, [1, 2])])
def test_a_task_runs_on_the_gpus_that_it_was_given(site, lab, fake_gpus, gpus, cgroups, used):
    lab.handler(WORKERS)
    site.configure_node(fake_gpus, cgroups=cgroups)
    site.submit("--gpus-per-task", gpus)
    assert sorted(pin for pin, _ in run_workers(site, gpus)) == [gpu_uuid(number) for number in used]
    assert "Warning" not in site.log()


@pytest.mark.parametrize(
    ("options", "workers"), [(("--workers-per-gpu", 2), 2), (("--setup", "export SHARDRUN_WORKERS_PER_GPU=2"), 1)]
)
def test_a_gpu_takes_two_workers_only_if_submit_knew_to_ask_for_shared_mode(site, lab, fake_gpus, options, workers):
    lab.handler(WORKERS)
    site.configure_node(fake_gpus)
    site.submit(*options)
    assert Counter(pin for pin, _ in run_workers(site, workers)) == {gpu_uuid(2): workers}
    assert ("exclusive mode" in site.log()) == (workers == 1)


def test_results_and_logs_get_the_submitters_umask(site, lab):
    site.submit(umask=0o027)
    site.start_task().wait()
    for file in ("00000.txt.json", ".shardrun/logs/torque-21.1.log"):
        assert (lab.out / file).stat().st_mode & 0o777 == 0o640


def test_qdel_leaves_no_time_to_stop_and_loses_no_result(site, lab):
    names = lab.inputs(6)
    lab.handler(STUCK_ON_THE_THIRD)
    assert "kills at once" in site.submit().stderr
    task = site.start_task()
    until(lambda: len(lab.outputs()) == 2 and len(lab.notes()) == 3, "two results, and a third item at work")
    done = [name.removesuffix(".json") for name in lab.outputs()]
    for process in psutil.Process(task.pid).children(recursive=True):
        process.suspend()  # on a busy machine, the runner could otherwise stop before the test sends the kill
    assert site.qdel(task).code == -signal.SIGTERM
    assert lab.placeholders()
    assert "Stopped by" not in site.log()

    lab.open_gate()
    site.start_task(2).wait()
    lab.assert_complete(names)
    assert [lab.counts()[name] for name in done] == [1, 1]


def test_on_a_node_with_exec_with_exec_qdel_is_a_clean_stop(site, lab):
    lab.inputs(300)
    lab.handler("def work(path):\n time.sleep(0.1)\n return 1")
    site.configure_node(exec_with_exec=True)
    site.submit()
    task = site.start_task()
    until(lab.outputs)
    site.qdel(task)
    assert lab.placeholders() == []
    assert "Stopped by SIGTERM" in site.log()


def test_with_a_walltime_a_task_stops_cleanly_by_itself(site, lab):
    lab.handler(STUCK_ON_THE_THIRD)
    site.submit("--walltime", "1h", "--setup", "SECONDS=3418")
    site.start_task().wait(75)
    assert "Stopped by --max-time" in site.log()
    assert lab.placeholders() == []


@pytest.mark.parametrize(
    ("options", "asked"),
    [(("--gpus-per-task", 4), "4 GPUs"), (("--gpus-per-task", 0, "--cpus-per-task", 9), "9 CPUs")],
)
def test_a_request_that_no_node_can_meet_is_explained(site, options, asked):
    refused = site.submit(*options, code=2).error
    assert "cannot locate feasible nodes" in refused
    assert f"No node seems to have what one task asks for: {asked}." in refused
    assert not site.queued


@only_linux
def test_an_item_beyond_the_memory_request_fails_by_name(site, lab):
    lab.handler("def work(path):\n return len(bytes(2**31 if path.name == '00003.txt' else 1))")
    assert "may reserve" not in site.submit("--memory", "4G", "--dry-run").stderr
    assert "may reserve" in site.submit("--memory", "1G", "--retries", 0).stderr
    site.start_task().wait(1)
    assert list(lab.failures()) == ["00003.txt"]
    assert "memory" in lab.failures()["00003.txt"]["error"].lower()
    assert len(lab.outputs()) == 5


@pytest.mark.skipif(os.cpu_count() < 2, reason="one CPU cannot be divided")
@pytest.mark.parametrize(("own", "threads"), [(None, "1"), ("3", "3")])
def test_openpbs_thread_count_is_divided_among_workers_but_the_users_is_kept(site, lab, own, threads):
    lab.handler(WORKERS)
    site.install("pbs")
    site.submit("--gpus-per-task", 0, "--cpus-per-task", 2, "--workers-per-gpu", 2, env={"OMP_NUM_THREADS": own})
    assert [count for _, count in run_workers(site, 2)] == [threads] * 2
