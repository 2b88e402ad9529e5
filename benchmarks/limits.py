"""shardrun against its own targets: keeping the device busy, many runners, and a million items."""

import contextlib
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import psutil

import shardrun
from benchmarks import inputs
from benchmarks.bench import SHARDRUN, Bench, Words
from benchmarks.media import grey_frames, write_video
from shardrun.job.protocol.runners import read_runners
from shardrun.storage import open_output

_SAMPLE_RATE = 50
"""Low, since a thread that the profiler pushes off its core goes on holding the GIL."""
_COUNT_CPU = """
import os, pathlib, subprocess, sys
subprocess.run(sys.argv[2:], check=True)
pathlib.Path(sys.argv[1]).write_text(str(os.times().children_user + os.times().children_system))
"""


class Figure(NamedTuple):
    what: str
    measured: str
    target: str
    met: bool


def job(source: Path, out: Path, handler: str, *options: Any) -> Words:
    return [*SHARDRUN, source, out, "--gpus", "none", "--model", f"benchmarks.handlers:{handler}", *options]


def _results(out: Path) -> list[Any]:
    return [json.loads(path.read_bytes()) for path in out.glob("*.json")]


def slow_reads(bench: Bench) -> Iterator[Figure]:
    source, shares = inputs.tiny_files(bench.fresh(), 3500), []
    for _ in range(bench.repeats):
        started = time.time()
        bench.time(job(source, out := bench.fresh(), "SlowToRead"))
        calls, since = {(began, ended) for began, ended in _results(out)}, started + 4
        shares.append(sum(max(0, ended - max(began, since)) for began, ended in calls) / (max(calls)[1] - since))
    busy = statistics.median(shares)
    yield Figure("50 ms reads, 4 ms predicts: predict busy after 4 s", f"{busy:.1%}", "95 %", busy >= 0.95)


def many_runners(bench: Bench) -> Iterator[Figure]:
    count = bench.count(3200)
    source, shares, collisions = inputs.tiny_files(bench.fresh(), count), [], []
    for _ in range(bench.repeats):
        out, started = bench.fresh(), time.perf_counter()
        for runner in [bench.start(job(source, out, "fifth_of_a_second")) for _ in range(16)]:
            bench.finish(runner)
        shares.append(count * 0.2 / 16 / (time.perf_counter() - started))
        collisions.append(
            sum(each.beat.details["failed_claims"] for each in read_runners(open_output(str(out)))) / count
        )
    share, failed = statistics.median(shares), statistics.median(collisions)
    yield Figure(f"16 runners, {count:,} items of 0.2 s: of ideal", f"{share:.1%}", "85 %", share >= 0.85)
    yield Figure("the same: failed claims per item", f"{failed:.1%}", "under 10 %", failed < 0.1)


class _Run(NamedTuple):
    count: int
    seconds: float
    memory: int
    first_output: float


def peak_memory(bench: Bench, words: Words, **variables: str) -> int:
    """Run a command, and add up the peak resident memory of each of its processes."""
    peaks, started = dict[int, int](), bench.start(words, **variables)
    while started.poll() is None:
        with contextlib.suppress(psutil.Error, OSError, StopIteration):
            for process in (top := psutil.Process(started.pid), *top.children(recursive=True)):
                lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
                peaks[process.pid] = 1024 * int(next(line for line in lines if line.startswith("VmHWM")).split()[1])
        time.sleep(0.1)
    bench.finish(started)
    return sum(peaks.values())


def _watch(bench: Bench, source: Path, out: Path, count: int) -> _Run:
    (notes := bench.fresh()).mkdir()
    words = job(source, out, "Announced", "--no-fsync", "--workers-per-gpu", bench.cores)
    started = time.perf_counter()
    memory = peak_memory(bench, words, BENCH_NOTES=str(notes))
    seconds = time.perf_counter() - started
    firsts = [note.read_text().split(" ", 1) for note in notes.iterdir()]
    published = min((out / f"{Path(item).name}.json").stat().st_ctime for _, item in firsts)
    return _Run(count, seconds, memory, published - min(float(loaded) for loaded, _ in firsts))


def many_items(bench: Bench) -> Iterator[Figure]:
    runs = []
    for full in (30_000, 300_000, 1_000_000):
        source = inputs.tiny_files(bench.fresh(), count := bench.count(full))
        outs = [bench.fresh() for _ in range(bench.repeats if full == 30_000 else 1)]
        bench.time(["true"])  # writes the new files out
        runs.append(sorted(_watch(bench, source, out, count) for out in outs)[len(outs) // 2])
        if full == 300_000:
            yield _restart(bench, source, outs[0], count)
    small, _, large = runs
    each = [1e6 * run.seconds / run.count for run in runs]
    sizes = ", ".join(f"{run.count:,}" for run in runs)
    yield Figure(
        f"{sizes} items in one folder: µs per item",
        ", ".join(f"{us:.0f}" for us in each),
        "within 1.25 x",
        max(each) <= 1.25 * each[0],
    )
    memory = (large.memory - small.memory) / (large.count - small.count)
    yield Figure("the same: peak memory per further item", f"{memory:.0f} bytes", "under 300", memory < 300)
    first = max(run.first_output for run in runs)
    yield Figure("the same: first output after the model has loaded", f"{first:.1f} s", "3 s", first <= 3)


def _restart(bench: Bench, source: Path, out: Path, count: int) -> Figure:
    find = ["sh", "-c", 'find "$0" -printf "%T@" >/dev/null', source]
    pairs = [(bench.time(job(source, out, "Announced")), bench.time(find)) for _ in range(bench.repeats)]
    ours, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    allowed = 3 * theirs + 1
    return Figure(
        f"Starting again on a finished job of {count:,}",
        f"{ours:.2f} s",
        f"3 x find + 1 s = {allowed:.2f} s",
        ours <= allowed,
    )


def large_tables(bench: Bench) -> Iterator[Figure]:
    runs, collects, sizes = [], [], [bench.count(100_000), bench.count(1_000_000)]
    for rows in sizes:
        with (table := bench.fresh(".csv")).open("w") as file:
            file.write("id,text\n")
            file.writelines(f'{row},"{"word " * 99}\n{"word " * 99}"\n' for row in range(rows))
        runs.append(peak_memory(bench, job(table, out := bench.fresh(), "RowLengths", "--split", 5000)))
        collects.append(peak_memory(bench, [*SHARDRUN, "collect", out, bench.fresh(".jsonl")]))
    tables = " and ".join(f"{rows / 1000:,.0f} MB" for rows in sizes)
    for what, (small, large) in (
        (f"CSV files of {tables}: peak memory to plan and run", runs),
        ("the same: to collect", collects),
    ):
        yield Figure(what, f"{small / 1e6:.0f} MB, {large / 1e6:.0f} MB", "within 1.25 x", large <= 1.25 * small)


def hd_masks(bench: Bench) -> Iterator[Figure]:
    counts, peaks = (bench.count(60), bench.count(600)), []
    for count in counts:
        video, out = write_video(bench.fresh(".mp4"), grey_frames(count), 25), bench.fresh()
        commands = (
            job(video, out, "HdMask", "--frames", "all"),
            [*SHARDRUN, "collect", out, bench.fresh(".parquet")],
            [*SHARDRUN, "report", out, bench.fresh(".html")],
        )
        peaks.append([peak_memory(bench, words) for words in commands])
    first = f"An HD mask for each of {counts[0]:,} and {counts[1]:,} frames: peak memory to run"
    for what, few, many in zip((first, "the same: to collect", "the same: for the report"), *peaks, strict=True):
        yield Figure(what, f"{few / 1e6:.0f} MB, {many / 1e6:.0f} MB", "within 1.25 x", many <= 1.25 * few)


def following_advice(bench: Bench) -> Iterator[Figure]:
    source = inputs.tiny_files(bench.fresh(), 5000)  # at any scale, since a short run gets no advice
    before = bench.time(job(source, out := bench.fresh(), "SlowToDecode"))
    advice = re.search(r"try (--[a-z-]+ \d+)", shardrun.status(out)["advice"] or "")
    if advice is None:
        raise SystemExit("There was no advice to follow. It takes two cores or more.")
    gain = before / bench.time(job(source, bench.fresh(), "SlowToDecode", *advice[1].split()))
    yield Figure(f"A starved job, after its advice to try `{advice[1]}`", f"{gain:.2f} x", "faster", gain > 1)


def _own_cpu_seconds(bench: Bench, words: Words) -> float:
    """Of a command's own process, without those that it starts."""
    process = bench.start(words)
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # until it is reaped, its figures can be read
    times = psutil.Process(process.pid).cpu_times()
    bench.finish(process)
    return float(times.user + times.system)


def runners_cpu(bench: Bench) -> Iterator[Figure]:
    source, each = inputs.tiny_files(bench.fresh(), count := bench.count(50_000)), []
    for _ in range(bench.repeats):
        os.sync()
        words = job(source, bench.fresh(), "nothing", "--workers-per-gpu", bench.cores)
        each.append(1000 * _own_cpu_seconds(bench, words) / count)
    cost = statistics.median(each)
    yield Figure(
        f"The runner's own CPU time for each of {count:,} flushed items", f"{cost:.3f} ms", "0.08 ms", cost <= 0.08
    )


def time_under_the_gil(bench: Bench) -> Iterator[Figure]:
    source, shares = inputs.repeat(bench.fresh(), bench.photos, bench.count(6000)), []
    model = ("--model", inputs.free_classifier(bench.fresh(".onnx")), "-o", "preprocess=imagenet", "--gpus", "none")
    spy = [Path(sys.executable).with_name("py-spy"), "record", "--gil", "--subprocesses", "--nonblocking", "-f", "raw"]
    for _ in range(bench.repeats):
        words = [*SHARDRUN, source, bench.fresh(), *model, "--workers-per-gpu", bench.cores]
        stacks, cpu = bench.fresh(), bench.fresh()
        bench.time([*spy, "-r", _SAMPLE_RATE, "-o", stacks, "--", sys.executable, "-c", _COUNT_CPU, cpu, *words])
        counts = [line.rpartition(" ")[2] for line in stacks.read_text().splitlines() if "worker.reaper" in line]
        shares.append(sum(map(int, counts)) / _SAMPLE_RATE / float(cpu.read_text()))
    share = statistics.median(shares)
    yield Figure(
        "Decoding web photos: under a worker's GIL, of the job's CPU time", f"{share:.0%}", "12 %", share <= 0.12
    )


LIMITS = {
    "gil": time_under_the_gil,
    "runner": runners_cpu,
    "reads": slow_reads,
    "runners": many_runners,
    "items": many_items,
    "tables": large_tables,
    "masks": hd_masks,
    "advice": following_advice,
}
