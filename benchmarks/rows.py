"""What a row costs when the handler costs nothing, against an earlier revision of shardrun, and to collect."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks import inputs
from benchmarks.bench import ROOT, SHARDRUN, Bench
from benchmarks.limits import Figure, job, peak_memory


def free_rows(bench: Bench) -> Iterator[Figure]:
    earlier = bench.checkout(bench.baseline)
    count, options = bench.count(1_000_000), ("--split", 10_000, "--keep", "id")
    small, table = _table(bench, count // 10), _table(bench, count)
    for handler, kind in (("nothing", "one at a time"), ("RowLengths", "in batches")):
        seconds: dict[Path, list[float]] = {earlier: [], ROOT: []}
        for _ in range(bench.repeats):
            for code, times in seconds.items():
                times.append(bench.time(job(table, bench.fresh(), handler, *options), PYTHONPATH=f"{code}:{ROOT}"))
        before, now = map(statistics.median, seconds.values())
        what = f"{count:,} free rows, {kind}: of the time of {bench.baseline}"
        yield Figure(what, f"{now / before:.2f} x ({now:.1f} s)", "within 1.05 x", now <= 1.05 * before)
    few, many = (peak_memory(bench, job(each, bench.fresh(), "RowLengths", *options)) for each in (small, table))
    measured = f"{few / 1e6:.0f} MB, {many / 1e6:.0f} MB"
    yield Figure(
        "the same: peak memory at a tenth of the rows, and at all", measured, "within 1.25 x", many <= 1.25 * few
    )


def flat_rows(bench: Bench) -> Iterator[Figure]:
    counts = bench.count(100_000), bench.count(1_000_000)
    of_rows, of_files = ([bench.fresh() for _ in counts] for _ in range(2))
    for count, rows, files in zip(counts, of_rows, of_files, strict=True):
        bench.time(job(_table(bench, count), rows, "two_labels", "--split", 10_000, "--keep", "id"))
        bench.time(job(inputs.tiny_files(bench.fresh(), count), files, "two_labels", "--no-fsync"))
    yield from _flat_memory(bench, of_rows, f"{counts[0]:,} and {counts[1]:,} rows")
    yield from _flat_memory(bench, of_files, "as many files in one folder")


def _flat_memory(bench: Bench, outs: list[Path], results: str) -> Iterator[Figure]:
    for suffix in (".csv", ".parquet"):
        few, many = (peak_memory(bench, [*SHARDRUN, "collect", "--flat", out, bench.fresh(suffix)]) for out in outs)
        what = f"`collect --flat` to {suffix}, of {results}: peak memory"
        yield Figure(what, f"{few / 1e6:.0f} MB, {many / 1e6:.0f} MB", "within 1.05 x", many <= 1.05 * few)


def _table(bench: Bench, rows: int) -> Path:
    with (table := bench.fresh(".csv")).open("w") as file:
        file.write("id,text\n")
        file.writelines(f"{row},a few words of row {row}\n" for row in range(rows))
    return table
