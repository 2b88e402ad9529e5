import io
from itertools import product

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

from shardrun.errors import ItemError
from shardrun.formats.piece_file import read_piece_file, write_piece


def round_trip(lines, suffix=".parquet"):
    return list(read_piece_file(io.BytesIO(write_piece(lines, suffix)), suffix))


def results_of(values):
    return [line["result"] for line in round_trip([{"row": row, "result": value} for row, value in enumerate(values)])]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_lines_come_back_as_written(suffix):
    lines = [
        {"item": "\udcff.jpg", "id": "08", "result": {"label": "é\n\u2028", "scores": [0.5]}},
        {"item": "\\udcff.jpg", "id": None, "error": "bad \udcff"},
        {"item": "c", "id": "", "result": None},
    ]
    assert round_trip(lines, suffix) == lines
    assert round_trip([], suffix) == []


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        *product(["float16", "float32", "float64", "uint8", "int64", "uint64", "bool", ">f4"], [(2, 3)]),
        *product(["float16", "bool"], [(3,), (2, 1, 3), (0,), (2, 0)]),
    ],
)
def test_arrays_keep_their_dtype_and_shape(dtype, shape):
    array = np.arange(np.prod(shape)).reshape(shape).astype(dtype).T
    lines = [{"row": 0, "error": "x"}, {"row": 1, "result": array}, {"row": 2, "result": array[:1]}]
    schema = pq.read_schema(io.BytesIO(write_piece(lines, ".parquet")))
    kind = schema.field("result").type
    for _ in shape:
        kind = kind.value_type
    assert (kind, schema.field("error").type) == (pa.from_numpy_dtype(array.dtype.name), pa.string())
    error, whole, part = round_trip(lines)
    assert error == lines[0]
    assert (whole["result"].dtype.name, whole["result"].ndim) == (array.dtype.name, len(shape))
    assert (whole["result"].tolist(), part["result"].tolist()) == (array.tolist(), array[:1].tolist())


@pytest.mark.parametrize("at_once", [1, 50, 10**6])
def test_arrays_of_many_sizes_come_back_however_the_rows_are_grouped(monkeypatch, at_once):
    monkeypatch.setattr("shardrun.formats.piece_file._AT_ONCE", at_once)
    shapes = [(2, 3, 4), (0, 0, 0), (1, 1, 1), (3, 0, 0), (2, 2, 0), (5, 1, 2)]
    arrays = [np.arange(np.prod(shape), dtype="u1").reshape(shape) for shape in shapes]
    values = [{"one": array, "some": [array] * at} if at != 3 else None for at, array in enumerate(arrays * 2)]
    assert repr(results_of(values)) == repr(values)
    lines = [{"row": row, "result": array} for row, array in enumerate(arrays)]
    column = pq.read_table(io.BytesIO(write_piece(lines, ".parquet")))["result"]
    assert column.to_pylist() == [array.tolist() for array in arrays]


def test_tensors_are_arrays_too():
    import torch

    (result,) = results_of([{"a": torch.ones(2, requires_grad=True), "b": torch.ones(1, 2, dtype=torch.bfloat16)}])
    assert [(array.dtype, array.tolist()) for array in result.values()] == [("f4", [1, 1]), ("f4", [[1, 1]])]


@pytest.mark.parametrize(
    "values",
    [[1, "1", None, [1]], [2**53 + 1, 0.5], [2**70], [True, 2], [{}, {}], [[], [[1]], None], [{"a": 1}, {"a": "x"}]],
)
def test_results_of_mixed_types_are_not_altered(values):
    assert repr(results_of(values)) == repr(values)


def test_arrays_of_mixed_kinds_keep_their_values():
    for values in ([np.ones(1, "f2"), np.array([0.1])], [np.ones(2), np.ones((1, 2))], [np.ones(1, "u1"), [0.5]]):
        assert [np.asarray(found).tolist() for found in results_of(values)] == [np.array(v).tolist() for v in values]


@pytest.mark.parametrize(
    ("result", "failed", "is_told"),
    [(np.ones(2, "f4"), 0, False), (np.ones((1, 2), "i2"), 1, False), ({"a": np.ones((1, 2))}, 0, True)],
)
def test_pieces_read_as_one_dataset_although_one_holds_only_errors(tmp_path, result, failed, is_told):
    good = {"id": 7, "result": result}
    for row in range(3):
        line = {"row": row} | ({"id": None, "error": "bad"} if row == failed else good)
        (tmp_path / f"part-{row}.parquet").write_bytes(write_piece([line], ".parquet", good if is_told else None))
    table = pyarrow.dataset.dataset(tmp_path).to_table()
    alone = pq.read_table(tmp_path / "part-2.parquet")["result"]
    assert table["result"].type == alone.type
    assert table["result"].to_pylist() == [None if row == failed else alone[0].as_py() for row in range(3)]
    assert table["error"].to_pylist() == ["bad" if row == failed else None for row in range(3)]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_cut_off_piece_and_an_unstorable_result_are_item_errors(suffix):
    with pytest.raises(ItemError, match="damaged"):
        list(read_piece_file(io.BytesIO(write_piece([{"row": 0, "result": 1}], suffix)[:-4]), suffix))
    with pytest.raises(ItemError, match="Cannot write"):
        write_piece([{"row": 0, "result": object()}], suffix)


def test_a_column_of_empty_dicts_is_not_taken_for_one_without_values():
    lines = [{"row": 1, "meta": {}, "result": {}}]
    data = write_piece(lines, ".parquet", {"row": 0, "meta": None, "result": np.ones(2)})
    assert list(read_piece_file(io.BytesIO(data), ".parquet")) == lines


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_narrow_float_stays_narrow_wherever_it_is(dtype):
    one, kind = np.dtype(dtype).type(0.1), pa.from_numpy_dtype(dtype)
    results = [{"score": one, "all": [one], "vector": np.array([one])}, {"score": None, "all": [], "vector": []}]
    lines = [{"row": row, "result": result} for row, result in enumerate(results)]
    expected = {"score": kind, "all": pa.list_(kind), "vector": pa.list_(kind)}
    for written in (lines, round_trip(lines)):
        column = pq.read_table(io.BytesIO(write_piece(written, ".parquet")))["result"]
        assert column.type == pa.struct(expected)
        assert column.to_pylist() == [{"score": one, "all": [one], "vector": [one]}, results[1]]
    assert round_trip(lines, ".jsonl")[0]["result"]["score"] == float(one)


def test_narrow_floats_are_widened_for_other_numbers():
    assert repr(results_of([np.float32(0.5), 0.1, 2**24 + 1])) == "[0.5, 0.1, 16777217.0]"


def test_masked_values_are_null():
    assert results_of([np.ma.masked_equal([1.5, -9999], -9999), np.ma.masked]) == [[1.5, None], None]
