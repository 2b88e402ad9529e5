import csv
import io
import json
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardrun.errors import ItemError, UsageError
from shardrun.formats import export
from shardrun.formats.encode import encode
from shardrun.formats.export import can_decode, decode_output, write_records

SUFFIXES = [".jsonl", ".csv", ".parquet"]


def load(path):
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


@pytest.fixture
def small_groups(monkeypatch):
    monkeypatch.setattr(export, "_GROUP_BYTES", 20_000)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_key_or_type_that_appears_late_is_not_lost(tmp_path, suffix, small_groups):
    records = [{"item": str(number), "result": number} for number in range(2000)]
    records += [{"item": "late", "row": 1, "id": "x", "result": {"a": [1]}}, {"item": "\udcff", "error": "bad"}]
    assert write_records(iter(records), tmp_path / f"all{suffix}") == 2002
    *first, late, failed = load(tmp_path / f"all{suffix}")
    parse = (lambda value: value) if suffix == ".jsonl" else json.loads
    assert [parse(record["result"]) for record in first] == list(range(2000))
    assert (late["id"], parse(late["result"]), failed["error"]) == ("x", {"a": [1]}, "bad")
    assert failed["item"] == ("\udcff" if suffix == ".jsonl" else "\\udcff")
    assert [path.name for path in tmp_path.iterdir()] == [f"all{suffix}"]


def test_embeddings_are_a_list_column_even_after_many_errors(tmp_path, small_groups):
    records = [{"item": "a", "error": "bad"}] * 1000 + [{"item": "b", "result": np.ones(n, "f4")} for n in (2, 3)]
    write_records(records, tmp_path / "all.parquet")
    table = pq.read_table(tmp_path / "all.parquet")
    assert table.column_names == ["item", "result", "error"]
    assert table["result"].type == pa.list_(pa.float32())
    assert table["result"].to_pylist()[999:] == [None, [1, 1], [1, 1, 1]]


def test_dicts_become_structs_and_only_the_field_that_varies_becomes_json(tmp_path, caplog):
    results = [{"n": 1, "odd": 1, "boxes": []}, {"n": 0.5, "odd": "a", "boxes": [{"x": 1}], "late": True}]
    write_records(({"item": "a", "result": result} for result in results), tmp_path / "all.parquet")
    assert [record["result"] for record in load(tmp_path / "all.parquet")] == [
        {"n": 1, "odd": "1", "boxes": [], "late": None},
        {"n": 0.5, "odd": '"a"', "boxes": [{"x": 1}], "late": True},
    ]
    assert "JSON text" in caplog.text


def test_keys_that_are_data_do_not_become_thousands_of_fields(tmp_path):
    write_records(({"item": "a", "result": {f"word{n}": n}} for n in range(1000)), tmp_path / "all.parquet")
    assert json.loads(load(tmp_path / "all.parquet")[-1]["result"]) == {"word999": 999}


def test_a_spreadsheet_sees_text_as_text_and_numbers_as_numbers(tmp_path):
    cells = [("=1+1", "'=1+1"), ("-1+2", "'-1+2"), ("@x", "'@x"), (" =1", "' =1"), ("-1.5e3", "-1.5e3"), (-2, "-2")]
    cells += [('é, "b"\r\nc', 'é, "b"\r\nc'), (np.float32(-0.5), "-0.5"), (np.arange(2), "[0, 1]"), (True, "true")]
    write_records(({"item": value, "=id": None, "result": value} for value, _ in cells), tmp_path / "all.csv")
    assert (tmp_path / "all.csv").read_bytes().startswith(b"\xef\xbb\xbfitem,'=id,result,error\r\n")
    assert load(tmp_path / "all.csv") == [{"item": cell, "'=id": "", "result": cell, "error": ""} for _, cell in cells]


def test_one_notice_counts_the_cells_that_were_guarded_and_names_their_columns(tmp_path, caplog):
    records = [{"item": "a", "id": "@anna", "result": "- one"}, {"item": "b", "id": "+49 30", "result": -1}]
    write_records([{"item": "a", "id": "-1", "result": -1e-9}], tmp_path / "plain.csv")
    write_records(records, tmp_path / "exact.jsonl")
    assert caplog.messages == []
    write_records(records, tmp_path / "all.csv")
    (notice,) = caplog.messages
    assert notice.startswith("3 cells in 'id', 'result' got a leading apostrophe") and ".jsonl" in notice


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path, suffix):
    def records():
        yield {"item": "a", "result": 1}
        raise KeyboardInterrupt

    path = tmp_path / f"all{suffix}"
    assert write_records([], path) == 0
    with pytest.raises(KeyboardInterrupt):
        write_records(records(), path)
    assert list(tmp_path.iterdir()) == [path]
    assert load(path) == []


@pytest.mark.parametrize("name", ["all.xlsx", "folder.csv", "file/all.csv"])
def test_a_bad_name_is_refused_before_any_record_is_read(tmp_path, name):
    (tmp_path / "folder.csv").mkdir()
    (tmp_path / "file").touch()
    records = iter([{"item": "a", "result": 1}])
    with pytest.raises(UsageError):
        write_records(records, tmp_path / name)
    assert len(list(records)) == 1


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_memory_does_not_grow_with_the_records(tmp_path, suffix, small_groups):
    write_records([{"item": "a", "result": "b"}], tmp_path / f"imports{suffix}")
    tracemalloc.start()
    write_records(({"item": "a", "result": str(n) * 2000} for n in range(1000, 1400)), tmp_path / f"all{suffix}")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1_000_000  # of 3.2 MB written


def test_outputs_decode_to_what_was_encoded():
    array = np.ones((2, 1), "f2")
    assert decode_output(encode({"a": [1]}, ".json"), ".pred.JSON") == {"a": [1]}
    assert decode_output(encode("é\r\n\udcff", ".txt"), ".txt") == "é\r\n\udcff"
    np.testing.assert_array_equal(decode_output(encode(array, ".npy"), ".npy"), array, strict=True)
    np.testing.assert_array_equal(decode_output(encode({"x": array}, ".npz"), ".npz")["x"], array, strict=True)
    assert can_decode("_mask.npz")
    assert not can_decode(".png")


def test_pickles_and_damaged_outputs_are_item_errors():
    single, several = io.BytesIO(), io.BytesIO()
    np.save(single, np.array([{}]))
    np.savez(several, a=np.array([{}]))
    damaged = [(b"", suffix) for suffix in (".json", ".npy", ".npz", ".png")]
    for data, suffix in [(single.getvalue(), ".npy"), (several.getvalue(), ".npz"), *damaged]:
        with pytest.raises(ItemError):
            decode_output(data, suffix)
