import random
from functools import partial
from urllib.parse import quote

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardrun.errors import UsageError
from shardrun.formats.column_types import decode_types
from shardrun.inputs.root import open_root
from shardrun.inputs.scan import Scan
from shardrun.inputs.tables import TableOptions, plan_table, read_piece
from shardrun.inputs.tables.dataset import Dataset, is_ignored
from shardrun.inputs.tables.transaction_logs import TransactionLogs
from shardrun.storage import join, open_input, open_output

NULL = "__HIVE_DEFAULT_PARTITION__"
LOGS = {
    "Delta Lake": "_delta_log/00000000000000000007.checkpoint.parquet",
    "Apache Iceberg": "metadata/00001-5f2c.metadata.json",
    "Apache Hudi": ".hoodie/hoodie.properties",
}


def write(root, name, **columns):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns or {"id": [1]}), root / name)


def read(root, only=None, keep=(), planned=()):
    """Return the rows of a folder, or of one file as a part of it, and the plans."""
    source = open_root(str(root))
    scan = Scan(source, open_output("/nowhere"))
    dataset = Dataset(source.storage, scan, lambda: planned)
    names = sorted(join(group.folder, name) for group in scan for name in group.names)
    rows, tables = [], []
    for name in [only] if only else [name for name in names if dataset.has(name) and not is_ignored(name)]:
        with source.storage.open(name) as file:
            tables.append(table := plan_table(file, name, 2, TableOptions(), keep, partial(dataset.added_to, name)))
            rows += [row for index in range(len(table.pieces)) for _, row in read_piece(file, name, table, index)]
    return rows, tables


@pytest.mark.parametrize("seed", range(24))
def test_a_folder_has_the_rows_columns_and_key_types_that_pyarrow_reads(seed, tmp_path):
    chance = random.Random(seed)
    numbers, texts = ["1", "007", "-3", "2024"], ["en", "", "a/b", "50%", "é =+", "1.5", "true", "3000000000"]
    pools = {key: numbers + chance.choice([[], texts]) for key in chance.sample(["year", "the key", "l"], seed % 4)}
    for number in range(chance.randint(1, 7)):
        parts = [
            f"{quote(key)}={NULL if number and chance.random() < 0.2 else quote(chance.choice(pool), safe='')}"
            for key, pool in pools.items()
            if not number or chance.random() < 0.9
        ]
        parts.insert(chance.randint(0, len(parts)), chance.choice(["", "", "plain"]))
        count = chance.randint(not number, 5)
        columns = {
            "id": pa.array(range(count), chance.choice([pa.int32(), pa.int64()])),
            "text": pa.array([f"{number}-{at}" for at in range(count)], pa.string()),
            "note": pa.array(["x"] * count, pa.string()),
        }
        if not number:  # before all others, so that no later file has a column that pyarrow would drop
            write(tmp_path, "0.parquet", **{key: column[:0] for key, column in columns.items()})
        columns = dict(chance.sample(list(columns.items()), chance.randint(2, 3)))
        folder = tmp_path.joinpath(*parts)
        write(folder, f"part-{number}" + chance.choice([".parquet", ".snappy.parquet", ""]), **columns)
        write(folder, chance.choice(["_temporary/k=1/a.parquet", "_metadata", "_a.parquet", ".a.parquet"]), odd=[1])
        (folder / "_SUCCESS").touch()
    expected = pq.read_table(tmp_path)
    rows, tables = read(tmp_path, keep=list(pools))
    assert rows == expected.to_pylist()
    types = {key: expected[key].type.value_type for key in pools}
    assert all(decode_types(table.kept_types) == types for table in tables if table.rows)


def test_a_key_has_one_type_whichever_file_is_read(tmp_path):
    write(tmp_path, "k=07/a.parquet")
    assert read(tmp_path)[0] == [{"id": 1, "k": 7}]
    write(tmp_path, "k=x/a.parquet")
    assert read(tmp_path, "k=07/a.parquet")[0] == [{"id": 1, "k": "07"}]


def test_a_repeated_key_has_its_first_value_and_a_type_that_fits_both(tmp_path):
    write(tmp_path, "k=1/k=x/a.parquet")
    assert read(tmp_path)[0] == [{"id": 1, "k": "1"}]


def test_a_key_keeps_the_type_that_the_job_gave_it(tmp_path):
    write(tmp_path, "k=1/a.parquet")
    _, planned = read(tmp_path)
    write(tmp_path, "k=2/a.parquet")
    write(tmp_path, "k=x/a.parquet")
    assert read(tmp_path, "k=2/a.parquet", planned=planned)[0] == [{"id": 1, "k": 2}]
    with pytest.raises(UsageError, match=r"(?s)k=x/a.parquet: .*'x'.*int32.*another output folder"):
        read(tmp_path, "k=x/a.parquet", planned=planned)


def test_a_key_that_is_null_throughout_may_get_any_type_later(tmp_path):
    write(tmp_path, f"k={NULL}/a.parquet")
    rows, planned = read(tmp_path, keep=["k"])
    assert (rows, decode_types(planned[0].kept_types)) == ([{"id": 1, "k": None}], {"k": pa.null()})
    write(tmp_path, "k=x/a.parquet")
    assert [row["k"] for row in read(tmp_path, planned=planned)[0]] == [None, "x"]


def test_files_that_differ_get_a_notice_and_lose_nothing(tmp_path, caplog):
    write(tmp_path, "k=1/a.parquet", id=[1], old=["x"])
    write(tmp_path, "k=1/b.parquet", id=["007"], new=[2.5], k=["own"])
    assert read(tmp_path)[0] == [{"id": 1, "old": "x", "k": 1}, {"id": "007", "old": None, "new": 2.5, "k": "own"}]
    for notice in ("lacks the column 'old'", "has the column 'new'", "type for the column 'id'", "file's own is used"):
        assert notice in caplog.text


def test_what_a_run_leaves_out_need_not_be_readable(tmp_path):
    (tmp_path / "a.parquet").write_bytes(b"PAR1")
    write(tmp_path, "b/old.parquet", other=[1])
    write(tmp_path, "b/" + LOGS["Delta Lake"])
    write(tmp_path, "k=%ff/a.parquet")
    write(tmp_path, "k=x/a.parquet")
    (tmp_path / "k=x").rename(tmp_path / "k=\udcff")
    write(tmp_path, "k=1/a.parquet")
    assert read(tmp_path, "k=1/a.parquet")[0] == [{"id": 1, "k": 1}]
    for name in ("k=%ff/a.parquet", "k=\udcff/a.parquet"):
        with pytest.raises(UsageError, match="Rename the folder"):
            read(tmp_path, name)


def test_folders_above_in_make_no_columns(tmp_path):
    write(tmp_path, "a=1/b=2/f.parquet")
    assert read(tmp_path / "a=1")[0] == pq.read_table(tmp_path / "a=1").to_pylist() == [{"id": 1, "b": 2}]


@pytest.fixture
def bucket():
    memory = fsspec.filesystem("memory")
    yield memory
    memory.rm("/lake", recursive=True)


def test_a_dataset_and_a_log_behind_a_url(tmp_path, bucket):
    pq.write_to_dataset(pa.table({"id": [1, 2], "k": ["a b/c", None]}), tmp_path, partition_cols=["k"])
    bucket.put(str(tmp_path), "/lake/t/data", recursive=True)
    assert read("memory://lake/t/data")[0] == pq.read_table(tmp_path).to_pylist()
    assert TransactionLogs(open_input("memory://lake/t/data")).table_of("") is None
    bucket.pipe("/lake/" + LOGS["Apache Iceberg"], b"{}")
    assert TransactionLogs(open_input("memory://lake/t/data")).table_of("").location == "memory://lake"


@pytest.mark.parametrize("kind", LOGS)
def test_a_log_is_found_from_above_from_within_and_through_a_link(kind, tmp_path):
    write(tmp_path, "t/" + LOGS[kind])
    write(tmp_path, "t/data/k=1/a.parquet")
    write(tmp_path, "plain/metadata/a.parquet")
    (tmp_path / "link").symlink_to("t/data/k=1")
    for start, folder in (("", "t/data/k=1"), ("t", ""), ("t/data/k=1", ""), ("link", "")):
        table = TransactionLogs(open_input(str(tmp_path / start))).table_of(folder)
        assert table.problem.startswith(f"{tmp_path}/t is a table in the {kind} format")
        assert ("--exclude" in table.advice) == (start == "")
    assert TransactionLogs(open_input(str(tmp_path))).table_of("plain/metadata") is None
