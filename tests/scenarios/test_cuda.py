"""The whole command on simulated GPUs whose workers compute on fake CUDA tensors."""

import itertools
import json
import re
import shutil
import signal

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import shardrun
from tests.lab import until
from tests.models.vision_files import PHOTOS, picture
from tests.services import fake_cuda
from tests.services.nvml import gpu_uuid

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.*")

MODEL = ("--model", "net.pt", "--task", "embed", "-o", "size=16", "-o", "mean=0", "-o", "std=1")
WHITE = Image.new("RGB", (30, 20), "white")
EIGHT_CORES = "import os; os.sched_getaffinity = lambda _: range(8)\n"


@pytest.fixture
def gpus(lab, fake_gpus):
    def install(*lines, prepare=""):
        lab.env |= fake_gpus(*lines) | fake_cuda.in_workers(lab.path / "site", prepare) | {"SHARDRUN_GPUS": None}

    return install


def job(lab, count, scale=1.0):
    """Photos, and a model whose first value is `scale` times the sum of the channels' means."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(3, 4, 1)).eval()
    net[1].weight.data[0] = scale
    torch.jit.script(net).save(lab.path / "net.pt")
    lab.inp.mkdir()
    for at in range(count):
        picture(lab.inp / f"{at:05}.jpg", 20 + at % 7, 30, at)


def at_a_white_image(action):
    """Code for a worker, which runs `action` when it waits for the results of a batch that holds one."""
    return f"""
import psutil, torch
seen = []

def fault(name, args):
    if name == "adaptive_avg_pool2d" and (args[0].host.flatten(1).amin(1) > 0.99).any():
        seen.append(True)

class Event(torch.cuda.Event):
    def record(self, stream):
        super().record(stream)
        self.is_white = bool(seen)
        seen.clear()

    def synchronize(self):
        if self.is_white:
            {action}
        super().synchronize()

cuda.fault, torch.cuda.Event = fault, Event
"""


def vectors(lab, out="out"):
    return np.stack([np.load(path) for path in sorted((lab.path / out).glob("*.npy"))])


def assert_as_on_the_cpu(lab, tolerance=1e-3):
    lab.command("in", "cpu", *MODEL, "--gpus", "none")
    np.testing.assert_allclose(vectors(lab), vectors(lab, "cpu"), rtol=tolerance, atol=tolerance)


@pytest.mark.slow
@pytest.mark.torch
def test_a_built_in_model_gets_workers_for_its_cores_and_an_old_card_is_dropped(lab, gpus):
    old_card = f"""
def fault(name, args):
    if os.environ["CUDA_VISIBLE_DEVICES"] == {gpu_uuid(1)!r} and name == "adaptive_avg_pool2d":
        raise RuntimeError("CUDA error: no kernel image is available\\nCompile with TORCH_USE_CUDA_DSA")
cuda.fault = fault
"""
    gpus("gpu total=16384", "gpu total=16384", prepare=old_card)
    with (lab.path / "site/sitecustomize.py").open("a") as file:
        file.write(EIGHT_CORES)
    job(lab, 40)
    run = lab.start(*MODEL, "--follow")
    until(lambda: "Worker 2 (gpu 0) is ready" in run.stderr and "is dropped" in run.stderr, "both GPUs to be tried")
    until(lambda: len(lab.outputs()) == 40)
    run.signal(signal.SIGTERM)
    said = run.wait(143).stderr
    assert "gpu 0 gets 2 workers, since it has 4 cores to feed it" in said
    assert re.search(r"\(gpu 1\) is dropped.* fails on a trial image", said)
    assert "float32, CUDA graphs, resizing on the GPU; " in said
    assert_as_on_the_cpu(lab)


@pytest.mark.torch
def test_a_batch_that_overflows_in_half_precision_is_run_again_in_float32(lab, gpus):
    gpus("gpu")
    job(lab, 40, scale=2.5e4)
    WHITE.save(lab.inp / "00007.jpg")
    assert "run again in float32" in lab.run(*MODEL, "-o", "precision=fp16", "--batch-size", 4).stderr
    assert vectors(lab)[7, 0] == pytest.approx(7.5e4, rel=1e-3)
    in_half = (vectors(lab) == vectors(lab).astype(np.float16)).all(axis=1)
    assert 36 <= in_half.sum() < 40


@pytest.mark.slow
@pytest.mark.torch
def test_a_fault_that_surfaces_a_batch_late_is_blamed_on_its_own_item(lab, gpus):
    gpus("gpu", prepare=at_a_white_image('cuda.sticky = "CUDA error: an illegal memory access was encountered"'))
    job(lab, 60)
    WHITE.save(lab.inp / "00030.jpg")
    lab.run(*MODEL, "-o", "fast_paths=false", "--batch-size", 4, "--retries", 0, code=1)
    assert list(lab.failures()) == ["00030.jpg"]
    assert len(lab.outputs()) == 59


def test_an_assert_that_first_shows_as_lack_of_memory_costs_only_its_item(lab, gpus):
    gpus("gpu")
    lab.inputs(30)
    (lab.path / "torch").mkdir()  # a stand-in, since three workers must start in turn
    (lab.path / "torch/__init__.py").write_text("from torch import cuda")
    (lab.path / "torch/cuda.py").write_text(
        "broken = False\nis_initialized = lambda: True\n"
        "def synchronize():\n    if broken:\n        raise RuntimeError('CUDA error: a fault with a new name')\n"
        "empty_cache = synchronize\n"
    )
    del lab.env["PYTHONPATH"]
    lab.handler("""
        import torch

        class Asserts(shardrun.Handler):
            batch_size = 4

            def predict(self, batch):
                torch.cuda.broken |= any(path.name == "00013.txt" for path in batch)
                if torch.cuda.broken:
                    raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate(handle)")
                return [1] * len(batch)
    """)
    assert "is being replaced" in lab.run(code=1).stderr
    assert list(lab.failures()) == ["00013.txt"]
    assert "a fault with a new name" in lab.failures()["00013.txt"]["error"]
    assert len(lab.outputs()) == 29


@pytest.mark.slow
@pytest.mark.fresh
def test_an_item_that_does_not_fit_beside_workers_that_no_one_asked_for_gets_the_gpu(lab, gpus):
    crowded = "if len(psutil.Process().parent().parent().children()) > 1: raise torch.OutOfMemoryError()"
    gpus("gpu total=16384", prepare=at_a_white_image(crowded))
    with (lab.path / "site/sitecustomize.py").open("a") as file:
        file.write(EIGHT_CORES.replace("8", "4"))
    job(lab, 40)
    WHITE.save(lab.inp / "00030.jpg")
    said = lab.run(*MODEL, "-o", "fast_paths=false").stderr
    assert "gpu 0 gets 2 workers" in said and "so it keeps one" in said
    assert len(lab.files()) == len(lab.outputs()) == 40


AT_ONCE = "from shardrun.worker import auto_precision; auto_precision._WORK_BEFORE_TRIAL = 0"
SMALL_GRAPHS = "from shardrun.models.torch import tuning; tuning._GRAPH_SIZES = (2,)"
"""A fake graph keeps every layer's output, which for a real model is gigabytes."""


def precisions(lab):
    return [each["precision"] for each in shardrun.status(lab.out)["runners"][0]["precision"]]


@pytest.mark.slow
@pytest.mark.parametrize(("scale", "precision"), [(1.0, "float16"), (1e7, "float32")])
@pytest.mark.torch
def test_with_no_flags_half_precision_is_used_once_it_has_agreed(lab, gpus, scale, precision):
    gpus("gpu", prepare=AT_ONCE)
    job(lab, 400, scale)
    log = lab.run(*MODEL, "--batch-size", 16, "--workers-per-gpu", 1).stderr
    assert f" {precision}, since " in log and precisions(lab) == [precision]
    assert f"Precision: {precision}, since " in lab.command("status", "out").stdout
    assert_as_on_the_cpu(lab, 5e-3)
    in_half = (vectors(lab) == vectors(lab).clip(-6e4, 6e4).astype(np.float16)).all(axis=1).sum()
    assert 200 < in_half <= 400 - 64 if precision == "float16" else in_half == 0


@pytest.mark.slow
@pytest.mark.skipif(not PHOTOS.is_dir(), reason="needs the reference photos")
@pytest.mark.torch
@pytest.mark.timeout(900)
def test_the_default_model_keeps_the_promise_on_real_photos(lab, gpus):
    gpus("gpu", prepare=SMALL_GRAPHS)
    reference = json.loads((PHOTOS / "resnet50.a1_in1k.json").read_text())
    lab.inp.mkdir()
    for turn, name in itertools.product(range(2), reference):
        shutil.copyfile(PHOTOS / name, lab.inp / f"{turn}{name}")
    lab.start("--workers-per-gpu", 2, "--batch-size", 8).wait(patience=800)  # the CPU does all of ResNet-50's work
    assert precisions(lab) == ["float16"]
    pairs = [(each["result"]["predictions"][0], reference[each["item"][1:]]) for each in shardrun.results(lab.out)]
    assert [ours["index"] for ours, _ in pairs] == [expected["top5"][0] for _, expected in pairs]
    assert len(pairs) == 400 and np.mean([abs(ours["score"] - each["scores"][0]) for ours, each in pairs]) < 0.01
