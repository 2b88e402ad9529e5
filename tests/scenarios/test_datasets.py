"""`--split` on a folder of Parquet files."""

import datetime
import json
import os
import shutil
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.inputs.tables.test_dataset import LOGS, write
from tests.services.s3 import s3, s3_server  # noqa: F401

EARLIER = Path(__file__).with_name("parquet_job_0.1.0")


def test_runs_that_choose_different_files_make_one_dataset(lab):
    write(lab.inp, "year=2024/shop=07/a.parquet", id=[1, 2])
    write(lab.inp, "year=2023/shop=a%2Fb/000000_0", id=[3])
    write(lab.inp, "_temporary/0/year=x/a.parquet", id=[1])
    pq.write_metadata(pa.schema({"id": pa.int64()}), lab.inp / "_metadata")
    lab.inputs({"_SUCCESS": ""})
    lab.handler("def work(row): return row")
    options = ("--split", 5, "--keep", "shop")
    assert "Leaving out _temporary/0/year=x/a.parquet" in lab.run(*options, "--include", "*.parquet").stderr
    lab.run(*options)
    records, rows = lab.collected(), pq.read_table(lab.inp).to_pylist()
    assert [record["result"] for record in records] == rows
    assert [record["shop"] for record in records] == ["a/b", "07", "07"]
    lab.command("in", "listed", "--split", 5, "--files", "-", stdin="_temporary/0/year=x/a.parquet\n")
    assert (lab.path / "listed/_temporary/0/year=x/a.parquet/part-00000.jsonl").exists()


@pytest.mark.service
def test_a_dataset_in_a_bucket(lab, s3):
    write(lab.inp, "k=a%2Fb/000000_0", id=[1, 2])
    write(lab.inp, "k=7/a.parquet", id=[3])
    write(lab.inp, "_temporary/a.parquet")
    for path in filter(Path.is_file, lab.inp.rglob("*")):
        s3.put(f"t/data/{path.relative_to(lab.inp)}", path.read_bytes())
    lab.handler("def work(row): return row")
    lab.command(f"{s3.url}/t/data", "out", "--split", 5)
    assert [record["result"] for record in lab.collected()] == pq.read_table(lab.inp).to_pylist()
    s3.put("t/" + LOGS["Apache Iceberg"], b"{}")
    assert "Apache Iceberg" in lab.command(f"{s3.url}/t/data/k=7", "other", "--split", 5, code=2).error


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
def test_kept_columns_can_be_joined_back(lab, suffix):
    columns = {
        "at": pa.array([None, None, 1, 2], pa.timestamp("ns", "Asia/Tokyo")),
        "price": [None, None, Decimal("1.10"), Decimal("2.00")],
        "digest": [None, None, b"\xff", b""],
        "n": pa.array([0, 1, 0, 2], pa.uint8()),
    }
    write(lab.inp, "k=1/a.parquet", **columns)
    lab.handler("import numpy as np\ndef work(row): return np.float32(1 / row['n'])")
    keep = [word for name in (*columns, "k") for word in ("--keep", name)]
    lab.run("--split", 2, "--suffix", suffix, *keep, code=1)
    lab.command("collect", "out", "all.parquet")
    expected = pa.table(columns | {"k": pa.array([1] * 4, pa.int32())})
    for path in ["all.parquet", "out/k=1/a.parquet"] if suffix == ".parquet" else ["all.parquet"]:
        table = pq.read_table(lab.path / path)
        assert table.select(expected.column_names).equals(expected)
        assert table["result"].to_pylist() == [None, 1, None, 0.5]
        assert table["result"].type == (pa.float32() if suffix == ".parquet" else pa.float64())


def restore(lab):
    """The folder was made by shardrun 0.1.0, which ignored partitions and wrote dates as text. Never remake it."""
    shutil.copytree(EARLIER, lab.path, dirs_exist_ok=True)
    for entry in map(json.loads, (lab.out / ".shardrun/plans/00000").read_text().splitlines()):
        os.utime(lab.inp / entry["stamp"]["name"], (entry["stamp"]["modified"],) * 2)  # git keeps no times
    manifest = lab.out / ".shardrun/job"
    manifest.write_text(manifest.read_text().replace("/data/in", str(lab.inp)))
    return "--model", "handler.py:width", "--split", 2, "--suffix", ".parquet", "--keep", "day"


def test_a_job_that_the_first_release_began_on_a_table_with_a_log_does_not_go_on(lab):
    options = restore(lab)
    write(lab.inp, LOGS["Apache Hudi"])
    assert "Apache Hudi" in lab.run(*options, code=2).error
    assert "Apache Hudi" in lab.command("collect", "out", "all.jsonl", "--partial").stderr


def test_a_job_of_the_first_release_goes_on_as_it_was_planned_and_says_so(lab):
    options = restore(lab)
    write(lab.inp, "k=2/b.parquet", day=[datetime.date(2024, 1, 4)])
    assert "planned k=1/a.parquet without the columns" in lab.run(*options).stderr
    said = lab.command("collect", "out", "all.parquet").stderr
    assert "The rows of _old.parquet are included" in said
    assert "The column 'day' has different types" in said
    table = pq.read_table(lab.path / "all.parquet")
    assert table["day"].to_pylist() == ["2020-01-01", "2024-01-01", "2024-01-02", "2024-01-03", "2024-01-04"]
    assert table["result"].to_pylist() == [1, 1, 1, 1, 2]
    lab.command("redo", "out", "--match", "_old.parquet", "--yes")
    lab.run(*options)
    assert [record["item"] for record in lab.collected()] == ["k=1/a.parquet"] * 3 + ["k=2/b.parquet"]
