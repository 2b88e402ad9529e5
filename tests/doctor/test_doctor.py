"""`shardrun doctor`, on simulated GPUs and real folders."""

import errno
import os
import re
import resource
import time
from pathlib import Path

import pytest

from shardrun.devices import CPU, Grant
from shardrun.doctor import output, runtimes
from shardrun.doctor.machine import host
from shardrun.storage import mounts
from shardrun.storage.posix import PosixStorage
from tests.lab import ROOT, is_running
from tests.services.nvml import gpu_uuid
from tests.services.s3 import s3, s3_server  # noqa: F401

QUICK_TORCH = "raise RuntimeError('CUDA error: out of memory')"


def said(run, level, topic):
    """The text and the fix of each such finding."""
    return re.findall(rf"^{level} +{topic}  +(.*(?:\n +.*)*)", run.stdout, re.MULTILINE)


def stand_ins(folder, source):
    """Replace both runtimes in subprocesses. Returns the variable that does it."""
    for name in ("torch", "onnxruntime"):
        (folder / "stand-ins" / name).mkdir(parents=True)
        (folder / "stand-ins" / name / "__init__.py").write_text(source)
    return {"PYTHONPATH": f"{folder / 'stand-ins'}{os.pathsep}{ROOT}"}


def on(out):
    return {finding.topic: finding for finding in output.examine(str(out), under_scheduler=False)}


def test_no_gpu_is_only_a_note_and_nothing_is_left_behind(lab, fake_gpus):
    (temporary := lab.path / "tmp").mkdir()
    run = lab.command("doctor", "new/out", env=fake_gpus() | {"TMPDIR": str(temporary)})
    assert "Runs will use the CPU" in said(run, "note", "driver")[0]
    assert "computes on the CPU" in said(run, "ok", "torch")[0]
    assert "CPUExecutionProvider" in said(run, "ok", "onnxruntime")[0]
    assert "does not exist yet" in said(run, "ok", "OUT")[0]
    assert all(said(run, "ok", topic) for topic in ("CPUs", "space", "inodes", "exclusive create", "hard links"))
    assert run.stdout.endswith("No problems.\n")
    assert (sorted(os.listdir(lab.path)), os.listdir(temporary)) == (["runs", "tmp"], [])


@pytest.mark.slow
def test_a_gpu_that_the_runtimes_cannot_reach_is_a_problem_with_a_fix(lab, fake_gpus):
    machine = fake_gpus("gpu")
    run = lab.command("doctor", env=machine, code=1)
    for runtime in ("torch", "onnxruntime"):
        (problem,) = said(run, "problem", runtime)
        assert "cannot use the GPU" in problem and "--gpus none" in problem and "shardrun doctor" not in problem


def test_each_card_is_described_and_each_kind_is_tried_once_on_its_emptiest_within_the_job(lab, fake_gpus):
    note = f"import os; print(os.environ['CUDA_VISIBLE_DEVICES'], file=open('pins', 'a'), flush=True); {QUICK_TORCH}"
    busy = "gpu name=T4 total=15360 cc=75 util=97 used=9000"
    machine = fake_gpus(busy, "gpu name=T4 used=10 mode=3", "gpu name=B", "gpu name=C", "gpu lost=1")
    visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(gpu_uuid, range(3)))}
    run = lab.command("doctor", env=machine | visible | stand_ins(lab.path, note), code=1)
    assert "580.65.06" in said(run, "ok", "driver")[0]
    assert "T4, 15.0 GiB, compute capability 7.5; 97% busy" in said(run, "note", "gpu 0")[0]
    assert "exclusive mode" in said(run, "note", "gpu 1")[0]
    assert "does not answer" in said(run, "problem", "gpu 4")[0]
    assert not Path(machine["_SHARDRUN_RESERVATIONS"]).exists()
    assert sorted((lab.path / "pins").read_text().split()) == [gpu_uuid(1)] * 2 + [gpu_uuid(2)] * 2
    assert "not among this job's" in said(run, "ok", "gpu 3")[0]
    assert "it is full" in said(run, "note", "torch")[0]


def test_gpus_that_the_scheduler_did_not_give_are_left_alone(lab, fake_gpus):
    slurm = {"SLURM_ARRAY_JOB_ID": "6", "SLURM_ARRAY_TASK_ID": "0", "SLURM_CPUS_ON_NODE": "1"}
    run = lab.command("doctor", env=fake_gpus("gpu") | slurm | stand_ins(lab.path, QUICK_TORCH))
    assert said(run, "ok", "scheduler") == ["slurm, job 6, task 0"]
    assert said(run, "ok", "CPUs")[0].startswith("1 allotted")
    assert "slurm named no GPU" in said(run, "note", "GPUs")[0]
    assert "on the CPU" in said(run, "note", "torch")[0]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", "Killed"),
        ("raise ImportError('libnccl.so.2')", "ImportError: libnccl"),
        ("raise RuntimeError('CUDA error: uncorrectable ECC error encountered')", "The GPU fails"),
    ],
)
def test_a_runtime_that_crashes_is_a_problem_and_not_a_crash(tmp_path, monkeypatch, source, cause):
    monkeypatch.setenv(*stand_ins(tmp_path, source).popitem())
    finding = runtimes.ask("torch", CPU)
    assert (finding.level, cause in finding.text, bool(finding.fix)) == ("problem", True, True)


def test_a_runtime_that_hangs_is_given_up_and_ended(tmp_path, monkeypatch):
    monkeypatch.setenv(*stand_ins(tmp_path, "import time; time.sleep(600)").popitem())
    started, popen = [], runtimes.subprocess.Popen
    monkeypatch.setattr(runtimes.subprocess, "Popen", lambda *a, **k: started.append(popen(*a, **k)) or started[0])
    finding = runtimes.ask("torch", CPU, timeout=0.5)
    assert (finding.level, finding.text) == ("problem", "gave no answer on the CPU within 0.5s")
    assert not is_running(started[0].pid)


def test_a_job_is_named_and_keeps_its_files(lab):
    lab.inputs(2)
    lab.handler()
    lab.run()
    before = sorted(lab.out.rglob("*"))
    assert "holds a job of handler.py:work" in on(lab.out)["OUT"].text
    assert sorted(lab.out.rglob("*")) == before


def test_storage_that_lets_two_create_one_file_is_a_problem(tmp_path, monkeypatch):
    monkeypatch.setattr(PosixStorage, "create", lambda self, key, data: self.overwrite(key, data) or True)
    assert on(tmp_path)["exclusive create"].level == "problem"
    assert os.listdir(tmp_path) == []


def test_storage_without_links_or_with_another_clock_is_only_noted(tmp_path, monkeypatch):
    def link(source, target):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", link)
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 600)
    found = on(tmp_path)
    assert (found["hard links"].level, found["clock"].level) == ("note", "note")
    assert "problem" not in {finding.level for finding in found.values()}


def test_a_full_disk_and_a_lack_of_inodes_are_problems(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "statvfs", lambda path: os.statvfs_result((4096, 4096, 9999, 5, 5, 9999, 7, 7, 0, 255)))
    found = on(tmp_path)
    assert (found["space"].level, found["space"].text) == ("problem", "only 20.5 kB free")
    assert (found["inodes"].level, "--pack" in found["inodes"].fix) == ("problem", True)


def test_what_cannot_be_out_gets_the_fix_that_a_run_gives(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert "must be a folder" in on(tmp_path / "file")["OUT"].text
    assert on(tmp_path / "file/out")["OUT"].level == "problem"
    assert "s3://" in on("memory://out")["OUT"].fix
    monkeypatch.setattr(mounts, "filesystem_of", lambda path: "fuse.gcsfuse")
    assert "gs://" in on(tmp_path)["OUT"].fix


@pytest.mark.service
def test_a_bucket_is_tried_and_left_empty(s3):
    found = on(s3.url)
    assert (found["exclusive create"].level, "latency" in found, "hard links" in found) == ("ok", True, False)
    assert (s3.keys(), s3.unfinished_uploads()) == ([], [])
    assert on("s3://no-such-bucket/out")["OUT"].level == "problem"


def test_a_limit_on_each_process_is_pointed_out(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (resource.RLIM_INFINITY,) * 2)
    assert "memory" not in {each.topic for each in host(Grant(), None)}
    monkeypatch.setattr(resource, "getrlimit", {resource.RLIMIT_DATA: (2**30, 2**30)}.get)
    assert "may reserve 1.0 GiB" in {each.topic: each.text for each in host(Grant(), None)}["memory"]
