"""shardrun and its peers on the same work: whole commands, in turns, with their answers compared."""

import json
import math
import shutil
import statistics
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import inputs
from benchmarks.bench import SHARDRUN, Bench, Words
from shardrun.models.hf import files as hf_files
from shardrun.models.loading import download
from shardrun.models.spec import parse_model

Entrant = Callable[[Path], float]
"""Does the work into a new folder, and returns the seconds that it took."""

Reader = Callable[[Path], dict[str, Any]]

PEERS = {"script": "script", "DataLoader": "dataloader", "Ray Data": "ray_data", "Daft": "daft_frame"}
BORROWED = "script with shardrun's model"
_FOR_A_COSINE, _FOR_THE_MEAN_SCORE = 0.001, 0.01
_MOST_FOR_ONE_SCORE = 25


@dataclass
class Contest:
    title: str
    items: int
    target: float
    rivals: tuple[str, ...]
    """The entrants that the target is set against. Any others are there to explain the result."""
    times: dict[str, list[float]] = field(default_factory=dict)
    difference: float = 0.0
    """The most by which any entrant's answers differ from the first rival's, as a share of what is allowed."""
    remark: str = ""
    """For under the table."""

    @property
    def medians(self) -> dict[str, float]:
        return {name: statistics.median(times) for name, times in self.times.items()}

    @property
    def ratio(self) -> float:
        return min(self.medians[name] for name in self.rivals) / self.medians["shardrun"]

    def hold(self, bench: Bench, entrants: dict[str, Entrant], read: Reader | None = None) -> "Contest":
        answers = {}
        for turn in range(bench.repeats):
            order = list(entrants)
            for name in order[turn % len(order) :] + order[: turn % len(order)]:
                seconds = entrants[name](out := bench.fresh())
                self.times.setdefault(name, []).append(seconds)
                answers[name] = (read or _answers)(out)
                print(f"  {self.title}: {name} {seconds:.2f} s", file=sys.stderr, flush=True)
        for name, given in answers.items():
            self._compare(name, given, answers[self.rivals[0]])
        return self

    def _compare(self, name: str, given: dict[str, Any], expected: dict[str, Any]) -> None:
        if given.keys() != expected.keys() or len(given) != self.items:
            raise SystemExit(f"{self.title}: {name} wrote {len(given)} outputs, not the {self.items} expected.")
        shares = [_difference(given[item], answer) for item, answer in expected.items()]
        is_scored = any(isinstance(answer, dict) and "predictions" in answer for answer in expected.values())
        difference = max(statistics.fmean(shares), max(shares) / _MOST_FOR_ONE_SCORE) if is_scored else max(shares)
        self.difference = max(self.difference, difference)
        if difference > 1:
            item = list(expected)[shares.index(max(shares))]
            raise SystemExit(
                f"{self.title}: {name} gave {given[item]} for {item}, and {self.rivals[0]} {expected[item]}."
            )


def _difference(given: Any, expected: Any) -> float:
    """As a share of what is allowed between two entrants, either of which may run in half precision."""
    if isinstance(expected, np.ndarray):
        return float(((given - expected) ** 2).sum() / (2 * (expected**2).sum())) / _FOR_A_COSINE
    if not (expected and "predictions" in expected):
        return math.inf if given != expected else 0.0
    scores, best = {each["index"]: each["score"] for each in given["predictions"]}, expected["predictions"][0]
    # A class that is not among the five has at most the score of the fifth.
    found = scores.get(best["index"], min(scores.values())), max(scores.values())
    return float(max(abs(score - best["score"]) for score in found)) / _FOR_THE_MEAN_SCORE


def _answers(out: Path) -> dict[str, Any]:
    return {path.name: json.loads(path.read_bytes() or b"null") for path in out.iterdir() if path.name[0] != "."}


def _shardrun(bench: Bench, source: Path, *options: Any) -> Entrant:
    return lambda out: bench.time([*SHARDRUN, source, out, *options])


def _on_each_core(bench: Bench, source: Path, *options: Any) -> Entrant:
    """For a user's function or command, which gets one worker unless told otherwise."""
    return _shardrun(bench, source, "--workers-per-gpu", bench.cores, "--gpus", "none", *options)


def _openvino(bench: Bench, kind: str, model: str | Path, *words: Path) -> Entrant:
    """Its model is converted beforehand. It runs with no network, since it has telemetry."""
    start, file = ("unshare", "-rn", sys.executable, "-m", "benchmarks.peers.openvino_engine"), bench.fresh(".xml")
    bench.time([*start, f"convert-{kind}", model, file])
    return lambda out: bench.time([*start, kind, file, *words, out])


def _peer(bench: Bench, module: str, work: str, source: Path, gpus: bool = False) -> Entrant:
    variables = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    if gpus:
        variables |= {"BENCH_GPUS": str(len(bench.gpus)), "BENCH_GPU_UUIDS": ",".join(bench.gpus)}
    start = [sys.executable, "-m", f"benchmarks.peers.{module}", work, source]
    return lambda out: bench.time([*start, out, bench.cores], **variables)


def _classify(bench: Bench, contest: Contest, photos: list[Path], model: str, options: dict[str, Any]) -> Contest:
    source = inputs.repeat(bench.fresh(), photos, contest.items)
    flags = [word for key, value in options.items() for word in ("-o", f"{key}={value}")]
    work = model if model.startswith("timm:") else f"onnx:{model}"
    entrants = {"shardrun": _shardrun(bench, source, "--model", model, *flags)}
    entrants |= {name: _peer(bench, module, work, source, gpus=True) for name, module in PEERS.items()}
    entrants[BORROWED] = _peer(bench, "script", f"shardrun:{json.dumps([model, options])}", source, gpus=True)
    return contest.hold(bench, entrants)


def against_openvino(bench: Bench) -> Contest:
    name, contest = "resnet50.a1_in1k", Contest("ResNet-50", bench.count(3000), 1.0, ("OpenVINO",))
    download(parse_model(f"timm:{name}", None, {}))
    source = inputs.repeat(bench.fresh(), bench.photos, contest.items)
    _shardrun(bench, source, "--limit", 400)(bench.fresh())  # converts the model, as is done for the peer
    return contest.hold(
        bench, {"shardrun": _shardrun(bench, source), "OpenVINO": _openvino(bench, "photos", name, source)}
    )


def model_bound(bench: Bench) -> Contest:
    model = "timm:resnet18.a1_in1k"
    download(parse_model(model, None, {}))
    return _classify(bench, Contest("ResNet-18", bench.count(1000), 1.5, tuple(PEERS)), bench.photos, model, {})


def decode_bound(bench: Bench) -> Contest:
    contest = Contest("Decoding web photos", bench.count(6000), 1.8, tuple(PEERS))
    model = str(inputs.free_classifier(bench.fresh(".onnx")))
    return _classify(bench, contest, bench.photos, model, {"preprocess": "imagenet"})


def large_photos(bench: Bench) -> Contest:
    contest = Contest("Decoding 12 MP photos", bench.count(400), 2.5, tuple(PEERS))
    photos, model = inputs.camera_photos(bench.fresh(), bench.photos), inputs.free_classifier(bench.fresh(".onnx"))
    return _classify(bench, contest, photos, str(model), {"preprocess": "imagenet", "fast_decode": True})


def _vectors(out: Path) -> dict[str, Any]:
    import pyarrow.parquet

    tables = [pyarrow.parquet.read_table(path).to_pydict() for path in out.rglob("*.parquet")]
    return {
        row: np.array(vector) for table in tables for row, vector in zip(table["row"], table["result"], strict=True)
    }


def text_embeddings(bench: Bench) -> Contest:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    contest = Contest("MiniLM, rows of mixed length", bench.count(12_000), 1.0, ("OpenVINO", "sentence-transformers"))
    download(parse_model(f"hf:{name}", None, {}))
    (table := bench.fresh(".csv")).write_text("\n".join(["text", *inputs.texts(contest.items, inputs.english_words())]))

    def library(out: Path) -> float:
        processes = 1 if bench.gpus else bench.cores  # on a CPU, that is quicker than threads
        start = [sys.executable, "-m", "benchmarks.peers.sentence_encoder", folder, table]
        return bench.time([*start, out, processes, bench.cores // processes])

    options, folder = ("--model", f"hf:{name}", "--split", 250, "--header", 1), hf_files.locate(name)
    _shardrun(bench, table, *options, "--limit", 8)(bench.fresh())  # converts the model, as is done for OpenVINO
    entrants = {
        "shardrun": _shardrun(bench, table, *options),
        "OpenVINO": _openvino(bench, "texts", folder, folder, table),
    }
    return contest.hold(bench, entrants | {"sentence-transformers": library}, _vectors)


def runner_bound(bench: Bench) -> Contest:
    contest = Contest("An empty function", bench.count(20_000), 1.0, ("Ray Data", "Daft"))
    source, model = inputs.tiny_files(bench.fresh(), contest.items), ("--model", "benchmarks.handlers:nothing")
    entrants = {"shardrun": _on_each_core(bench, source, *model, "--no-fsync")}
    entrants |= {name: _peer(bench, module, "nothing", source) for name, module in PEERS.items()}
    entrants["shardrun, flushing"] = _on_each_core(bench, source, *model)
    return contest.hold(bench, entrants)


def commands(bench: Bench) -> Contest:
    if not shutil.which("parallel"):
        raise SystemExit("GNU parallel is not installed. Install it, or leave out its contest with --only.")
    contest = Contest("An empty command", bench.count(2000), 3.0, ("GNU parallel",))
    source, names = inputs.tiny_files(bench.fresh(), contest.items), bench.fresh()
    names.write_text("".join(f"{path}\n" for path in source.iterdir()))
    program = shutil.which("true")

    def parallel(out: Path) -> float:
        out.mkdir()
        words: Words = [
            "parallel",
            "--will-cite",
            "-u",
            "-j",
            bench.cores,
            "-a",
            names,
            f"{program} {{}} >{out}/{{/}}.txt",
        ]
        return bench.time(words, PARALLEL_SHELL="/bin/sh")

    return contest.hold(
        bench, {"shardrun": _on_each_core(bench, source, "--", program, "{in}"), "GNU parallel": parallel}
    )


CONTESTS = {
    "photos": against_openvino,
    "model": model_bound,
    "decode": decode_bound,
    "large": large_photos,
    "text": text_embeddings,
    "empty": runner_bound,
    "command": commands,
}
