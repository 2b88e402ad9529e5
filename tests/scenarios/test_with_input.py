"""`collect --with-input`, and workbooks and Arrow files as a job's tables."""

import csv
import datetime
import json
import os
import random
import shutil
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardrun
from shardrun.errors import UsageError
from shardrun.inputs.tables import TableOptions, plan_table
from shardrun.job.ops.input_rows import _Rows
from tests.inputs.tables.helper import Metered, arrow_of, workbook_of
from tests.lab import numbered, until

LENGTH = """
def work(row):
    note(row["text"])
    if row["text"] == "bad":
        raise ValueError("no good")
    return len(row["text"])
"""
RANKED = """
def work(row):
    return [{"label": word, "score": len(word)} for word in row["text"].split()]
"""
OWN = ["item", "row", "result", "error"]


def rich_table():
    stamps = [1_700_000_000_123_456_789, None, 0]
    sizes = pa.DictionaryArray.from_arrays(pa.array([2, None, 0], pa.int8()), ["S", "M", "L"], ordered=True)
    nested = pa.list_(pa.struct({"at": pa.timestamp("ms", "UTC"), "price": pa.decimal128(5, 2)}))
    return pa.table(
        {
            "when": pa.array(stamps, pa.timestamp("ns", "Asia/Kolkata")),
            "text": pa.array(["one", "bad", "three"], pa.large_string()),
            "price": pa.array([Decimal("1.10"), None, Decimal("-0.01")], pa.decimal128(9, 2)),
            "size": sizes,
            "nested": pa.array([[{"at": 5, "price": Decimal("2.50")}, None], [], None], nested),
            "tags": pa.array([[("a", 1)], None, []], pa.map_(pa.string(), pa.int16())),
            "large": pa.array([2**64 - 1, None, 0], pa.uint64()),
            "real": pa.array([float("inf"), None, 0.1], pa.float32()),
            "bytes": [b"\xff\0", None, b""],
            "day": [datetime.date(2024, 2, 29), None, datetime.date(1, 1, 1)],
            "no_numbers": pa.nulls(3, pa.int32()),
            "nothing": pa.nulls(3),
        }
    )


def to_parquet(lab, *options):
    lab.command("collect", lab.out, "all.parquet", "--with-input", *options)
    return pq.read_table(lab.path / "all.parquet")


def refusal(lab, *options):
    error = lab.command("collect", lab.out, "all.jsonl", *options, code=2).error
    assert not (lab.path / "all.jsonl").exists()
    return error


@pytest.mark.parametrize("form", ["parquet", "file", "stream"])
def test_every_column_comes_back_with_its_type(lab, form):
    table, name = rich_table(), "t.parquet" if form == "parquet" else "t.arrow"
    lab.inputs({name: arrow_of(table, form)})
    if form == "parquet":
        pq.write_table(table, lab.inp / name)
    lab.handler(LENGTH)
    lab.run("--split", 2, "--keep", "SIZE", "--keep", "when", code=1)
    found = to_parquet(lab)
    assert found.column_names == [*table.column_names, *OWN]
    pq.write_table(table, lab.path / "direct.parquet")  # an older pyarrow reads every category's index as int32
    assert found.select(table.column_names).equals(pq.read_table(lab.path / "direct.parquet"))
    assert found.select(table.column_names).cast(table.schema).equals(table) and found["size"].type.ordered
    assert found["result"].to_pylist() == [3, None, 5]

    first = next(shardrun.results(lab.out, with_input=True, prefix="m."))
    assert list(first) == [*table.column_names, "m.item", "m.row", "m.result"]
    assert (first["price"], first["bytes"], first["m.result"]) == (Decimal("1.10"), b"\xff\0", 3)
    assert first["when"].isoformat() == "2023-11-15T03:43:20.123456+05:30"
    first, failed, _ = lab.collected("--with-input")
    assert (first["when"], first["price"]) == ("2023-11-15T03:43:20.123456789+05:30", "1.10")
    assert failed["text"] == "bad" and "no good" in failed["error"]


def test_pandas_and_polars_get_their_own_frames_back(lab):
    frame = pd.DataFrame({"text": ["a", "bb"], "count": pd.array([1, None], "Int64")}, pd.Index([7, 3], name="key"))
    frame["grade"] = pd.Categorical(["word 9", "word 2"], [f"word {n}" for n in range(3000)][::-1], ordered=True)
    lab.inp.mkdir()
    frame.to_feather(lab.inp / "t.feather")
    lab.handler(LENGTH)
    lab.run("--split", 1)
    pd.testing.assert_frame_equal(to_parquet(lab).to_pandas().drop(columns=OWN), frame)

    shutil.rmtree(lab.out)
    frame = pl.DataFrame({"text": ["a", "bb"], "size": ["L", "S"]}, {"text": pl.String, "size": pl.Enum(["S", "L"])})
    frame.write_ipc(lab.inp / "t.feather")
    lab.run("--split", 1, "--keep", "size", "--suffix", ".parquet")
    found = to_parquet(lab)
    assert found.drop_columns(OWN).to_pylist() == frame.to_dicts()
    assert found["size"].chunks[0].dictionary.to_pylist() == ["S", "L"]


@pytest.mark.parametrize("labels", [[0, 1], pd.MultiIndex.from_tuples([("a", "x"), ("a", "y")])])
def test_pandas_reads_the_file_if_its_columns_had_names_that_are_no_text(lab, labels):
    lab.inp.mkdir()
    pd.DataFrame([["one", 2]], columns=labels).to_parquet(lab.inp / "t.parquet")
    lab.handler("def work(row):\n    return len(row)")
    lab.run("--split", 1)
    assert to_parquet(lab).to_pandas().iloc[0].tolist()[:-1] == ["one", 2, "t.parquet", 0, 2]


def test_a_sample_has_its_own_rows_and_not_the_index_of_others(lab):
    lab.inp.mkdir()
    pd.DataFrame({"text": [f"a{at} b{at}" for at in range(20)]}, range(100, 120)).to_parquet(lab.inp / "t.parquet")
    lab.handler(RANKED)
    lab.run("--split", 7, "--sample", 10)
    found = to_parquet(lab, "--partial", "--flat").to_pandas()  # two labels for each make as many rows as the input
    assert all(row.label in row.text.split() for row in found.itertuples()) and list(found.index) == list(range(20))
    lab.run("--split", 7)
    assert list(to_parquet(lab).to_pandas().index) == list(range(100, 120))


def test_a_saved_datasets_own_notes_are_not_said_to_be_left_out(lab):
    datasets = pytest.importorskip("datasets")

    datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": ["a"]})).save_to_disk(lab.inp)
    lab.inputs({"other/state.json": "{}"})
    lab.handler(LENGTH)
    assert "left out 1 file (1 .json)" in lab.run("--split", 1).stderr


def test_categories_that_differ_between_batches_and_tables_are_all_kept(lab):
    def coded(words):
        return pa.record_batch({"text": pa.DictionaryArray.from_arrays(pa.array([0], pa.int8()), words)})

    words = [f"word {at}" for at in range(300)]
    lab.inputs({"a.arrow": arrow_of([coded(words[:100]), coded(words[100:200])], "stream")})
    lab.inputs({"b.arrow": arrow_of([coded(words[200:])])})
    lab.handler(LENGTH)
    lab.run("--split", 1)
    found = to_parquet(lab)["text"].chunks[0]
    assert (found.to_pylist(), found.dictionary.to_pylist()) == (words[::100], words)


def test_types_that_parquet_lacks_keep_their_values(lab):
    days = pa.array([datetime.datetime(2024, 1, 1)] * 2).dictionary_encode()
    either = pa.UnionArray.from_sparse(pa.array([0, 1], pa.int8()), [pa.array([1, 2]), pa.array(["a", "b"])])
    lab.inputs({"t.arrow": arrow_of(pa.table({"text": ["a", "b"], "day": days, "either": either}))})
    lab.handler(LENGTH)
    lab.run("--split", 1, "--keep", "day", "--keep", "either", "--suffix", ".parquet")
    found = to_parquet(lab).to_pydict()
    assert (found["day"], found["either"]) == (days.to_pylist(), ["1", '"b"'])


def test_a_workbook_is_run_edited_reported_and_given_back(lab):
    day, long = datetime.datetime(2024, 1, 2), datetime.timedelta(hours=30)
    names = ["text", "zip", "n", "real", "when", "long", "ok", "none"]
    rows = [["one", "007", 1, 2, day, long, True, None], ["two", "010", "#N/A", 2.5, day.replace(hour=3), *[None] * 3]]
    lab.inputs({"t.xlsx": workbook_of([["A title"], [], names, *rows]), "~$t.xlsx": b"\5owner"})
    lab.handler(LENGTH)
    lab.run("--split", 1, "--keep", "when", "--sheet", "sheet")
    rows.insert(0, ["zero", *[None] * 7])
    lab.inputs({"t.xlsx": workbook_of([names, *rows])})
    assert "t.xlsx has changed" in refusal(lab, "--with-input")
    lab.run("--split", 1, "--keep", "when", "--sheet", "sheet")
    assert sorted(lab.notes()) == ["one", "two", "zero"]
    found, rows[2][2] = to_parquet(lab), None
    assert [list(row.values())[:-1] for row in found.to_pylist()] == [
        [*row, "t.xlsx", at, len(row[0])] for at, row in enumerate(rows)
    ]
    types = ["string", "string", "int64", "double", "timestamp[us]", "duration[us]", "bool", "null"]
    assert list(map(str, found.schema.types[:8])) == types
    lab.command("report", lab.out, "report.html")
    assert "007" in (lab.path / "report.html").read_text()
    assert "--sheet sheet" in lab.run("--split", 1, "--keep", "when", code=2).error


def test_csv_cells_stay_text_in_every_format_and_a_bad_row_keeps_its_place(lab):
    lab.inputs({"t.csv": "result,text,error,none\n007,one,x,\ntoo few\n1.0,three,,\n"})
    lab.handler(LENGTH)
    lab.run("--split", 2, code=1)
    assert "--prefix" in refusal(lab, "--with-input")
    found = to_parquet(lab, "--prefix", "new ")
    names = ["result", "text", "error", "none", *(f"new {name}" for name in OWN)]
    assert found.column_names == names and set(found.schema.types[:4]) == {pa.string()}
    assert (found["result"].to_pylist(), found["new result"].to_pylist()) == (["007", None, "1.0"], [3, None, 5])
    said = lab.command("collect", lab.out, "all.csv", "--with-input", "--prefix", "new ").stderr
    header, first, bad, _ = csv.reader((lab.path / "all.csv").read_text("utf-8-sig").splitlines())
    assert (header, first) == (names, ["007", "one", "x", "", "t.csv", "0", "3", ""])
    assert bad[:7] == [*[""] * 4, "t.csv", "1", ""] and 'see "new error"' in said


def test_json_lines_have_every_key_and_flat_rows_repeat_their_input(lab):
    rows = [{"text": "a ccc bb", "meta": {"n": [1]}, "none": None}, {"text": "", "label": 2**60}, {"text": "d"}]
    lab.inputs({"t.jsonl": "".join(json.dumps(row) + "\n" for row in rows)})
    lab.handler(RANKED)
    lab.run("--split", 2, "--keep", "label")
    assert "a column 'label'" in refusal(lab, "--with-input", "--flat")
    found = to_parquet(lab, "--flat", "--top", 2, "--prefix", "p_")
    assert found.column_names[:8] == ["text", "meta", "none", "label", "p_item", "p_row", "p_rank", "p_label"]
    nulls = dict.fromkeys(["meta", "none", "label"])
    assert found.select(range(4)).to_pylist() == [nulls | rows[at] for at in (0, 0, 1, 2)]
    assert found["p_label"].to_pylist() == ["ccc", "bb", None, "d"]


def test_several_tables_give_all_their_columns(lab):
    lab.inputs({"a.txt": "plain\n", "b.csv": "id,text\n7,csv\n", "year=2024/c.parquet": ""})
    pq.write_table(pa.table({"text": ["parquet"], "n": pa.array([1], pa.int8())}), lab.inp / "year=2024/c.parquet")
    lab.inputs({"year=2025/d.arrow": arrow_of(pa.table({"text": ["arrow"], "n": [300]}))})
    lab.handler("def work(row):\n    return row if isinstance(row, str) else row['text']")
    lab.run("--split", 5)
    found = to_parquet(lab)
    assert found["text"] == found["result"] and found.schema.field("year").type == pa.int32()
    assert found.select([1, 2, 3]).to_pydict() == {
        "id": [None, "7", None, None], "n": [None, None, 1, 300], "year": [None, None, 2024, 2025],
    }  # fmt: skip


def test_each_part_of_a_rows_file_has_the_row(lab):
    lab.inputs({"t.csv": "path,id\na.md,1\nnone.md,2\nb.md,3\n", "a.md": "x y", "none.md": "", "b.md": "z"})
    lab.handler("""
        def cut(item):
            return (({"word": {"at": at}}, word.encode()) for at, word in enumerate(item.read_bytes().decode().split()))
        def work(path):
            return path.read_text()
    """)
    lab.run("--split", 2, "--from", "path", "--cut", "handler.py:cut", "--keep", "id")
    found = [(each["id"], each["word.at"], each["result"]) for each in lab.collected("--with-input", "--flat")]
    assert found == [("1", 0, "x"), ("1", 1, "y"), ("2", None, None), ("3", 0, "z")]


def test_partial_gives_the_scattered_rows_of_a_checkpoint(lab):
    lab.inputs({"t.csv": numbered(30)})
    lab.handler("""
        import asyncio
        async def work(row):
            await asyncio.sleep(600 * (int(row["id"]) % 7 != 3))
            return row["text"]
    """)
    lab.start_checkpointing("--split", 30, "--concurrency", 30)
    until(lab.checkpoints)
    until(lambda: len(list(shardrun.results(lab.out, partial=True))) == 4)
    found = [(each["id"], each["result"]) for each in lab.collected("--with-input", "--partial")]
    assert found == [(str(at), f"word {at}") for at in (3, 10, 17, 24)]


def test_rows_are_found_in_any_order_and_rising_ones_in_one_pass():
    data, chance = numbered(500).encode(), random.Random(0)
    table = plan_table(Metered(data), "t.csv", 64, TableOptions())
    rows, wanted = _Rows(file := Metered(data), "t.csv", table, as_json=True), chance.choices(range(500), k=200)
    assert [int(rows.cells(at)["id"]) for at in sorted(wanted)] == sorted(wanted)
    assert file.fetched < 1.1 * len(data)
    assert [int(rows.cells(at)["id"]) for at in wanted] == wanted


def test_no_row_is_put_beside_the_result_of_another(lab):
    lab.inputs({"t.csv": "text\na\nbb\n"})
    lab.handler(LENGTH)
    lab.run("--split", 1)
    file, pairs = lab.inp / "t.csv", lambda: [(one["text"], one["result"]) for one in lab.collected("--with-input")]
    old, old_keys = (lab.out / "t.csv/part-00000.jsonl").read_bytes(), lab.path / "keys"
    shutil.copytree(lab.out / ".shardrun/keys", old_keys)

    records, times = shardrun.results(lab.out, with_input=True), file.stat()
    file.write_text("text\nbb\na\n")
    os.utime(file, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(UsageError, match="has changed"):
        next(records)
    assert "t.csv has changed since the job ran" in refusal(lab, "--with-input")
    file.rename(lab.inp / "moved.dat")
    assert "no longer in" in refusal(lab, "--with-input")

    file.write_text("text\na\nbb\nappended\n")
    assert pairs() == [("a", 1), ("bb", 2)]
    file.write_text("text\nbb\na\n")
    lab.run("--split", 1)
    assert pairs() == [("bb", 2), ("a", 1)]

    # A worker that was frozen while the table was planned again publishes its piece late.
    (lab.path / "all.jsonl").unlink()
    (lab.out / "t.csv/part-00000.jsonl").write_bytes(old)
    for folder in ("keys", "aside"):
        shutil.rmtree(lab.out / ".shardrun" / folder, ignore_errors=True)
    shutil.copytree(old_keys, lab.out / ".shardrun/keys")
    assert "was made before t.csv changed" in refusal(lab, "--with-input", "--partial")


def test_options_that_make_no_sense_are_refused(lab):
    lab.inputs(1)
    lab.handler()
    lab.run()
    assert "rows of a table" in refusal(lab, "--with-input")
    assert "needs --with-input" in refusal(lab, "--prefix", "a")
    assert "--with-input does not go with --openai" in refusal(lab, "--with-input", "--openai")
