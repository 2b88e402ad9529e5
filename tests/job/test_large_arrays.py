"""A piece of large arrays is never in memory as a whole. The arrays here are small, and so are the limits."""

import io
import os
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardrun
from shardrun.cli import shardrun as command
from shardrun.formats import piece_file
from shardrun.formats.export import write_records
from shardrun.job.protocol.runners import read_runners
from shardrun.job.sinks.piece_lines import PieceLines
from shardrun.report import write_report
from shardrun.storage import open_output
from tests.lab import numbered
from tests.runner.threads import run  # noqa: F401

SIDE = 300
MASK = SIDE * SIDE
POOLS = []
"""One of Arrow's pools must outlive its buffers."""
SLOW_TO_ENCODE = """
import time
import numpy as np
from shardrun.formats import piece_file

write_parquet = piece_file.write_parquet
piece_file.write_parquet = lambda *given: time.sleep(0.5) or write_parquet(*given)

def work(path):
    return np.ones(3)
"""


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    limits = ("formats.piece_file._AT_ONCE", "formats.export._GROUP_BYTES", "job.sinks.retry.MOST_HELD")
    limits += ("job.sinks.piece_lines.MOST_HELD_IF_BOUNDED", "job.sinks.piece_lines._GROUP_BYTES")
    for name in limits:
        monkeypatch.setattr(f"shardrun.{name}", MASK)


def peak_of(work):
    """Return the most that Python and NumPy have held, and the most that Arrow has."""
    usual = pa.default_memory_pool()
    POOLS.append(pool := pa.proxy_memory_pool(usual))
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        work()
        return np.array([tracemalloc.get_traced_memory()[1], pool.max_memory()])
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual)


def assert_flat(few, many):
    """Ninety more masks may cost as much as ten."""
    assert (many - few < 10 * MASK).all(), (few, many)


def mask(number):
    return np.full((SIDE, SIDE), number, np.uint8)


def test_a_piece_of_a_chosen_size_is_written_in_flat_memory():
    def write(count):
        lines = PieceLines(is_bounded=True)
        for row in range(count):
            lines.add_result(row, {"row": row, "result": mask(row)}, None)
        with lines.encode(".parquet", {}, {}) as file:
            assert piece_file.count_lines(file, ".parquet") == count

    write(5)
    assert_flat(peak_of(lambda: write(10)), peak_of(lambda: write(100)))


def test_small_row_groups_do_not_make_vectors_larger():
    vectors, lines = np.random.default_rng(0).random((100, 768), np.float32), PieceLines(is_bounded=False)
    for row, vector in enumerate(vectors):
        lines.add_result(row, {"row": row, "result": vector}, None)
    assert len(lines.encode(".parquet", {}, {})) < 1.2 * vectors.nbytes


def test_a_piece_in_one_row_group_as_earlier_releases_wrote_it_is_read_in_flat_memory():
    def reader(count):
        data = piece_file.write_piece([{"row": row, "result": mask(row)} for row in range(count)], ".parquet")
        pq.write_table(pq.read_table(io.BytesIO(data)), file := io.BytesIO())
        assert pq.read_metadata(file).num_row_groups == 1

        def read():
            assert [line["result"][-1, -1] for line in piece_file.read_piece_file(file, ".parquet")] == [*range(count)]

        return read

    assert_flat(peak_of(reader(10)), peak_of(reader(100)))


def test_an_image_with_channels_costs_no_python_object_for_each_pixel():
    lines = [{"row": 0, "result": np.ones((SIDE, SIDE, 3), np.uint8)}]

    def round_trip():
        (line,) = piece_file.read_piece_file(io.BytesIO(piece_file.write_piece(lines, ".parquet")), ".parquet")
        assert np.array_equal(line["result"], lines[0]["result"])

    round_trip()
    assert peak_of(round_trip)[0] < 15 * 3 * MASK


def test_collect_the_report_and_retry_take_flat_memory_and_retry_keeps_every_result(lab, run, monkeypatch):
    def work(row):
        """At first only row 3 fails, and later only row 3 passes."""
        return mask(int(row["id"])) if (row["id"] == "3") == ("IS_MENDED" in os.environ) else 1 / 0

    def peaks(count):
        lab.out = lab.path / f"out{count}"
        lab.inputs({"t.csv": numbered(count)})
        run(work, split=count)
        return np.array([peak_of(step) for step in steps])

    steps = (
        lambda: write_records(shardrun.results(lab.out), lab.path / "all.parquet"),
        lambda: write_report(str(lab.out), lab.path / "report.html"),
        lambda: command(["retry", str(lab.out)], standalone_mode=False),
    )
    peaks(15)
    assert_flat(peaks(20), peaks(110))
    monkeypatch.setenv("IS_MENDED", "1")
    run(work, split=110)
    assert [each["result"][0, 0] for each in shardrun.results(lab.out)] == [*range(110)]


def test_the_time_to_encode_a_piece_is_not_blamed_on_the_storage(lab):
    lab.inputs(2)
    lab.handler(SLOW_TO_ENCODE)
    lab.run("--pack", 2, "--no-fsync")
    seconds = read_runners(open_output(str(lab.out)))[0].beat.details["seconds"]
    assert seconds["save"] >= 0.5 and 0 <= seconds["storage"] < seconds["save"]
