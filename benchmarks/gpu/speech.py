"""Whisper on a GPU: does it write what the CPU writes, and how many seconds of sound does it hear in a second?"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import inputs
from benchmarks.gpu.rig import Rig, require
from benchmarks.gpu.speed import Speed, _shardrun, _steady
from benchmarks.gpu.stages import Stage
from benchmarks.media import babble, write_sound

_SECONDS = 28
"""A timed recording is one window, so that both entrants do the same work."""
_LEAST_ALIKE = {"fp32": 0.95, "auto": 0.85}
"""With random weights many words are close calls, and one that differs may change the next."""


def _model(rig: Rig) -> Path:
    require("av", "silero_vad")
    if not (folder := rig.folder / "whisper").exists():
        with rig.lab() as lab:
            lab.start_module("whisper", "make", folder, "small" if rig.is_rehearsal else "base").wait()
    return folder


def _transcripts(rig: Rig, gpus: str | None, option: str) -> list[dict[str, Any]]:
    with rig.lab(gpus) as lab:
        lab.inp.mkdir()
        for seed, seconds in enumerate((4, 11, 40) if rig.is_rehearsal else (4, 11, 28, 50)):
            write_sound(lab.inp / f"{seed}.wav", np.pad(babble(seconds, seed), (16000 * seed, 0)))
        log = lab.run(
            "--model", f"hf:{_model(rig)}", "-o", "timestamps=word", "--workers-per-gpu", 1, "-o", option
        ).stderr
        assert gpus or f"({rig.device.label}) is ready" in log, log
        assert "run again in float32" not in log, f"it overflowed\n{log}"
        return [json.loads((lab.out / name).read_bytes()) for name in lab.outputs()]


def _pairs(one: dict[str, Any], other: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Return the words that are the same in the same place. The model gives each window as many."""
    return [(a, b) for a, b in zip(one["chunks"], other["chunks"], strict=False) if a["text"] == b["text"]]


def agrees(rig: Rig) -> str:
    _model(rig)
    half = "fp16" if rig.is_rehearsal else "auto"  # on a CPU, auto is another engine
    runs = ("none", "fast_paths=false"), (None, "precision=fp32"), (None, f"precision={half}")
    with ThreadPoolExecutor(len(runs)) as threads:
        expected, exact, in_half = threads.map(lambda run: _transcripts(rig, *run), runs)
    return f"{_compare('fp32', exact, expected)}; {_compare('auto', in_half, expected)}"


def _compare(precision: str, got: list[dict[str, Any]], expected: list[dict[str, Any]]) -> str:
    assert all(each["chunks"] for each in expected), "the made-up sound was not taken for speech"
    nearest = [int(np.argmax([len(_pairs(one, other)) for other in expected])) for one in got]
    assert nearest == list(range(len(expected))), f"some transcripts are nearest to another recording's: {nearest}"
    same = [pair for one, other in zip(got, expected, strict=True) for pair in _pairs(one, other)]
    share = len(same) / max(sum(len(each["chunks"]) for each in side) for side in (got, expected))
    in_time = np.mean([abs(a["timestamp"][0] - b["timestamp"][0]) <= 0.1 for a, b in same])
    found = f"in {precision}, {share:.1%} of the words are the CPU's, and {in_time:.1%} of those start within 0.1 s"
    assert share >= _LEAST_ALIKE[precision] and (precision != "fp32" or in_time >= 0.8), found
    return found


def _recordings(rig: Rig) -> list[Path]:
    if not (folder := rig.folder / "recordings").exists():
        folder.mkdir()
        for seed in range(4):
            write_sound(folder / f"{seed}.wav", babble(_SECONDS, seed))
    return sorted(folder.iterdir())


def our_speech(rig: Rig) -> Speed:
    model, source = _model(rig), rig.folder / "many recordings"
    inputs.repeat(source, _recordings(rig), 2000 if rig.is_rehearsal else 30_000)
    with rig.lab() as lab:
        return _shardrun(rig, lab, source, ("--model", f"hf:{model}"), _SECONDS)


def pipelines_speech(rig: Rig) -> Speed:
    with rig.lab() as lab:
        lab.env["CUDA_VISIBLE_DEVICES"] = rig.device.pin
        run = lab.start_module(
            "whisper", "hear", _model(rig), "cpu" if rig.is_rehearsal else "cuda:0", *_recordings(rig)
        )

        def progress() -> tuple[float, int] | None:
            lines = re.findall(r"^([\d.]+) (\d+)\n", run.stdout, re.MULTILINE)
            return (float(lines[-1][0]), _SECONDS * int(lines[-1][1])) if lines else None

        return Speed(*_steady(rig, run, progress))


SPEECH: dict[str, tuple[Stage, float]] = {
    "Whisper agrees": (agrees, 80),
    "shardrun, speech": (our_speech, 70),
    "Transformers fp16": (pipelines_speech, 50),
}
"""Each with its limit in seconds."""
