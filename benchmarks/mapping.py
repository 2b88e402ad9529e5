"""What it costs to run a notebook's cell again: `shardrun.map` on a frame whose rows are all done."""

import contextlib
import random
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import shardrun
from benchmarks.bench import Bench
from benchmarks.limits import Figure


class Moods(shardrun.Handler):
    """It leaves a line for each time that it is loaded."""

    def __init__(self, log: str) -> None:
        with open(log, "a") as file:
            file.write("loaded\n")

    def predict(self, batch: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [{"label": ("good", "bad")[row["id"] % 2], "score": 1 / len(row["text"])} for row in batch]


def unchanged_call(bench: Bench) -> Iterator[Figure]:
    import pandas

    count, chance = bench.count(100_000), random.Random(0)
    words = [f"word{at}" for at in range(5000)]
    frame = pandas.DataFrame(
        {"id": range(count), "text": [" ".join(chance.choices(words, k=12)) for _ in range(count)]}
    )
    (folder := bench.fresh()).mkdir()
    loads, file = Path(folder, "loads.log"), folder / "frame.parquet"

    def call(rows: Any = frame, flat: bool = False) -> Any:
        with contextlib.chdir(folder):
            return shardrun.map(rows, flat=flat, model=Moods, option={"log": str(loads)}, gpus="none", quiet=True)

    def round_trip() -> None:
        frame.to_parquet(file)
        pandas.read_parquet(file)

    first, loaded = call(), loads.read_text()
    round_trip()
    pairs = [(_seconds(call), _seconds(round_trip)) for _ in range(bench.repeats)]
    flat = _seconds(lambda: call(flat=True))
    shuffled = _seconds(lambda: call(frame.sample(frac=1, random_state=0)))
    if call() != first or loads.read_text() != loaded:
        raise SystemExit("A call on rows that were done loaded the model, or gave other results.")
    again, theirs = (statistics.median(times) for times in zip(*pairs, strict=True))
    what, allowed = f"`shardrun.map` again on {count:,} rows, which loads no model", 10 * theirs + 1
    target = f"within {allowed:.2f} s: ten times pandas' Parquet round trip, plus a second"
    yield Figure(
        what, f"{again:.2f} s; {flat:.1f} s with `flat`, {shuffled:.1f} s if shuffled", target, again <= allowed
    )


def _seconds(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started
