import bz2
import datetime
import errno
import gzip
import io
import lzma
import random
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardrun.errors import ItemError, UsageError
from shardrun.inputs.globs import Globs
from shardrun.inputs.tables import (
    TABLE_GLOBS,
    TableOptions,
    columnar,
    cutting,
    parquet,
    plan_table,
    read_piece,
    read_rows,
    records,
    streams,
)
from tests.inputs.tables.helper import Metered, error_of, plan, read

PACKERS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


def numbered(rows, width=5):
    return b"id,text\n" + b"".join(b'%d,"%s\nb"\n' % (number, b"a" * width) for number in range(rows))


def as_parquet(table, **options):
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_give_parsed_values_and_spare_the_neighbours_of_a_bad_one(encoding):
    first, bad, *rest = read('{"a": "é\u2028"}\r\n\r\n{"a": 1,}\n[1]\n"x"\nnull'.encode(encoding), "t.JSONL")
    assert [first, *rest] == [{"a": "é\u2028"}, [1], "x", None]
    assert "line 3: the row is not valid JSON" in error_of(bad)


@pytest.mark.parametrize("text", ['[{"a":1},{"a":2}]', '[\n{"a":1},\n{"a":2}\n]', '[{"a":1},\n{"a":2}]', '{\n"a":1\n}'])
def test_json_that_is_not_in_lines_is_refused(text):
    with pytest.raises(UsageError, match="jq -c"):
        plan(text, "t.jsonl")


@pytest.mark.parametrize("text", ['[["a",1],["b",2]]', "[1,2]", "[]"])
def test_a_json_file_of_one_array_is_not_one_row(text):
    with pytest.raises(UsageError, match="one JSON array"):
        plan(text, "t.json")
    assert len(read(text, "t.jsonl")) == 1


def test_plain_lines_keep_their_numbers_and_their_text():
    assert read('a, "b\r\n\r\n  c \nd', "t.txt") == ['a, "b', "", "  c ", "d"]
    assert plan("a\n", "t.txt").columns is None


def test_a_text_file_with_tabs_is_lines_until_told_otherwise(caplog):
    data = "a\tb\n1\tx\n".encode("utf-16")
    assert read(data, "t.txt") == ["a\tb", "1\tx"]
    assert "--delimiter tab" in caplog.text
    assert read(data, "t.txt", delimiter="\\t") == [{"a": "1", "b": "x"}]


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_text_reads_like_plain_text_and_is_refused_when_cut_off(suffix):
    data, pack, name = numbered(50), PACKERS[suffix], "t.csv" + suffix
    assert Globs(TABLE_GLOBS).match(name)
    assert read(pack(data[:99]) + pack(data[99:]), name, 7) == read(data, name, 7) == read(data)
    with pytest.raises(UsageError, match="damaged or cut off"):
        plan(pack(data)[:-9], name)


def test_a_large_compressed_file_is_cut_into_few_pieces_or_refused(monkeypatch):
    monkeypatch.setattr(cutting, "MAX_COMPRESSED_OFFSET", 100)
    data = gzip.compress(numbered(160))
    assert len(read(data, "t.csv.gz", 10)) == 160
    with pytest.raises(UsageError, match=r"gzip -dk.*raise --split"):
        plan(data, "t.csv.gz", 9)


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        ("t.csv", b'a,b\n1,x\n2,"open\n', b"3,y\n", "line 3: a quote is not closed within 1 MiB"),
        ("t.csv", b"a,b\n1,x\n2,", b"yyyy", "line 3: the row is larger than 1 MiB"),
        ("t.jsonl", b"[", b"1,2,", "line 1: the row is larger than 1 MiB.*\n.*jq"),
    ],
)
def test_a_row_past_the_limit_is_refused_without_reading_on(name, start, filler, message, monkeypatch):
    monkeypatch.setattr(records, "MAX_ROW_BYTES", 1 << 20)
    monkeypatch.setattr(streams, "BLOCK", 600_000)

    class Tracked(io.BytesIO):
        def read(self, size=-1):
            assert self.tell() < records.MAX_ROW_BYTES + streams.BLOCK
            return super().read(size)

    with pytest.raises(UsageError, match=message):
        plan_table(Tracked(start + filler * records.MAX_ROW_BYTES), name, 10, TableOptions())


def test_planning_is_one_pass_and_a_piece_costs_only_its_own_bytes():
    data = numbered(3000, 4000)
    planner, worker = Metered(data), Metered(data)
    table = plan_table(planner, "t.csv", 100, TableOptions())
    assert planner.fetched < len(data) + 200
    assert planner.reads < 20
    assert [row["id"] for _, row in read_piece(worker, "t.csv", table.only(20), 0)] == list(map(str, range(2000, 2100)))
    assert worker.fetched < len(data) / 29


def test_ten_times_the_rows_take_no_more_memory_to_plan(monkeypatch):
    monkeypatch.setattr(streams, "BLOCK", 1 << 14)
    plan(numbered(3))  # what is loaded once is not counted
    peaks = []
    for data in (numbered(250, 400), numbered(2500, 400)):
        tracemalloc.start()
        plan(data, rows=1000)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < peaks[0] * 1.3


@pytest.mark.parametrize("cut", [3, 14, 60])
def test_a_file_that_shrank_after_planning_is_noticed(cut):
    data = numbered(8)
    with pytest.raises(ItemError, match="has changed"):
        list(read_piece(io.BytesIO(data[:-cut]), "t.csv", plan(data, rows=4), 1))


def test_a_failing_disk_is_not_blamed_on_the_file():
    class Failing(io.BytesIO):
        def read(self, size=-1):
            raise OSError(errno.EIO, "Input/output error")

    with pytest.raises(OSError, match="Input/output"):
        list(read_piece(Failing(), "t.csv", plan(numbered(3)), 0))


@pytest.mark.parametrize("group", [3, 10, 1000])
def test_parquet_pieces_ignore_row_groups_and_may_be_read_in_any_order(group, monkeypatch):
    monkeypatch.setattr(parquet, "BATCH_BYTES", 200)
    monkeypatch.setattr(columnar, "KEEP_BYTES", 600)
    rows = [{"id": number, "tags": ["a"] * (number % 3), "note": None} for number in range(100)]
    data = as_parquet(pa.Table.from_pylist(rows), row_group_size=group)
    assert read(data, "t.parquet", 7) == read(data, "no-extension", 7) == rows
    table = plan(data, "t.parquet", 7)
    assert table.columns == ["id", "tags", "note"]
    for index in random.Random(group).choices(range(15), k=60):
        assert list(read_piece(io.BytesIO(data), "t.parquet", table, index)) == list(enumerate(rows))[7 * index :][:7]


def test_neighbouring_pieces_share_the_cost_of_a_row_group_but_files_share_nothing():
    data, other = (as_parquet(pa.table({"n": range(start, start + 50_000)})) for start in (0, 1))
    table, file = plan(data, "t.parquet", 1000), Metered(data)
    values = [row["n"] for index in range(50) for _, row in read_piece(file, "t.parquet", table, index)]
    assert values == list(range(50_000))
    assert file.fetched < 2 * len(data)
    assert next(read_piece(io.BytesIO(other), "t.parquet", plan(other, "t.parquet", 1000), 5)) == (5000, {"n": 5001})


def test_a_bad_parquet_value_spares_its_neighbours():
    text = pa.array([b"a", b"\xff", b"c"]).view(pa.string())
    times = pa.array([1001] * 3, pa.timestamp("ns"))
    first, bad, last = read(as_parquet(pa.table({"text": text, "at": times})), "t.parquet", 3)
    assert first == {"text": "a", "at": datetime.datetime(1970, 1, 1, microsecond=1)}
    assert "row 1" in error_of(bad)
    assert last["text"] == "c"


def test_nanoseconds_are_cut_at_any_depth():
    kind = pa.struct({"at": pa.list_(pa.timestamp("ns")), "took": pa.duration("ns"), "clock": pa.time64("ns")})
    data = as_parquet(pa.table({"x": pa.array([{"at": [1001], "took": 2001, "clock": 3001}], kind)}))
    at, took = datetime.datetime(1970, 1, 1, microsecond=1), datetime.timedelta(microseconds=2)
    assert read(data, "t.parquet") == [{"x": {"at": [at], "took": took, "clock": datetime.time(microsecond=3)}}]


def test_sparks_far_dates_arrive_at_any_depth_and_are_kept():
    dates = [datetime.datetime(9999, 12, 31, microsecond=7), datetime.datetime(1, 1, 1)]
    rows = [{"at": date, "inner": {"all": [date]}} for date in dates]
    data = as_parquet(pa.Table.from_pylist(rows), use_deprecated_int96_timestamps=True, store_schema=False)
    found = read_rows(io.BytesIO(data), "t.parquet", plan(data, "t.parquet"), 0, ["at"])
    assert [value for _, value in found] == [({"at": row["at"].isoformat()}, row) for row in rows]


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (pa.time64("us"), 25 * 3600 * 10**6),
        (pa.time64("ns"), -1),
        (pa.timestamp("ms"), 2**64 // 1000),
        (pa.timestamp("us"), 10**18),
        (pa.duration("s"), 86400 * 2**32),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_time_that_python_cannot_hold_is_its_rows_error(kind, value, is_nested):
    column = pa.array([0, value, 0]).view(kind)
    column = pa.ListArray.from_arrays([0, 1, 2, 3], column) if is_nested else column
    data = as_parquet(pa.table({"at": column}), use_deprecated_int96_timestamps=value == 10**18)
    first, bad, last = read(data, "t.parquet", 3)
    assert first == last == {"at": column[0].as_py()}
    assert "row 1: the value of 'at' cannot be read" in error_of(bad)


def test_two_parquet_columns_of_one_name_both_arrive(caplog):
    data = as_parquet(pa.table([[1], ["x"], [2.5]], names=["a", "b", "a"]))
    assert read(data, "t.parquet") == [{"a": 1, "b": "x", "a_3": 2.5}]
    assert caplog.messages == ["t.parquet has several columns named 'a'. One is read as 'a_3'."]


def test_a_repeated_key_in_json_lines_gets_a_notice(caplog):
    read('{"a": {"b": 1}, "b": [1, 1]}\n[1, 1]\n', "t.jsonl")
    assert not caplog.records
    assert read('{"a": 0}\n{"a": 1, "a": 2}\n', "t.jsonl") == [{"a": 0}, {"a": 2}]
    assert caplog.messages == ["t.jsonl, line 2 has several keys named 'a'. Only the last one is read."]


def test_parquet_that_is_empty_cut_off_or_without_pyarrow(monkeypatch):
    data = as_parquet(pa.table({"n": pa.array([], pa.int8())}))
    assert plan(data, "t.parquet").pieces == []
    with pytest.raises(UsageError, match="damaged or cut off"):
        plan(data[:-20], "t.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(UsageError, match=r"shardrun\[tables\]"):
        plan(data, "t.parquet")
