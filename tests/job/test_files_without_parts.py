"""A row or a file in which a cutter finds no part has one record of nulls, and a part's dicts are spread."""

import csv
import json
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardrun
from shardrun.formats.flat import flatten
from shardrun.job.protocol import layout
from tests.runner.threads import run  # noqa: F401

FILES = {"a.txt": "", "b.txt": "1 2", "c.txt": "", "d.txt": "", "e.txt": "3", "f.txt": ""}
PARTS = [("a.txt", None), ("b.txt", 0), ("b.txt", 1), ("c.txt", None), ("d.txt", None), ("e.txt", 0), ("f.txt", None)]


class Boxes(shardrun.PartsHandler):
    include = ("*.txt",)

    def parts(self, item):
        return (({"box": {"xmin": int(word)}}, word) for word in item.read_bytes().decode().split())

    def load(self, part):
        return int(shardrun.read_text(part))

    def predict(self, batch):
        return [[{"label": "fox", "score": 0.5}] for _ in batch]


class Vectors(Boxes):
    suffix = ".parquet"

    def predict(self, batch):
        return [np.ones(2, "f4") for _ in batch]


def parts_of(lab, *names):
    return [tuple(record[name] for name in (*names, "part")) for record in shardrun.results(lab.out)]


def forget_notes(lab):
    """Make OUT as an earlier release left it."""
    notes = list((lab.out / layout.SIZES).glob("*-wholes"))
    assert notes
    for note in notes:
        note.unlink()


@pytest.mark.parametrize("handler", [Boxes, Vectors])
@pytest.mark.parametrize("options", [{}, {"pack": 2}, {"pack": 9}])
def test_each_file_has_a_record_in_its_place_and_is_not_counted_as_a_part(lab, run, handler, options):
    lab.inputs(FILES)
    run(handler, **options)
    assert parts_of(lab, "item") == PARTS
    assert next(shardrun.results(lab.out)) == {"item": "a.txt", "part": None, "result": None}
    assert shardrun.status(lab.out)["rows"] == {"total": 3, "done": 3, "failed": 0}


def test_every_format_has_the_record_with_flat_or_without(lab, run):
    lab.inputs(FILES)
    run(Boxes)
    empty, full, *_ = lab.collected("--flat")
    assert full == {"item": "b.txt", "part": 0, "box.xmin": 1, "rank": 1, "label": "fox", "score": 0.5}
    assert empty == dict.fromkeys(full) | {"item": "a.txt"}
    for options, columns in (((), ["box", "result"]), (("--flat",), ["box.xmin", "rank", "label", "score"])):
        for name in ("t.csv", "t.parquet"):
            lab.command("collect", lab.out, name, *options)
        rows = pq.read_table(lab.path / "t.parquet").to_pylist()
        assert rows[0] == dict.fromkeys(["part", *columns, "error"]) | {"item": "a.txt"}
        with (lab.path / "t.csv").open(encoding="utf-8-sig") as file:
            assert [(row["item"], json.loads(row["part"] or "null")) for row in csv.DictReader(file)] == PARTS


def test_an_archives_files_have_records_even_if_their_names_repeat(lab, run):
    lab.inputs(FILES)
    with tarfile.open(lab.path / "all.tar", "w") as archive:
        for name, source in (("a", "a"), ("b", "b"), ("b", "c"), ("e", "e")):
            archive.add(lab.inp / f"{source}.txt", f"{name}.txt")
    run(Boxes, lab.path / "all.tar", pack=9)
    found = [(each["item"][8:], each.get("name_copy"), each["part"]) for each in shardrun.results(lab.out)]
    assert found == [
        ("a.txt", None, None),
        ("b.txt", None, 0),
        ("b.txt", None, 1),
        ("b.txt", 2, None),
        ("e.txt", None, 0),
    ]
    forget_notes(lab)
    assert parts_of(lab) == [(0,), (1,), (0,)]


def test_a_row_keeps_its_columns_and_their_types_also_after_the_table_is_edited(lab, run):
    def run_on(names, first):
        ids = pa.array([{"n": first + at} for at in range(len(names))], pa.struct({"n": pa.int8()}))
        pq.write_table(pa.table({"id": ids, "file": names}), lab.inp / "t.parquet")
        run(Boxes, lab.inp / "t.parquet", split=2, from_="file", keep="id")

    lab.inputs(FILES)
    run_on(["a.txt", "e.txt", "c.txt"], 10)
    assert parts_of(lab, "row", "id") == [(0, {"n": 10}, None), (1, {"n": 11}, 0), (2, {"n": 12}, None)]
    run_on(["e.txt", "a.txt"], 20)
    lab.command("collect", "--flat", lab.out, "t.parquet")
    table = pq.read_table(lab.path / "t.parquet")
    assert table.select(["id", "box.xmin"]).to_pydict() == {"id": [{"n": 20}, {"n": 21}], "box.xmin": [3, None]}
    assert table["id"].type == pa.struct({"n": pa.int8()})
    forget_notes(lab)
    assert parts_of(lab, "row", "id") == [(0, {"n": 20}, 0), (1, None, None)]


def test_a_file_that_failed_has_no_second_record_and_is_empty_once_mended(lab, run):
    lab.inputs({"a.txt": "x", "b.txt": "1", "c.txt": ""})
    run(Boxes, pack=9)
    assert [("error" in each, each.get("part")) for each in shardrun.results(lab.out)] == [(1, None), (0, 0), (0, None)]
    lab.inputs({"a.txt": ""})
    lab.command("retry", lab.out)
    run(Boxes, pack=9)
    assert [each["result"] is None for each in shardrun.results(lab.out)] == [True, False, True]


def test_a_parts_fields_keep_their_names_and_are_spread_in_errors_too():
    records = [
        {"item": "a", "box": {"xmin": 1}, "result": {"box": {"xmin": 2}}},
        {"item": "b", "box": {"xmin": 3}, "error": "bad"},
        {"item": "c", "box": None, "error": "unread"},
    ]
    assert list(flatten(records, kept=())) == [
        {"item": "a", "box.xmin": 1, "result.box.xmin": 2},
        {"item": "b", "box.xmin": 3, "error": "bad"},
        {"item": "c", "error": "unread"},
    ]
