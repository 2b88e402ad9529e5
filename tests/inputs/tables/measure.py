"""Time one step on data of a given size, and print its peak memory. The figures are in docs/tables.md.

Usage: python -m tests.inputs.tables.measure (plan | collect) MEGABYTES
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

from shardrun.formats.export import write_records
from shardrun.inputs.tables import TableOptions, plan_table


def plan(folder, size):
    texts = [b"some words here " * 9 + ending for ending in (b"", b", too", "café".encode(), b'\nand ""more""')]
    block = b"".join(b'%d,user%d,"%s",4.5\n' % (row, row, texts[row % 4]) for row in range(1000))
    with (folder / "table.csv").open("w+b") as file:
        file.write(b"id,name,text,score\n")
        file.writelines(block for _ in range(size // len(block)))
        start = time.perf_counter()
        return plan_table(file, "table.csv", 10_000, TableOptions()).rows, time.perf_counter() - start


def collect(folder, size):
    import numpy as np

    chance = np.random.default_rng(0)
    records = ({"item": "a", "row": row, "result": chance.random(768, "f4")} for row in range(size // (768 * 4)))
    start = time.perf_counter()
    return write_records(records, folder / "all.parquet"), time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows, seconds = {"plan": plan, "collect": collect}[sys.argv[1]](Path(scratch), int(sys.argv[2]) * 10**6)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10)
    print(f"{rows} rows, {seconds:.1f} s, {peak} MiB")
