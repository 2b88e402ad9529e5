"""The whole command on simulated GPUs, which NVML lists but nothing can compute on."""

from collections import Counter

import pytest

from tests.lab import until
from tests.services.nvml import gpu_uuid, set_gpus

WHERE = """
PINNED = os.environ["CUDA_VISIBLE_DEVICES"]

class Where(shardrun.Handler):
    def __init__(self):
        number, threads = os.environ["SHARDRUN_WORKER"], os.environ.get("OMP_NUM_THREADS")
        note(f"{PINNED} {self.device} {number} {os.getpid()} {threads}")

    def predict(self, batch):
        hold()
        if PINNED == os.environ.get("BROKEN"):
            raise RuntimeError(os.environ["MESSAGE"])
        time.sleep(0.01)
        return [[PINNED, os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH")]] * len(batch)
"""


@pytest.fixture
def gpus(lab, fake_gpus):
    def install(*lines):
        lab.env |= fake_gpus(*lines) | {"SHARDRUN_GPUS": None}

    return install


def workers(lab, count):
    until(lambda: len(lab.notes()) >= count, f"{count} workers")
    return [line.split(" ") for line in lab.notes()]


def test_two_workers_on_each_of_three_gpus(lab, gpus):
    gpus("gpu", "gpu util=93 power=240", "gpu")
    lab.inputs(12)
    lab.handler(WHERE)
    run = lab.start("--workers-per-gpu", 2)
    pins, devices, numbers, pids, _ = zip(*workers(lab, 6), strict=True)
    assert Counter(pins) == {gpu_uuid(at): 2 for at in range(3)}
    assert (set(devices), sorted(numbers), len(set(pids))) == ({"cuda:0"}, list("012345"), 6)
    until(
        lambda: lab.out.exists() and "93 %" in lab.command("status", "out", code=None).stdout, "status to show the GPU"
    )
    lab.open_gate()
    run.wait()
    assert len(lab.notes()) == 6
    assert lab.result("00000.txt")[1] == "true"
    assert lab.status()["runners"][0]["devices"] == ["gpu 0", "gpu 1", "gpu 2"]


def test_without_a_gpu_it_says_so_and_divides_the_cores(lab, gpus):
    gpus()
    lab.inputs(2)
    lab.handler(WHERE)
    assert "GPU" in lab.run("--require-gpu", code=2).error
    run = lab.start(
        "--workers-per-gpu", 2, env={"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "2", "OMP_NUM_THREADS": None}
    )
    assert [(pin, device, threads) for pin, device, _, _, threads in workers(lab, 2)] == [("", "cpu", "1")] * 2
    lab.open_gate()
    assert "using the CPU" in run.wait().stderr


def test_an_exclusive_gpu_gets_one_worker_and_a_lost_one_none(lab, gpus):
    gpus("gpu mode=3", "gpu lost=1", "gpu")
    lab.inputs(6)
    lab.handler(WHERE)
    run = lab.start("--workers-per-gpu", 2)
    assert Counter(each[0] for each in workers(lab, 3)) == {gpu_uuid(0): 1, gpu_uuid(2): 2}
    lab.open_gate()
    assert "exclusive" in run.wait().stderr


def test_two_jobs_started_together_take_different_idle_gpus_and_a_third_waits(lab, gpus):
    gpus("gpu util=97 used=9000 pids=1", "gpu", "gpu used=16000", "gpu")
    lab.inputs(2)
    lab.handler(WHERE)
    runs = [lab.start_command("in", out, "--gpus", "idle:1") for out in ("one", "two")]
    assert sorted(each[0] for each in workers(lab, 2)) == [gpu_uuid(1), gpu_uuid(3)]
    runs.append(lab.start_command("in", "three", "--gpus", "idle:1"))
    until(lambda: "gpu 3" in runs[2].stderr, "the third to say who holds the GPUs")
    assert len(lab.notes()) == 2
    set_gpus(lab.env, "gpu", "gpu", "gpu used=16000", "gpu")
    assert workers(lab, 3)[2][0] == gpu_uuid(0)
    lab.open_gate()
    for run in runs:
        run.wait()


@pytest.mark.parametrize("message", ["cuDNN is unwell", "CUDA error: an illegal memory access was encountered"])
def test_a_gpu_that_keeps_failing_is_dropped_while_the_other_goes_on(lab, gpus, message):
    gpus("gpu", "gpu")
    lab.inputs(150)
    lab.handler(WHERE)
    run = lab.start("--batch-size", 1, "--retries", 0, env={"BROKEN": gpu_uuid(0), "MESSAGE": message})
    workers(lab, 2)
    lab.open_gate()
    assert "(gpu 0) is dropped" in run.wait().stderr
    assert len(lab.files()) == len(lab.outputs()) == 150


MEMORY = """
class OutOfMemoryError(RuntimeError):
    pass

class Tight(shardrun.Handler):
    def load(self, item):
        note(item.name)
        return item.name

    def predict(self, batch):
        if self.device != "cpu" and (len(batch) > 12 or "00700.txt" in batch):
            raise OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        time.sleep(0.02 + 0.001 * len(batch))
        return [{"batch": len(batch), "device": self.device}] * len(batch)
"""


@pytest.mark.parametrize("size", [pytest.param("auto", marks=pytest.mark.torch), 64])
def test_the_batch_settles_under_what_fits_and_one_giant_is_the_only_failure(lab, gpus, size):
    gpus("gpu")
    names = lab.inputs(2000)
    lab.handler(MEMORY + "from torch import OutOfMemoryError" * (size == "auto"))
    lab.run("--batch-size", size, "--no-fsync", code=1)
    assert list(lab.failures()) == ["00700.txt"]
    assert "--cpu-fallback" in lab.failures()["00700.txt"]["error"]
    sizes = [lab.result(name)["batch"] for name in names if name != "00700.txt"]
    assert sum(each >= 8 for each in sizes) > 1600
    assert sum(each >= 8 for each in sizes[800:]) > 1000
    assert {name for name, loads in lab.counts().items() if loads > 1} == {"00700.txt"}


def test_cpu_fallback_runs_the_giant_on_the_cpu(lab, gpus):
    gpus("gpu")
    names = lab.inputs(["00699.txt", "00700.txt", "00701.txt"])
    lab.handler(MEMORY)
    assert "00700.txt does not fit the GPU" in lab.run("--cpu-fallback").stderr
    assert [lab.result(name)["device"] for name in names] == ["cuda:0", "cpu", "cuda:0"]


@pytest.mark.torch
def test_a_gpu_that_torch_cannot_use_is_never_a_silent_cpu_run(lab, gpus):
    gpus("gpu uuid=GPU-00000000-dead-4000-8000-000000000000")
    lab.inputs(["a.jpg"])
    assert "--gpus none" in lab.run("--model", "timm:resnet18", "-o", "pretrained=false", code=2).error
    assert not lab.out.exists()


def test_gpu_memory_reaches_torch_wherever_a_handler_imports_it(lab, gpus):
    gpus("gpu total=16384")
    lab.inputs(1)
    (lab.path / "torch.py").write_text(
        "class cuda:\n    is_available = lambda: True\n    caps = []\n"
        "    set_per_process_memory_fraction = lambda fraction, device: cuda.caps.append([fraction, device])\n"
        "device = str\n"
    )
    lab.handler(
        "def work(path):\n import torch\n return [torch.cuda.caps, os.environ['XLA_PYTHON_CLIENT_MEM_FRACTION']]"
    )
    assert "16.0 GiB" in lab.run("--gpu-memory", "20GiB", code=2).error
    lab.run("--gpu-memory", "4GiB")
    assert lab.result("00000.txt") == [[[0.25, "cuda:0"]], "0.2500"]


@pytest.mark.slow
def test_a_runner_that_waits_for_a_gpu_leaves_once_others_have_done_the_job(lab, gpus):
    gpus("gpu util=97 used=9000")
    lab.inputs(3)
    lab.handler()
    lab.run("--gpus", "none", "--limit", 1)
    waiter = lab.start("--gpus", "idle")
    until(lambda: "gpu 0" in waiter.stderr)
    lab.run("--gpus", "none")
    assert "3 of 3 items done" in waiter.wait().stderr


def test_a_limit_that_is_not_memory_settles_at_a_size_that_works(lab, gpus):
    gpus("gpu")
    names = lab.inputs(1000)
    lab.handler("""
        class Counts(shardrun.Handler):
            def predict(self, batch):
                if len(batch) > 12:
                    raise RuntimeError("integer out of range")
                time.sleep(0.02 + 0.001 * len(batch))
                return [len(batch)] * len(batch)
    """)
    lab.run("--no-fsync")
    sizes = [lab.result(name) for name in names]
    assert sizes.count(1) < 150
    assert sum(each >= 8 for each in sizes) > 750


@pytest.mark.parametrize(("has_worked", "words"), [(False, "RuntimeError: GET was"), (True, "Out of memory even")])
def test_no_engine_is_lack_of_memory_only_where_the_model_has_worked(lab, gpus, has_worked, words):
    gpus("gpu")
    lab.inputs(["a"] * has_worked + ["z"])
    lab.handler("""
        def work(path):
            if path.name == "z":
                raise RuntimeError("GET was unable to find an engine to execute this computation")
            return 1
    """)
    lab.run("--retries", 0, code=1)
    assert lab.failures()["z"]["error"].startswith(words)
