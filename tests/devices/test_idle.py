import getpass
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from shardrun.devices.reserve import _make_shared_folder
from tests.services.nvml import gpu_uuid, mig_uuid, set_gpus

A, B, C, D = (gpu_uuid(index) for index in range(4))


def test_jobs_started_together_take_different_idle_gpus(job, fake_gpus):
    machine = fake_gpus("gpu util=97 used=9000", "gpu", "gpu used=16000", "gpu")
    jobs = [job(machine, process=True) for _ in range(2)]
    for each in jobs:
        each.call("survey")
    for each in jobs:
        each.send("choose", gpus="idle:1")
    assert sorted(pin for each in jobs for pin in each.receive()["pins"]) == [B, D]


@pytest.mark.parametrize(
    ("line", "idle"),
    [
        ("gpu used=400 util=3 gpids=1:400", True),  # a desktop
        ("gpu reserved=1500", True),
        ("gpu used=NA util=NA pids=NA", True),
        ("gpu util=60 used=NA", False),
        ("gpu used=2000 util=NA pids=NA", False),
        ("gpu pids=1", False),
    ],
)
def test_any_one_sign_of_use_is_enough(job, fake_gpus, line, idle):
    assert ("pins" in job(fake_gpus(line)).choose("idle")) == idle


def test_the_emptiest_gpu_goes_first(job, fake_gpus):
    assert job(fake_gpus("gpu used=600", "gpu")).choose("idle:1")["pins"] == [B]


def test_mig_instances_are_judged_one_by_one(job, fake_gpus):
    machine = fake_gpus("gpu mig=1 used=4000 instances=0,1,2 0.used=4000 2.pids=1")
    assert job(machine).choose("idle")["pins"] == [mig_uuid(0, 1)]


def test_asking_for_more_than_there_are_takes_what_is_idle(job, fake_gpus):
    answer = job(fake_gpus("gpu", "gpu util=50", "gpu")).choose("idle:8")
    assert answer["pins"] == [A, C]
    assert "found 2 idle of 3" in answer["notices"][0]


def test_a_waiting_job_is_told_who_holds_each_gpu_and_gets_the_first_to_be_freed(job, fake_gpus, tmp_path):
    script = tmp_path / "train\x1b.py"
    script.write_text("print(flush=True); input()")
    command = [sys.executable, script, "--token=hunter2"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        machine = fake_gpus(f"gpu util=97 used=9000 pids={trainer.pid}:8000,99999999", "gpu used=16000", "gpu")
        holder, waiter = job(machine, process=True), job(machine)
        assert holder.choose("idle")["pins"] == [C]
        lines = waiter.choose("idle")["busy"].splitlines()
        trainer.communicate(b"\n")
    who = f"{getpass.getuser()}: {Path(sys.executable).name}"
    assert lines[1:] == [
        f"  gpu 0: 97% busy, 9000 MiB used; pid {trainer.pid} ({who} train\\x1b.py) with 8000 MiB, pid 99999999",
        "  gpu 1: 16000 MiB used; no process is listed",
        f"  gpu 2: reserved by another shardrun, pid {holder.process.pid} ({who} probe.py)",
    ]
    set_gpus(machine, "gpu", "gpu used=16000", "gpu")
    assert waiter.choose("idle")["pins"] == [A]


def test_a_reservation_ends_with_release_or_death(job, fake_gpus):
    machine = fake_gpus("gpu")
    first, second = job(machine), job(machine, process=True)
    first.choose("idle")
    first.call("release")
    assert second.choose("idle")["pins"] == [A]
    first.call("release")
    assert "busy" in first.choose("idle")
    second.kill()
    assert first.choose("idle")["pins"] == [A]


def test_a_named_gpu_is_kept_from_idle_jobs_but_not_from_others_that_name_it(job, fake_gpus):
    machine = fake_gpus("gpu", "gpu")
    assert job(machine, process=True).choose("0")["pins"] == [A]
    assert job(machine).choose("0")["pins"] == [A]
    assert job(machine).choose("idle")["pins"] == [B]


def test_an_unusable_folder_costs_the_reservation_and_not_the_run(job, fake_gpus, tmp_path):
    machine = fake_gpus("gpu")
    os.symlink(tmp_path, machine["_SHARDRUN_RESERVATIONS"])
    answer = job(machine).choose("idle")
    assert answer["pins"] == [A]
    assert f"Cannot reserve GPUs in {machine['_SHARDRUN_RESERVATIONS']}" in answer["notices"][0]
    assert list(tmp_path.iterdir()) == []


def test_the_later_of_two_jobs_that_make_the_folder_leaves_the_first_ones_in_place(tmp_path, monkeypatch):
    folder = tmp_path / "reservations"
    _make_shared_folder(folder)
    first = folder.stat()
    with monkeypatch.context() as late:
        late.setattr(os.path, "lexists", lambda path: False)  # it looked just before the first made it
        _make_shared_folder(folder)
    assert os.path.samestat(folder.stat(), first)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as two users")
def test_reservations_hold_between_users_with_private_umasks(job, fake_gpus):
    machine = fake_gpus("gpu")
    with tempfile.TemporaryDirectory(dir="/tmp") as sticky:
        os.chmod(sticky, 0o1777)
        gpus = shutil.copy(machine["FAKE_NVML_FILE"], sticky)
        os.chmod(gpus, 0o644)
        ada, bob = users = job(machine, process=True, TMPDIR="/var/tmp"), job(machine, process=True)
        for uid, user in enumerate(users, 54321):
            user.call("become", uid=uid, umask=0o077)
            user.call("setenv", FAKE_NVML_FILE=gpus, _SHARDRUN_RESERVATIONS=f"{sticky}/reservations")
        assert ada.choose("idle")["notices"] == []
        assert f"reserved by another shardrun, pid {ada.process.pid}" in bob.choose("idle")["busy"]
        ada.call("release")
        assert bob.choose("idle")["notices"] == []
        assert f"reserved by another shardrun, pid {bob.process.pid}" in ada.choose("idle")["busy"]
        bob.kill()
        assert ada.choose("idle")["notices"] == []
