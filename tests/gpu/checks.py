"""The promises that only a real GPU can test. Each check returns what it measured, or raises."""

import json
import statistics
from collections import Counter
from functools import partial

import numpy as np
from PIL import Image

from shardrun.devices import survey
from tests.gpu.bench import RESNET, Skipped, handler

MIB = 2**20


def doctor(bench):
    with bench.lab() as lab:
        run = lab.command("doctor", lab.out, code=None)
        assert run.code == 0, run.stdout + run.stderr
    return "no problems"


def _whereabouts(bench, gpus, per_gpu, expected):
    with bench.lab(gpus) as lab:
        lab.inputs(8 * expected.total())
        lab.run(*handler("Whereabouts"), "-o", f"workers={expected.total()}", "--workers-per-gpu", per_gpu)
        workers = [json.loads(path.read_text()) for path in (lab.path / "workers").iterdir()]
    assert Counter(worker["pin"] for worker in workers) == expected, workers
    assert all(worker["visible"] == 1 for worker in workers), workers
    # Under MIG, which UUID CUDA reports depends on the driver.
    assert all(each["pin"].endswith(each["uuid"]) for each in workers if each["pin"].startswith("GPU-")), workers


def pinning(bench):
    expected = Counter({device.pin: 1 if device.exclusive else 2 for device in bench.devices})
    _whereabouts(bench, ",".join(expected), 2, expected)
    return f"{expected.total()} workers on {len(expected)} GPU(s), each seeing only its own"


def numbering(bench):
    pins = {device.pin for device in bench.devices}
    if not (whole := [gpu for gpu in survey().gpus if gpu.uuid in pins]):
        raise Skipped("there are only MIG instances")
    _whereabouts(bench, str(whole[-1].index), 1, Counter([whole[-1].uuid]))
    return f"--gpus {whole[-1].index} is {whole[-1].uuid}"


def _compare(got, expected, tolerance):
    error = (np.linalg.norm(got - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
    assert error < tolerance, f"vectors differ from the CPU's by {error:.2g} of their length; {tolerance} is allowed"
    # Random weights give alike vectors, so closeness alone would not show results swapped within a batch.
    nearest = np.linalg.norm(got[:, None] - expected[None], axis=2).argmin(axis=1)
    assert (nearest == np.arange(len(got))).all(), f"some vectors are nearest to another photo's: {nearest}"
    return f"{len(got)} vectors within {error:.1e} of the CPU's"


def torch_agrees(bench, precision, tolerance):
    capabilities = [unit.capability for gpu in survey().gpus for unit in gpu.units if unit.uuid == bench.device.pin]
    if precision == "bf16" and any(each and each < (8, 0) for each in capabilities):
        raise Skipped("this GPU has no bfloat16")
    got, log = bench.embed(*RESNET, "-o", f"precision={precision}")
    assert f"({bench.device.label})" in log, log
    return _compare(got, bench.embed_on_cpu(*RESNET), tolerance)


def onnx_agrees(bench):
    got, log = bench.embed(*bench.onnx_model)
    result = _compare(got, bench.embed_on_cpu(*bench.onnx_model), 0.01)
    assert "CUDAExecutionProvider" in log, log
    return result


def _only_failure(lab, item, words, done):
    failures = lab.failures()
    assert list(failures) == [item], failures
    assert words in failures[item]["error"], failures
    assert len(lab.outputs()) == done, lab.outputs()


def out_of_memory(bench):
    with bench.lab() as lab:
        names = lab.inputs({f"{at:03}.txt": "0.08" for at in range(400)})  # twelve fit
        lab.inputs({"200-huge.txt": "4.0"})
        lab.run(*handler("Allocate"), "--batch-size", 64, code=1)
        _only_failure(lab, "200-huge.txt", "Out of memory even in a batch of one", len(names))
        results = [lab.result(name) for name in names]
    usual, refusals = statistics.median(each["batch"] for each in results), max(each["refusals"] for each in results)
    assert refusals, "the GPU never ran out of memory"
    assert 6 <= usual <= 12, f"twelve items fit, and the usual batch had {usual}"
    return f"from 64 to batches of {usual:g} where 12 fit, after {refusals} refusals"


def torch_memory_cap(bench):
    with bench.lab() as lab:
        lab.inputs({"small.txt": str(256 * MIB), "large.txt": str(1024 * MIB)})
        lab.run(*handler("Allocate"), "--gpu-memory", "512MiB", code=1)
        _only_failure(lab, "large.txt", "Out of memory", 1)
        lab.command("retry", lab.out)
        lab.run(*handler("Allocate"))
    return "under 512MiB, 256 MiB fit and 1 GiB did not; without the cap it did"


def onnx_memory_cap(bench):
    with bench.lab() as lab:
        bench.add_photos(lab, 4)
        Image.new("RGB", (2048, 2048)).save(lab.inp / "large.png")
        options = (*bench.onnx_model, "--task", "embed", "--batch-size", 1)
        lab.run(*options, "--gpu-memory", "512MiB", code=1)
        _only_failure(lab, "large.png", "Out of memory", 4)
        lab.command("retry", lab.out)
        lab.run(*options)
    return "under 512MiB, an image that needs 1 GiB failed alone; without the cap it passed"


def cpu_fallback(bench):
    with bench.lab() as lab:
        lab.inputs({"fits.txt": str(MIB), "huge.txt": str(1024 * MIB)})
        lab.run(*handler("Allocate"), "--gpu-memory", "512MiB", "--cpu-fallback")
        devices = [lab.result(name)["device"] for name in ("fits.txt", "huge.txt")]
    assert devices == ["cuda:0", "cpu"], devices
    return "only the item that did not fit ran on the CPU"


def device_side_assert(bench):
    with bench.lab() as lab:
        names = lab.inputs({f"{at:02}.txt": str(at) for at in range(60) if at != 30})
        lab.inputs({"30.txt": "1000000"})
        run = lab.run(*handler("LookUp"), code=1)
        assert all(lab.result(name) == 2 * int(name[:2]) for name in names), "some results are wrong"
        _only_failure(lab, "30.txt", "device-side assert", 59)
        assert "is being replaced" in run.stderr, run.stderr
    return "the worker was replaced, and 1 item of 60 failed"


CHECKS = {
    "doctor": doctor,
    "pinning": pinning,
    "GPU numbers": numbering,
    # fp32 too has room, since recent GPUs convolve in TF32.
    "torch fp32 agrees": partial(torch_agrees, precision="fp32", tolerance=0.01),
    "torch fp16 agrees": partial(torch_agrees, precision="fp16", tolerance=0.02),
    "torch bf16 agrees": partial(torch_agrees, precision="bf16", tolerance=0.05),
    "ONNX agrees": onnx_agrees,
    "out of memory": out_of_memory,
    "torch memory cap": torch_memory_cap,
    "ONNX memory cap": onnx_memory_cap,
    "CPU fallback": cpu_fallback,
    "device-side assert": device_side_assert,
}
