import gzip
import io
import pickle
import random
import sqlite3

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from shardrun.errors import ItemError, UsageError
from shardrun.inputs.tables import columnar, read_piece, read_rows
from tests.inputs.tables.helper import Metered, arrow_of, plan, read


@pytest.mark.parametrize("form", ["file", "stream"])
@pytest.mark.parametrize("seed", range(6))
def test_pieces_ignore_batches_and_may_be_read_in_any_order(form, seed):
    """A stream may replace a dictionary, or add to it, between any two batches."""
    chance, batches, words = random.Random(seed), [], ["a", "b"]
    for _ in range(30):
        if form == "stream" and chance.random() < 0.1:
            words = chance.choice([words[::-1], [*words, f"w{len(words)}"]])
        places = pa.array(chance.choices(range(len(words)), k=chance.choice([0, 1, 5, 20])), pa.int8())
        numbers = pa.array([chance.random() for _ in places], pa.float64())
        batches.append(pa.record_batch({"n": numbers, "word": pa.DictionaryArray.from_arrays(places, words)}))
    data = arrow_of(batches, form, compression=chance.choice([None, "lz4", "zstd"]), emit_dictionary_deltas=True)
    rows, table = [row for batch in batches for row in batch.to_pylist()], plan(data, "no name", 7)
    assert read(data, "t.arrow", 7) == rows
    for index in chance.sample(range(len(table.pieces)), len(table.pieces)):
        start = chance.randrange(table.pieces[index].rows)
        found = [row for _, (_, row) in read_rows(io.BytesIO(data), "t.arrow", table, index, (), start)]
        assert found == rows[7 * index + start : 7 * index + 7]


@pytest.mark.parametrize("form", ["file", "stream"])
def test_a_piece_costs_only_its_own_batches(form):
    data = arrow_of(pa.table({"text": ["x" * 1000] * 5000}).to_batches(100), form)
    table = plan(data, "t.arrow", 100)
    assert len(list(read_piece(file := Metered(data), "t.arrow", table, 40))) == 100
    assert file.fetched < len(data) / 40


def test_one_large_batch_is_read_once(monkeypatch):
    monkeypatch.setattr(columnar, "KEEP_BYTES", 100)
    data = arrow_of(pa.table({"n": range(5000)}))
    table, file = plan(data, "t.arrow", 100), Metered(data)
    assert [row["n"] for at in range(50) for _, row in read_piece(file, "t.arrow", table, at)] == list(range(5000))
    assert file.fetched < 1.1 * len(data)


def test_what_pandas_and_polars_write_is_read():
    rows = [{"text": "é" * 20, "kind": "b"}, {"text": None, "kind": "a"}]
    frame = pl.DataFrame(rows, {"text": pl.String, "kind": pl.Categorical})
    for write in (pd.DataFrame(rows).astype({"kind": "category"}).to_feather, frame.write_ipc, frame.write_ipc_stream):
        write(file := io.BytesIO())
        assert read(file.getvalue(), "t.feather", 1) == rows


@pytest.mark.parametrize("form", ["file", "stream"])
def test_damage_is_named(form):
    batches = pa.table({"text": ["some words"] * 100}).to_batches(10)
    data = arrow_of(batches, form)
    bad_offset = data.replace((30).to_bytes(4, "little"), (1 << 30).to_bytes(4, "little"))
    for damaged in (b"", b"id,text\n", data[:-50], bad_offset):
        with pytest.raises(UsageError, match=r"t.arrow is damaged or cut off"):
            plan(damaged, "t.arrow")
    with pytest.raises(ItemError, match=r"has changed|damaged"):
        list(read_piece(io.BytesIO(arrow_of(batches[:5], form)), "t.arrow", plan(data, "t.arrow", 10), 9))


def written(write, **options):
    write(file := io.BytesIO(), **options)
    return file.getvalue()


def database():
    with sqlite3.connect(":memory:") as connection:
        connection.execute("CREATE TABLE t (a)")
    return connection.serialize()


FRAME = pd.DataFrame({"a": [1]})


@pytest.mark.parametrize(
    ("name", "make", "called"),
    [
        ("t.db", database, "an SQLite database"),
        ("t.csv", database, "an SQLite database"),
        ("t.dta", lambda: written(FRAME.to_stata), "a Stata file"),
        ("t", lambda: written(FRAME.to_stata, version=118), "a Stata file"),
        ("t.orc", lambda: written(FRAME.to_orc), "an ORC file"),
        ("t.bin", lambda: written(pl.DataFrame({"a": [1]}).write_avro), "an Avro file"),
        ("t.p.gz", lambda: gzip.compress(pickle.dumps(FRAME)), "a Python pickle"),
        ("t.npz", lambda: written(np.savez, a=[1]), "a NumPy file"),
        ("t.parquet.gz", lambda: gzip.compress(written(FRAME.to_parquet)), "a compressed Parquet file"),
        ("t.data", lambda: gzip.compress(b"X\n\0\0\0\3"), "an R data file"),
        ("t.sav", lambda: b"$FL2@(#) IBM SPSS", "an SPSS file"),
        ("t.sas7bdat", lambda: bytes(12) + b"\xc2\xea\x81\x60", "a SAS file"),
        ("t.nc", lambda: b"\x89HDF\r\n\x1a\n", "an HDF5 file"),
        ("t.numbers", lambda: b"PK\3\4\x14\0", "an Apple Numbers document"),
    ],
)
def test_another_binary_table_is_refused_by_its_own_name(name, make, called):
    with pytest.raises(UsageError, match=f"{name} is {called}") as refusal:
        plan(make(), name)
    assert "encoding" not in str(refusal.value)


def test_text_is_read_whatever_it_is_called():
    assert read("ORC\nELF\n", "t.dta") == ["ORC", "ELF"]
