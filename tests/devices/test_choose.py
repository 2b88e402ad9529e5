import pytest

from tests.services.nvml import gpu_uuid, mig_uuid

A, B, C = (gpu_uuid(index) for index in range(3))


def test_by_default_every_gpu_is_used_and_pinned_by_uuid(job, fake_gpus):
    answer = job(fake_gpus("gpu name=Tesla_T4 total=15360", "gpu util=99 mode=3")).choose()
    fields = ("label", "pin", "name", "memory", "exclusive", "number", "members")
    assert [[each[field] for field in fields] for each in answer["devices"]] == [
        ["gpu 0", A, "Tesla T4", 15360 << 20, False, "0", []],
        ["gpu 1", B, "NVIDIA Fake GPU", 16384 << 20, True, "1", []],
    ]
    assert answer["notices"] == []


def test_gpus_are_named_by_number_uuid_or_prefix(job, fake_gpus):
    user = job(fake_gpus("gpu", "gpu", "gpu"))
    assert user.choose("2,0")["pins"] == [C, A]
    assert user.choose(f"{B},GPU-00000002")["pins"] == [B, C]
    assert user.choose(f"1,{B}")["pins"] == [B]
    assert "could be any of gpu 0, gpu 1, gpu 2" in user.choose("GPU-0000")["error"]
    assert "which has 0,1,2" in user.choose("GPU-ff")["error"]
    assert "for a count, use --gpus idle:N" in user.choose("3")["error"]


def test_none_is_the_cpu_without_a_notice(job, fake_gpus):
    user = job(fake_gpus("gpu"))
    answer = user.choose("none")
    assert (answer["devices"][0]["label"], answer["pins"], answer["notices"]) == ("cpu", [""], [])
    assert "contradict" in user.choose("none", require_gpu=True)["error"]


@pytest.mark.parametrize("gpus", [None, "all", "idle", "idle:2"])
def test_no_gpu_is_a_notice_or_an_error_but_never_a_wait(job, no_driver, gpus):
    user = job(no_driver)
    answer = user.choose(gpus)
    assert answer["pins"] == [""]
    assert answer["notices"] == ["No GPU, so using the CPU: NVIDIA's management library says: Driver Not Loaded."]
    assert "--require-gpu" in user.choose(gpus, require_gpu=True)["error"]


def test_a_named_gpu_is_never_replaced_by_the_cpu(job, fake_gpus, no_driver):
    assert "Driver Not Loaded" in job(no_driver).choose("0")["error"]
    assert "gpu 1 does not answer" in job(fake_gpus("gpu", "gpu lost=1")).choose("1")["error"]


@pytest.mark.parametrize("gpus", [None, "0,1,2,3", "idle"])
def test_unusable_gpus_are_skipped_each_with_its_reason(job, fake_gpus, gpus):
    answer = job(fake_gpus("gpu lost=1", "gpu", "gpu mode=2", "gpu mig=1")).choose(gpus)
    assert answer["pins"] == [B]
    assert answer["notices"] == [
        "gpu 0 does not answer (GPU is lost); going on without it.",
        "gpu 2 is in the prohibited compute mode; going on without it.",
        "gpu 3 is in MIG mode and has no instance; going on without it.",
    ]


def test_idle_does_not_wait_for_a_gpu_that_cannot_work(job, fake_gpus):
    answer = job(fake_gpus("gpu mode=2")).choose("idle")
    assert answer["pins"] == [""]
    assert "prohibited" in answer["notices"][0]


def test_each_mig_instance_is_a_device(job, fake_gpus):
    user = job(fake_gpus("gpu", "gpu mig=1 instances=0,4 4.total=9984"))
    devices = user.choose()["devices"]
    assert [each["label"] for each in devices] == ["gpu 0", "gpu 1 MIG-00010000", "gpu 1 MIG-00010004"]
    assert devices[2]["memory"] == 9984 << 20
    assert user.choose("1")["pins"] == user.choose(B)["pins"] == [mig_uuid(1, 0), mig_uuid(1, 4)]
    assert user.choose("MIG-00010004")["pins"] == [mig_uuid(1, 4)]
