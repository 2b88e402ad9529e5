"""Small editions of the workloads that Ray Data and Daft publish. Each starts from a Parquet table, on the CPU."""

import itertools
import pickle
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks import inputs, media
from benchmarks.bench import SHARDRUN, Bench, Words
from benchmarks.contests import Contest, Entrant
from benchmarks.limits import Figure, peak_memory
from benchmarks.peers.published_work import CHUNK, MINILM, RESNET, WHISPER, WORKLOADS
from benchmarks.speech import Sentence, SpeechContest, record, spoken_sentences
from shardrun import Item
from shardrun.inputs.decode.audio import read_audio
from shardrun.job.kind import Job
from shardrun.job.protocol.manifest import Manifest
from shardrun.models.hf import files as hf_files
from shardrun.models.loading import download
from shardrun.models.spec import parse_model
from shardrun.storage import open_output
from tests.services.web import Web

_PEERS = {"Daft": "published_daft", "Ray Data": "published_ray"}
_TARGET = 1.2
_FRAMES_EACH, _PAGES_EACH, _WORDS_EACH = 100, 10, 330


def _hold(bench: Bench, contest: Contest, workload: str, cells: list[Any], model: str, *options: Any) -> Contest:
    import pyarrow.parquet

    pyarrow.parquet.write_table(
        pyarrow.table({"id": range(len(cells)), "file": cells}), table := bench.fresh(".parquet")
    )
    download(parse_model(model, None, {}))
    folder = hf_files.locate(model.removeprefix("hf:")) if model.startswith("hf:") else ""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")

    def peer(module: str) -> Entrant:
        start = (sys.executable, "-m", f"benchmarks.peers.{module}", workload, folder, table)
        return lambda out: bench.time([*start, out, bench.cores], CUDA_VISIBLE_DEVICES="", **threads)

    words: Words = ["--model", model, "--split", WORKLOADS[workload].rows, "--from", "file", *options]
    devices: Words = ["--gpus", "none", "--workers-per-gpu", bench.cores]
    entrants: dict[str, Entrant] = {"shardrun": lambda out: bench.time([*SHARDRUN, table, out, *words, *devices])}
    return contest.hold(bench, entrants | {name: peer(module) for name, module in _PEERS.items()}, _answers)


def _answers(out: Path) -> dict[str, Any]:
    import pyarrow.parquet

    if Manifest.read(storage := open_output(str(out))):
        job = Job.open(storage)
        records = job.sink.records(job.source.listed(job.sink))
        found = [(each["row"], each.get("page", each.get("frame")), each["result"]) for each in records]
    else:
        rows = pyarrow.parquet.read_table(out).to_pylist()
        found = [(row["id"], *pair) for row in rows for pair in pickle.loads(row["answers"])]
    answers: dict[str, Any] = {}
    for row, place, answer in found:  # a page's vectors are joined
        key = f"{row} {place}"
        answers[key] = np.concatenate([answers[key], answer]) if key in answers else answer
    return answers


def image_urls(bench: Bench) -> Contest:
    contest = Contest("ResNet-18 on image URLs", bench.count(1000), _TARGET, tuple(_PEERS))
    photos = [path.read_bytes() for path in bench.photos]
    with Web(lambda request: photos[int(request.path[1:-4]) % len(photos)]) as web:
        return _hold(bench, contest, "urls", [f"{web.url}/{at}.jpg" for at in range(contest.items)], f"timm:{RESNET}")


def _pages(count: int, chance: random.Random) -> list[str]:
    words = inputs.english_words()
    return [" ".join(words[(first := chance.randrange(len(words) - 400)) : first + _WORDS_EACH]) for _ in range(count)]


def pdf_chunks(bench: Bench) -> Contest:
    chance, files = random.Random(0), [bench.fresh(".pdf") for _ in range(bench.count(64))]
    for file in files:
        file.write_bytes(media.pdf(_pages(_PAGES_EACH, chance)))
    contest = Contest("PDF pages to MiniLM chunks", _PAGES_EACH * len(files), _TARGET, tuple(_PEERS))
    return _hold(bench, contest, "pdfs", list(map(str, files)), f"hf:{MINILM}", "--pages", "-o", f"chunk={CHUNK}")


def _panning(photo: Path, count: int, size: tuple[int, int]) -> Iterator[Any]:
    width, height = size
    pixels = np.asarray(Image.open(photo).convert("RGB").resize((width + 200, height)))
    lefts = itertools.islice(itertools.cycle([*range(200), *range(200, 0, -1)]), count)
    return (np.ascontiguousarray(pixels[:, left : left + width]) for left in lefts)


def video_frames(bench: Bench) -> Contest:
    photos = itertools.islice(itertools.cycle(bench.photos), bench.count(10))
    files = [media.write_video(bench.fresh(".mp4"), _panning(each, _FRAMES_EACH, (640, 360)), 25) for each in photos]
    contest = Contest("ResNet-18 on video frames", _FRAMES_EACH * len(files), _TARGET, tuple(_PEERS))
    return _hold(bench, contest, "videos", list(map(str, files)), f"timm:{RESNET}", "--frames", "all")


def _spoken(bench: Bench, sentence: Sentence) -> bytes:
    record(file := bench.fresh(".wav"), [sentence])
    return media.write_sound(file, read_audio(Item(file), 16000).clip(-1, 1)).read_bytes()


def speech_clips(bench: Bench) -> Contest:
    sentences = list(itertools.islice(spoken_sentences(bench), bench.count(64)))
    said = {f"{row} None": text for row, (text, _) in enumerate(sentences)}
    contest = SpeechContest("Whisper-tiny on clips", len(said), _TARGET, tuple(_PEERS), said=said)
    options = ("-o", "language=en", "-o", "num_beams=1")
    return _hold(bench, contest, "clips", [_spoken(bench, each) for each in sentences], f"hf:{WHISPER}", *options)


def long_files(bench: Bench) -> Iterator[Figure]:
    """The handler loads no model, so that nothing hides what grows."""

    def video(seconds: int) -> Path:
        return media.write_video(bench.fresh(".mp4"), _panning(bench.photos[0], 5 * seconds, (320, 180)), 5, g="50")

    def document(pages: int) -> Path:
        (file := bench.fresh(".pdf")).write_bytes(media.pdf(_pages(pages, random.Random(0)), padding=50_000))
        return file

    for what, make, size, options in (
        ("a video of 12 minutes and of two hours, every frame", video, 7200, ("--frames", "all")),
        ("a PDF of 200 and of 2,000 pages, drawn", document, 2000, ("--pages",)),
    ):
        model = ("--model", "benchmarks.handlers:Thumbnail", "--gpus", "none", *options)
        files = (make(bench.count(size // 10)), make(bench.count(size)))
        short, long = (peak_memory(bench, [*SHARDRUN, file, bench.fresh(), *model]) for file in files)
        yield Figure(
            f"{what}: peak memory", f"{short / 1e6:.0f} MB, {long / 1e6:.0f} MB", "within 1.25 x", long <= 1.25 * short
        )


CONTESTS = {"urls": image_urls, "pdfs": pdf_chunks, "videos": video_frames, "clips": speech_clips}
