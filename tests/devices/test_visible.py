"""A run never steps outside CUDA_VISIBLE_DEVICES, nor outside what its scheduler gave."""

import json
import os
import subprocess
import sys

import pytest

from tests.services.nvml import gpu_uuid, mig_uuid

A, B, C = (gpu_uuid(index) for index in range(3))
THREE = ("gpu", "gpu", "gpu")
MIXED = ("gpu name=T4", "gpu name=A100", "gpu name=T4")
PARTITIONED = ("gpu", "gpu mig=1 instances=0,2")
ROWS = {
    "": [],
    "-1": [],
    "NoDevFiles": [],
    "all": [],
    "0,0": [],
    "GPU-0000000": [],
    "3": [],
    f"{A},{A[:12]}": [],
    "0,9,1": [A],
    "1,-1,2": [B],
    f"0,{B}": [A],
    f"{B},0": [B],
    f"{B},GPU-ffff,{C}": [B],
    "2, 0": [C, A],
    "1gpu,2": [B, C],
    "0,1,2,": [A, B, C],
    "GPU-00000002": [C],
    f"{C},{A}": [C, A],
}


@pytest.mark.parametrize(("visible", "pins"), ROWS.items())
def test_the_variable_is_read_as_cuda_reads_it(job, fake_gpus, visible, pins):
    answer = job(fake_gpus(*THREE), visible).choose()
    assert answer["pins"] == (pins or [""])
    if not pins:
        assert f"CUDA_VISIBLE_DEVICES={visible!r}" in answer["notices"][0]


@pytest.mark.slow
def test_torch_counts_the_same_gpus(fake_gpus):
    code = (
        "import json, os, sys, torch\n"
        "for os.environ['CUDA_VISIBLE_DEVICES'] in json.loads(sys.argv[1]): print(torch.cuda.device_count())"
    )
    command = [sys.executable, "-c", code, json.dumps(list(ROWS))]
    counts = subprocess.check_output(command, env=os.environ | fake_gpus(*THREE), text=True).split()
    assert dict(zip(ROWS, map(int, counts), strict=True)) == {row: len(pins) for row, pins in ROWS.items()}


def test_gpus_are_numbered_as_in_nvidia_smi_even_within_the_variable(job, fake_gpus):
    inside = job(fake_gpus(*THREE), "1,2")
    assert inside.choose("1")["pins"] == [B]
    assert inside.choose("all")["pins"] == [B, C]
    for name in ("0", A):
        assert "outside CUDA_VISIBLE_DEVICES='1,2'.\nChoose among gpu 1, gpu 2" in inside.choose(name)["error"]


def test_idle_keeps_to_the_variable(job, fake_gpus):
    assert "gpu 1: 90% busy" in job(fake_gpus("gpu", "gpu util=90"), "1").choose("idle")["busy"]


def test_a_number_among_unlike_gpus_is_passed_on_as_it_is(job, fake_gpus):
    unsure = job(fake_gpus(*MIXED), "0,2")
    answer = unsure.choose()
    assert [(each["label"], each["pin"]) for each in answer["devices"]] == [("cuda 0", "0"), ("cuda 2", "2")]
    assert unsure.call("sample") == [{}, {}]
    for request in ("0", A, "idle"):
        assert "CUDA_DEVICE_ORDER=PCI_BUS_ID" in unsure.choose(request)["error"]


def test_numbers_among_unlike_gpus_are_known_in_pci_order_or_when_all_are_named(job, fake_gpus):
    assert job(fake_gpus(*MIXED), "1", CUDA_DEVICE_ORDER="PCI_BUS_ID").choose()["pins"] == [B]
    assert job(fake_gpus(*MIXED), "0,1,2").choose()["pins"] == [A, B, C]


@pytest.mark.parametrize(
    ("visible", "pins"),
    [
        (mig_uuid(1, 2), [mig_uuid(1, 2)]),
        (f"MIG-00010002,{mig_uuid(1, 0)}", [mig_uuid(1, 2), mig_uuid(1, 0)]),
        (f"MIG-{B}/1/0", [f"MIG-{B}/1/0"]),
        ("MIG-0001", [""]),
        (B, [mig_uuid(1, 0)]),
        ("1", ["1"]),
    ],
)
def test_an_inherited_mig_instance_never_grows_into_its_neighbours(job, fake_gpus, visible, pins):
    assert job(fake_gpus(*PARTITIONED), visible).choose()["pins"] == pins


@pytest.mark.parametrize("visible", ["1,2", f"{B},{C}"])
def test_a_lost_gpu_in_the_variable_costs_only_itself(job, fake_gpus, visible):
    answer = job(fake_gpus("gpu", "gpu lost=1", "gpu"), visible).choose()
    assert answer["pins"] == [C]
    assert answer["notices"] == ["gpu 1 does not answer (GPU is lost); going on without it."]


def test_without_nvml_the_variable_is_trusted(job, no_driver):
    blind = job(no_driver, "3,1")
    answer = blind.choose(require_gpu=True)
    assert answer["pins"] == ["3", "1"]
    assert "without checking" in answer["notices"][0]
    assert blind.choose("1")["pins"] == ["1"]
    assert "outside CUDA_VISIBLE_DEVICES" in blind.choose("0")["error"]
    assert "Driver Not Loaded" in blind.choose("idle")["error"]
    assert job(no_driver, "NoDevFiles").choose()["pins"] == [""]


def test_gpus_that_a_scheduler_did_not_name_are_used_only_on_request(job, fake_gpus):
    task = job(fake_gpus(*THREE))
    answer = task.choose(grant={"scheduler": "slurm"})
    assert answer["pins"] == [""]
    assert "(slurm) named none" in answer["notices"][0] and "--gpus" in answer["notices"][0]
    assert "--gpus" in task.choose(grant={"scheduler": "slurm"}, require_gpu=True)["error"]
    assert task.choose("idle:1", grant={"scheduler": "sge"})["pins"] == [A]
    assert task.choose("all", grant={"scheduler": "sge"})["pins"] == [A, B, C]
    assert task.choose(grant={"scheduler": "kubernetes", "isolated": True})["pins"] == [A, B, C]
    assert job(fake_gpus(*THREE), "2").choose(grant={"scheduler": "slurm"})["pins"] == [C]


@pytest.mark.parametrize(
    ("lines", "visible", "granted", "pins"),
    [
        (THREE, None, ["2"], [C]),
        (THREE, None, [B], [B]),
        (THREE, None, ["7"], [""]),
        (THREE, "0,1,2", ["1"], [B]),
        (THREE, "0", ["1"], [""]),
        (MIXED, "1", ["1"], ["1"]),
        (["gpu"], None, ["3"], [A]),  # renumbered by a cgroup
    ],
)
def test_a_grant_narrows_the_choice(job, fake_gpus, lines, visible, granted, pins):
    task = job(fake_gpus(*lines), visible)
    assert task.choose(grant={"scheduler": "torque", "gpus": granted})["pins"] == pins
    assert task.choose("all", grant={"scheduler": "torque", "gpus": granted})["pins"] == pins


@pytest.mark.parametrize(
    ("lines", "granted", "visible", "pins"),
    [
        (["gpu"], "2", "2", [A]),
        (["gpu"], "2", "0", [A]),
        (["gpu"], "2", "1", [""]),
        (["gpu"], "2", "", [""]),
        (["gpu", "gpu"], "1,2", "1,2", [A, B]),
        (["gpu", "gpu"], "10,9", "10", [B]),
        (["gpu", "gpu"], "1,2", "1", [B]),  # CUDA can read it, so it means what CUDA says
        (["gpu name=T4", "gpu name=A100"], "2,3", "3", [B]),
        (["gpu mig=1 instances=0,2"], "2", "2", [mig_uuid(0, 0), mig_uuid(0, 2)]),
        (["gpu", "gpu"], "2", "2", [""]),  # not all of these are the job's
    ],
)
def test_the_nodes_numbers_are_found_again_after_a_cgroup_renumbers(job, fake_gpus, lines, granted, visible, pins):
    task = job(fake_gpus(*lines), visible)
    assert task.choose(grant={"scheduler": "torque", "gpus": granted.split(",")})["pins"] == pins


def test_the_option_cannot_leave_a_grant(job, fake_gpus):
    answer = job(fake_gpus(*THREE)).choose("0", grant={"scheduler": "torque", "gpus": ["2"]})
    assert "outside the scheduler's grant (2)" in answer["error"]
