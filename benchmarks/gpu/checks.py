"""What only a real GPU can show of pinning, memory and faults. Each check returns what it measured, or raises."""

import json
import statistics
from collections import Counter
from pathlib import Path

from PIL import Image

from benchmarks.gpu.agreement import add_photos, onnx_model
from benchmarks.gpu.rig import Rig, SkippedError, TimedLab
from benchmarks.gpu.stages import Stage
from shardrun.devices import survey

MIB = 2**20


def handler(name: str) -> tuple[str, str]:
    return "--model", f"{Path(__file__).with_name('handlers.py')}:{name}"


def doctor(rig: Rig) -> str:
    with rig.lab() as lab:
        run = lab.command("doctor", lab.out, code=None)
    problems = [line for line in run.stdout.splitlines() if line.startswith("problem")]
    assert run.code == bool(problems) and all("the one for CPUs" in line for line in problems), run.stdout + run.stderr
    return "it finds only that onnxruntime is the one for CPUs" if problems else "no problems"


def _whereabouts(rig: Rig, gpus: str, per_gpu: int, expected: Counter[str]) -> None:
    with rig.lab(gpus) as lab:
        lab.inputs(8 * expected.total())
        lab.run(*handler("Whereabouts"), "-o", f"workers={expected.total()}", "--workers-per-gpu", per_gpu)
        workers = [json.loads(path.read_text()) for path in (lab.path / "workers").iterdir()]
    assert Counter(worker["pin"] for worker in workers) == expected, workers
    assert all(worker["visible"] == int(not rig.is_rehearsal) for worker in workers), workers
    # Under MIG, which UUID CUDA reports depends on the driver.
    assert all(each["pin"].endswith(each["uuid"]) for each in workers if each["pin"].startswith("GPU-")), workers


def pinning(rig: Rig) -> str:
    expected = Counter({device.pin: 1 if device.exclusive else 2 for device in rig.devices})
    _whereabouts(rig, ",".join(expected), 2, expected)
    return f"{expected.total()} workers on {len(expected)} GPU(s), each seeing only its own"


def numbering(rig: Rig) -> str:
    rig.require_a_gpu()
    pins = {device.pin for device in rig.devices}
    if not (whole := [gpu for gpu in survey().gpus if gpu.pin in pins]):
        raise SkippedError("there are only MIG instances")
    _whereabouts(rig, str(whole[-1].index), 1, Counter([whole[-1].pin]))
    return f"--gpus {whole[-1].index} is {whole[-1].pin}"


def _only_failure(lab: TimedLab, item: str, words: str, done: int) -> None:
    failures = lab.failures()
    assert list(failures) == [item], failures
    assert words in failures[item]["error"], failures
    assert len(lab.outputs()) == done, lab.outputs()


def out_of_memory(rig: Rig) -> str:
    with rig.lab() as lab:
        names = lab.inputs({f"{at:03}.txt": "0.08" for at in range(400)})  # twelve fit
        lab.inputs({"200-huge.txt": "4.0"})
        lab.run(*handler("Allocate"), "--batch-size", 64, code=1)
        _only_failure(lab, "200-huge.txt", "Out of memory even in a batch of one", len(names))
        results = [lab.result(name) for name in names]
    usual, refusals = statistics.median(each["batch"] for each in results), max(each["refusals"] for each in results)
    assert refusals, "the GPU never ran out of memory"
    assert 6 <= usual <= 12, f"twelve items fit, and the usual batch had {usual}"
    return f"from 64 to batches of {usual:g} where 12 fit, after {refusals} refusals"


def torch_memory_cap(rig: Rig) -> str:
    rig.require_a_gpu()
    with rig.lab() as lab:
        lab.inputs({"small.txt": str(256 * MIB), "large.txt": str(1024 * MIB)})
        lab.run(*handler("Allocate"), "--gpu-memory", "512MiB", code=1)
        _only_failure(lab, "large.txt", "Out of memory", 1)
        lab.command("retry", lab.out)
        lab.run(*handler("Allocate"))
    return "under 512MiB, 256 MiB fit and 1 GiB did not; without the cap it did"


def onnx_memory_cap(rig: Rig) -> str:
    rig.require_a_gpu()
    with rig.lab() as lab:
        add_photos(rig, lab, 4)
        Image.new("RGB", (2048, 2048)).save(lab.inp / "large.png")
        options = (*onnx_model(rig), "--task", "embed", "--batch-size", 1)
        lab.run(*options, "--gpu-memory", "512MiB", code=1)
        _only_failure(lab, "large.png", "Out of memory", 4)
        lab.command("retry", lab.out)
        lab.run(*options)
    return "under 512MiB, an image that needs 1 GiB failed alone; without the cap it passed"


def cpu_fallback(rig: Rig) -> str:
    rig.require_a_gpu()
    with rig.lab() as lab:
        lab.inputs({"fits.txt": str(MIB), "huge.txt": str(1024 * MIB)})
        lab.run(*handler("Allocate"), "--gpu-memory", "512MiB", "--cpu-fallback")
        devices = [lab.result(name)["device"] for name in ("fits.txt", "huge.txt")]
    assert devices == ["cuda:0", "cpu"], devices
    return "only the item that did not fit ran on the CPU"


def device_side_assert(rig: Rig) -> str:
    with rig.lab() as lab:
        names = lab.inputs({f"{at:02}.txt": str(at) for at in range(60) if at != 30})
        lab.inputs({"30.txt": "1000000"})
        run = lab.run(*handler("LookUp"), code=1)
        assert all(lab.result(name) == 2 * int(name[:2]) for name in names), "some results are wrong"
        _only_failure(lab, "30.txt", "device-side assert", 59)
        assert "is being replaced" in run.stderr, run.stderr
    return "the worker was replaced, and 1 item of 60 failed"


CHECKS: dict[str, Stage] = {
    "device-side assert": device_side_assert,
    "pinning": pinning,
    "GPU numbers": numbering,
    "torch memory cap": torch_memory_cap,
    "CPU fallback": cpu_fallback,
    "ONNX memory cap": onnx_memory_cap,
    "doctor": doctor,
}
