"""Does each kind of built-in model give on the GPU, with its fast paths, what its plain path gives on the CPU?"""

import itertools
import re
import shutil
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

import shardrun
from benchmarks import inputs
from benchmarks.gpu.rig import Rig, SkippedError, TimedLab, require
from benchmarks.gpu.stages import Stage
from shardrun.devices import survey

_DISTINCT = 16
_SMALL = ("-o", "size=64", "-o", "mean=0.45", "-o", "std=0.25")
# float32 too has room, since recent GPUs convolve in TF32.
_TOLERANCES = {"fp32": 0.01, "fp16": 0.02, "bf16": 0.1}


def add_photos(rig: Rig, lab: TimedLab, count: int) -> None:
    inputs.repeat(lab.inp, rig.photos[:_DISTINCT], count)


def _add_texts(rig: Rig, lab: TimedLab, count: int) -> None:
    texts = itertools.cycle(inputs.texts(_DISTINCT, inputs.MADE_UP_WORDS))
    lab.inputs({f"{at:05}.txt": text for at, text in zip(range(count), texts, strict=False)})


def _results(rig: Rig, options: Sequence[Any], add: Callable[..., None], count: int, gpus: str | None) -> Any:
    with rig.lab(gpus) as lab:
        add(rig, lab, count)
        log = lab.run(*options, "-v", "--workers-per-gpu", 1).stderr
        paths = [lab.out / name for name in lab.outputs()]
        return [np.load(path) if path.suffix == ".npy" else np.asarray(Image.open(path)) for path in paths], log


def _both(rig: Rig, model: Sequence[Any], more: Sequence[Any], add: Callable[..., None]) -> tuple[Any, Any, str]:
    """Return the GPU's results, in batches of 64 and a short one; the CPU's for the distinct items; and the log."""
    count = 2 * _DISTINCT + 5 if rig.is_rehearsal else 4 * 64 + 5
    got, log = _results(rig, (*model, *more, "--batch-size", 64), add, count, None)
    assert f"({rig.device.label}) is ready" in log, log
    with rig.shared.setdefault((*model, "lock"), threading.Lock()):
        if (key := tuple(model)) not in rig.shared:
            rig.shared[key] = _results(rig, (*model, "-o", "fast_paths=false"), add, _DISTINCT, "none")[0]
    return got, rig.shared[key], log


def _vectors_agree(
    rig: Rig, model: Sequence[Any], precision: str | None = "fp32", *more: Any, add: Any = add_photos, says: str = ""
) -> str:
    capabilities = [unit.capability for unit in survey().units if unit.pin == rig.device.pin]
    if precision == "bf16" and any(each and each < (8, 0) for each in capabilities):
        raise SkippedError("this GPU has no bfloat16")
    more += ("-o", f"precision={precision}") if precision else ()
    *found, log = _both(rig, (*model, "--task", "embed"), more, add)
    got, expected = (np.array(each, float) for each in found)
    own, tolerance = np.arange(len(got)) % len(expected), _TOLERANCES[precision or "fp32"]
    error = (np.linalg.norm(got - expected[own], axis=1) / np.linalg.norm(expected[own], axis=1)).max()
    assert error < tolerance, f"vectors differ from the CPU's by {error:.2g} of their length; {tolerance} is allowed"
    # Random weights give alike vectors, so closeness alone would not show results swapped within a batch.
    nearest = np.linalg.norm(got[:, None] - expected[None], axis=2).argmin(axis=1)
    assert (nearest == own).all(), f"some vectors are nearest to another item's: {nearest}"
    assert says in log, f"the log does not say {says!r}\n{log}"
    assert "run again in float32" in says or "run again in float32" not in log, f"it overflowed\n{log}"
    trials = "".join(f"; {line[0].lower()}{line[1:]}" for line in re.findall(r"((?:Not u|U)sing .*)\.\n", log))
    return f"{len(got)} vectors within {error:.1e} of the CPU's{trials}"


def timm_agrees(rig: Rig, precision: str) -> str:
    return _vectors_agree(rig, rig.resnet, precision)


def file_agrees(rig: Rig, name: str, precision: str, *more: Any, says: str = "") -> str:
    return _vectors_agree(rig, ("--model", rig.made(name), *_SMALL), precision, *more, says=says)


def compiled_agrees(rig: Rig) -> str:
    require(*() if rig.is_rehearsal else ("triton",))
    if not shutil.which("g++" if rig.is_rehearsal else "gcc"):
        raise SkippedError("there is no compiler")
    return file_agrees(rig, "exported.pt2", "fp32", "-o", "compile=true", says="compiled")


def hf_agrees(rig: Rig, precision: str) -> str:
    return _vectors_agree(rig, ("--model", f"hf:{rig.made('minilm')}"), precision, add=_add_texts)


def onnx_model(rig: Rig) -> tuple[str | Path, ...]:
    require("onnxruntime")
    with rig.lab() as lab:  # in a process of its own, like everything that may load CUDA
        asked = "import onnxruntime; print(onnxruntime.get_available_providers())"
        if not rig.is_rehearsal and "CUDA" not in lab.start_program(sys.executable, "-c", asked).wait().stdout:
            raise SkippedError("the installed onnxruntime is the one for CPUs")
    return "--model", rig.made("net.onnx"), "-o", "mean=0.5", "-o", "std=0.5"


def onnx_agrees(rig: Rig) -> str:
    provider = "CPUExecutionProvider" if rig.is_rehearsal else "CUDAExecutionProvider"
    return _vectors_agree(rig, (*onnx_model(rig), "-o", "size=64"), None, says=provider)


def segment_agrees(rig: Rig) -> str:
    model = ("--model", rig.made("segmenter.pt"), "--task", "segment", *_SMALL)
    got, expected, _ = _both(rig, model, (), add_photos)
    assert len(np.unique(expected[0])) > 1, "the model gives one class, so agreement would show nothing"
    same = min((one == other).mean() for one, other in zip(got, itertools.cycle(expected)))
    assert same > 0.99, f"in one image, only {same:.1%} of the pixels have the CPU's class"
    return f"in each of {len(got)} images, at least {same:.2%} of the pixels have the CPU's class"


def auto_keeps_its_promise(rig: Rig, kind: str) -> str:
    model, add = (rig.resnet, add_photos) if kind == "timm" else (("--model", f"hf:{rig.made('minilm')}"), _add_texts)

    def run(count: int, *options: str) -> tuple[list[Any], list[dict[str, str]]]:
        with rig.lab() as lab:
            add(rig, lab, count)
            lab.run(*model, *options, "--workers-per-gpu", 1)
            records = sorted(shardrun.results(lab.out), key=lambda each: each["item"])
            return [each["result"] for each in records], shardrun.status(lab.out)["runners"][0]["precision"]

    (got, (chosen,)), (exact, _) = run(200 if rig.is_rehearsal else 40_000), run(_DISTINCT, "-o", "precision=fp32")
    verdict, pairs = f"{chosen['precision']}, since {chosen['evidence']}", list(zip(got, itertools.cycle(exact)))
    assert rig.is_rehearsal or not re.search("failed|tried yet", verdict), verdict
    if kind == "hf":
        cosine = min(np.dot(one, other) / np.linalg.norm(one) / np.linalg.norm(other) for one, other in pairs)
        assert cosine >= 0.9995, f"a vector's cosine to float32's is {cosine}; {verdict}"
        return f"{len(got):,} vectors at a cosine of {cosine:.6f} or more; {verdict}"
    best = [(one["predictions"][0], other["predictions"][0]) for one, other in pairs]
    same = np.mean([one["index"] == other["index"] for one, other in best])
    error = np.mean([abs(one["score"] - other["score"]) for one, other in best])
    found = f"{same:.2%} of {len(got):,} labels are float32's, with scores within {error:.1e} on average; {verdict}"
    assert same >= 0.999 and error <= 0.01, found
    return found


AGREEMENT: dict[str, Stage] = {
    "timm auto agrees": partial(auto_keeps_its_promise, kind="timm"),
    "hf: auto agrees": partial(auto_keeps_its_promise, kind="hf"),
    "timm fp32 agrees": partial(timm_agrees, precision="fp32"),
    "timm fp16 agrees": partial(timm_agrees, precision="fp16"),
    "hf: fp32 agrees": partial(hf_agrees, precision="fp32"),
    "compile agrees": compiled_agrees,
    "hf: fp16 agrees": partial(hf_agrees, precision="fp16"),
    ".pt2 fp16 agrees": partial(file_agrees, name="exported.pt2", precision="fp16"),
    ".pt fp16 agrees": partial(file_agrees, name="traced.pt", precision="fp16"),
    "fp16 overflow": partial(file_agrees, name="overflowing.pt", precision="fp16", says="run again in float32"),
    "segment agrees": segment_agrees,
    "timm bf16 agrees": partial(timm_agrees, precision="bf16"),
    "ONNX agrees": onnx_agrees,
}
