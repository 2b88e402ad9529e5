"""Steady throughput and GPU use, for shardrun and its peers alike: over some seconds, once all has warmed up."""

import importlib.util
import itertools
import re
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import inputs
from benchmarks.gpu.rig import Rig, TimedLab, require
from benchmarks.gpu.stages import Stage
from shardrun.devices import sample
from shardrun.job.ops.status import read_runners
from shardrun.storage import open_output
from tests.lab import Run

_WARM_UP, _WINDOW = 3.0, 6.0
_ITEMS_PER_CORE = 30_000
"""More than a core gets through while workers join, try half precision, warm up and are measured."""
_FOLDER, _PIECE = 1000, 2000

Progress = Callable[[], tuple[float, int] | None]
"""The latest time and count that an entrant has reported, by its own clock."""


@dataclass(frozen=True)
class Speed:
    per_second: float
    gpu_busy: float | None
    """In per cent."""
    how: str = ""

    def __str__(self) -> str:
        busy = "" if self.gpu_busy is None else f", GPU {self.gpu_busy:.0f} % busy"
        return f"{self.per_second:,.0f} a second{busy}{self.how and '; '}{self.how}"


def _steady(rig: Rig, run: Run, progress: Progress) -> tuple[float, float | None]:
    busy: list[float] = []

    def watch(seconds: float, since: tuple[float, int] | None) -> tuple[float, int]:
        until = time.monotonic() + seconds / (6 if rig.is_rehearsal else 1)
        while True:
            assert run.is_running, f"it ended before it was measured\n{run.stderr}"
            if (now := progress()) and now[1] > (since[1] if since else 0) and time.monotonic() >= until:
                return now
            if (figure := sample(rig.device).get("utilisation")) is not None:
                busy.append(figure)
            time.sleep(0.2)

    first = watch(_WARM_UP, watch(0, None))
    busy.clear()
    last = watch(_WINDOW, first)
    return (last[1] - first[1]) / (last[0] - first[0]), statistics.mean(busy) if busy else None


def _shardrun(rig: Rig, lab: TimedLab, source: Path, options: tuple[Any, ...], each: int = 1) -> Speed:
    run = lab.start_command(source, lab.out, *options)

    def details() -> dict[str, Any]:
        runners = read_runners(open_output(str(lab.out))) if (lab.out / ".shardrun/job").exists() else []
        assert not any(runner.beat.failed for runner in runners), f"items failed\n{run.stderr}"
        return runners[0].beat.details if runners else {}

    def progress() -> tuple[float, int] | None:
        planned = re.search(r" gets (\d+) worker", said := run.stderr)
        history = (now := details()).get("history")
        is_settled = not any(re.search("tried yet|on trial", each["evidence"]) for each in now.get("precision", ()))
        joined = said.count(" is ready: ") + said.count(" is dropped") >= (int(planned[1]) if planned else 1)
        # When the count last moved, since pieces finish in steps.
        return (
            (next(at for at, done, *_ in history if done == history[-1][1]), each * history[-1][1])
            if history and joined and is_settled
            else None
        )

    rate, busy = _steady(rig, run, progress)
    runtimes = re.findall(r" is ready: ([^;]*)", run.stderr)
    chosen = "".join(f"{each['precision']}, since {each['evidence']}; " for each in details()["precision"])
    return Speed(rate, busy, f"{len(runtimes)} x ({runtimes[0]}); {chosen}{details().get('advice')}")


def _peer(rig: Rig, kind: str, precision: str, *words: Any) -> Speed:
    with rig.lab() as lab:
        lab.env["CUDA_VISIBLE_DEVICES"] = rig.device.pin
        run = lab.start_module("peers", kind, "cpu" if rig.is_rehearsal else "cuda:0", precision, rig.cores, *words)

        def progress() -> tuple[float, int] | None:
            lines = re.findall(r"^([\d.]+) (\d+)\n", run.stdout, re.MULTILINE)
            return (float(lines[-1][0]), int(lines[-1][1])) if lines else None

        return Speed(*_steady(rig, run, progress))


def _many(rig: Rig, originals: list[Path], name: str) -> Path:
    """Links to the originals, more of them than any run gets through."""
    if not (source := rig.folder / name).exists():
        source.mkdir()
        for at in range(_item_count(rig) // _FOLDER):
            inputs.repeat(source / f"{at:04}", originals, _FOLDER)
    return source


def _item_count(rig: Rig) -> int:
    return 20_000 if rig.is_rehearsal else _ITEMS_PER_CORE * min(rig.cores, 24)


def our_images(rig: Rig, *options: str) -> Speed:
    with rig.lab() as lab:
        return _shardrun(rig, lab, _many(rig, rig.photos, "many photos"), (*rig.resnet, *options))


def peers_images(rig: Rig, kind: str, precision: str) -> Speed:
    require("torchvision")
    return _peer(rig, kind, precision, rig.made("resnet.pth"), rig.folder / "photos", rig.architecture, rig.size)


def _texts(rig: Rig, count: int = 0) -> Iterator[str]:
    """One round of texts, or else `count`. Each round has another first word, so that no row shares an answer."""
    texts = inputs.texts(100 if rig.is_rehearsal else 5000, inputs.MADE_UP_WORDS)
    return itertools.islice((f"{word} {text}" for word in inputs.MADE_UP_WORDS for text in texts), count or len(texts))


def our_texts(rig: Rig, *options: str) -> Speed:
    options = ("--model", f"hf:{rig.made('minilm')}", *options)
    with rig.lab() as lab:
        if importlib.util.find_spec("pyarrow") is None:
            print(
                "pyarrow is not installed, so shardrun reads and writes a file for each text, not tables.", flush=True
            )
            names = lab.inputs({f"{at}.txt": text for at, text in enumerate(_texts(rig, _FOLDER))})
            originals = [lab.inp / name for name in names]
            return _shardrun(rig, lab, _many(rig, originals, "many texts"), options)
        if not (table := rig.folder / "texts.csv").exists():
            with table.open("w") as file:
                file.writelines(f"{row}\n" for row in itertools.chain(["text"], _texts(rig, 3 * _item_count(rig))))
        piece = 100 if rig.is_rehearsal else _PIECE
        return _shardrun(rig, lab, table, (*options, "--split", piece, "--header", 1), piece)


def peers_texts(rig: Rig, precision: str) -> Speed:
    require("sentence_transformers")
    (source := rig.folder / "texts.txt").write_text("\n".join(_texts(rig, 10 if rig.is_rehearsal else 0)))
    return _peer(rig, "sentence-transformers", precision, rig.made("minilm"), source)


IMAGES: dict[str, tuple[Stage, float]] = {
    "shardrun": (our_images, 60),
    "shardrun fp32": (lambda rig: our_images(rig, "-o", "precision=fp32"), 45),
    "DataLoader fp16": (partial(peers_images, kind="DataLoader", precision="fp16"), 30),
    "nvJPEG fp16": (partial(peers_images, kind="nvJPEG", precision="fp16"), 25),
    "model alone fp16": (partial(peers_images, kind="model alone", precision="fp16"), 25),
}
TEXTS: dict[str, tuple[Stage, float]] = {
    "shardrun, texts": (our_texts, 60),
    "shardrun, texts fp32": (lambda rig: our_texts(rig, "-o", "precision=fp32"), 45),
    "sentence-transformers fp16": (partial(peers_texts, precision="fp16"), 30),
}
"""Each with its limit in seconds."""
_TARGETS = (
    ("shardrun", "DataLoader fp16", 1.5),
    ("shardrun, texts", "sentence-transformers fp16", 1.1),
    ("shardrun, speech", "Transformers fp16", 1.0),
)


def ratios(results: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for ours, theirs, target in _TARGETS:
        if ours in results and theirs in results:
            ratio = results[ours].per_second / results[theirs].per_second
            yield {"of": ours, "against": theirs, "ratio": round(ratio, 2), "target": target}
