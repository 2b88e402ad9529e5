"""What it costs that a result belongs to its content: a table that has changed, and the keys of a fresh job."""

import random
import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import inputs
from benchmarks.bench import ROOT, SHARDRUN, Bench
from benchmarks.limits import Figure, job, peak_memory

_BEFORE_KEYS = "1ec4778"


def changed_table(bench: Bench) -> Iterator[Figure]:
    count, options = bench.count(1_000_000), ("--split", 10_000, "--keep", "id")
    table, pairs = bench.fresh(".csv"), []
    for _ in range(bench.repeats):
        words = job(_write(table, count, is_changed=False), bench.fresh(), "nothing", *options)
        fresh = bench.time(words)
        _write(table, count, is_changed=True)
        pairs.append((fresh, bench.time(words)))
        said = (bench.folder / "log").read_text().splitlines()[-3:]
        if not any(f"computed {len(range(0, count, 100)):,}." in line for line in said):
            raise SystemExit(f"The changed table did not cost only its edited rows: {said}")
    fresh, again = (statistics.median(times) for times in zip(*pairs, strict=True))
    what = f"{count:,} free rows, shuffled and with 1 % edited: of the first run's time"
    yield Figure(what, f"{again / fresh:.2f} x ({again:.1f} s)", "within 2 x", again <= 2 * fresh)
    peaks = []
    for rows in (count // 10, count):
        bench.time(words := job(_write(table, rows, is_changed=False), bench.fresh(), "RowLengths", *options))
        _write(table, rows, is_changed=True)
        peaks.append(peak_memory(bench, words))
    measured, is_flat = ", ".join(f"{peak / 1e6:.0f} MB" for peak in peaks), peaks[1] <= 1.25 * peaks[0]
    yield Figure("the same: peak memory at a tenth of the rows, and at all", measured, "within 1.25 x", is_flat)


def _write(table: Path, count: int, is_changed: bool) -> Path:
    rows = random.Random(0).sample(range(count), count) if is_changed else range(count)
    with table.open("w") as file:
        file.write("id,text\n")
        file.writelines(
            f"{row},{'other' if is_changed and row % 100 == 0 else 'a few'} words of row {row}\n" for row in rows
        )
    return table


def keys_of_photos(bench: Bench) -> Iterator[Figure]:
    source = inputs.repeat(bench.fresh(), bench.photos, bench.count(6000))
    model = ("--model", inputs.free_classifier(bench.fresh(".onnx")), "-o", "preprocess=imagenet", "--gpus", "none")
    earlier, ratios = bench.checkout(_BEFORE_KEYS), []
    for turn in range(4 * bench.repeats):  # the difference is less than runs vary by, so it takes many pairs
        seconds = {}
        for code in (earlier, ROOT) if turn % 2 else (ROOT, earlier):
            words = [*SHARDRUN, source, bench.fresh(), *model, "--workers-per-gpu", bench.cores]
            seconds[code] = bench.time(words, PYTHONPATH=str(code))
        ratios.append(seconds[ROOT] / seconds[earlier])
    ratio = statistics.median(ratios)
    what = f"Decoding web photos with keys: of the time of {_BEFORE_KEYS}, which had none"
    yield Figure(what, f"{ratio:.3f} x ({min(ratios):.2f} to {max(ratios):.2f})", "within 1.05 x", ratio <= 1.05)
