"""A kept column goes from a Parquet input through pieces of either format into the collected file."""

import datetime
import io
import json
import math
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from shardrun.errors import ItemError
from shardrun.formats.column_types import decode_types
from shardrun.formats.export import write_records
from shardrun.formats.piece_file import read_piece_file, write_piece
from shardrun.inputs.tables import Table, TableOptions, plan_table, read_rows

FOLD = 1_698_539_400 * 10**9  # 02:30 in Berlin, on the night when that came twice
COLUMNS = [
    pa.array([FOLD + 1, FOLD + 3600 * 10**9], pa.timestamp("ns", "Europe/Berlin")),
    pa.array([-(2**63) + 1, 2**63 - 1], pa.timestamp("ns")),
    pa.array([-1, 0], pa.timestamp("us", "-03:30")),
    pa.array([-5 * 10**12, 1500], pa.timestamp("ms", "Europe/Amsterdam")),
    pa.array([datetime.date(1, 1, 1), datetime.date(2024, 2, 29)]),
    pa.array([1, 86_399_999], pa.time32("ms")),
    pa.array([0, 86_399_999_999_999], pa.time64("ns")),
    pa.array([-1, 2**62], pa.duration("ns")),
    pa.array([-3, 0], pa.duration("s")),
    pa.array([Decimal("1.10"), Decimal("-" + "9" * 36)], pa.decimal128(38, 2)),
    pa.array([Decimal("1e-30"), Decimal(0)], pa.decimal256(60, 30)),
    pa.array([b"\xff\x00", b""]),
    pa.array([b"ab", b"\0\0"], pa.binary(2)),
    pa.array([b"ab", b""], pa.large_binary()),
    pa.array(["é", ""], pa.large_string()),
    pa.array(["b", "a"]).dictionary_encode(),
    pa.array([True, False]),
    pa.array([-128, 127], pa.int8()),
    pa.array([0, 65535], pa.uint16()),
    pa.array([2**64 - 1, 0], pa.uint64()),
    pa.array([0.1, 3e38], pa.float32()),
    pa.array(np.array([0.1, -2], "f2")),
    pa.nulls(2),
    pa.array([[0.1, None], []], pa.list_(pa.float32())),
    pa.array([[[1], None], [[]]], pa.large_list(pa.list_(pa.timestamp("ns", "UTC")))),
    pa.array([[1, 2], [3, 4]], pa.list_(pa.int16(), 2)),
    pa.array([{"at": 1, "key": b"\xfe"}, {}], pa.struct({"at": pa.timestamp("ns"), "key": pa.binary()})),
    pa.array([[(b"\xff", 1)], []], pa.map_(pa.binary(), pa.duration("ns"))),
    pa.array([{"n": 1}, {"n": 2}], pa.struct([pa.field("n", pa.int8(), nullable=False)])),
    pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 2, 2), "f4")),
    *([pa.array([b"0123456789abcdef"] * 2, pa.uuid())] if hasattr(pa, "uuid") else []),
]


def kept_lines(column):
    """Return the input's column as pyarrow reads it, the planned types, and the lines of each piece of two rows."""
    file = io.BytesIO()
    pq.write_table(pa.table({"Key": column}), file)
    table = plan_table(file, "t.parquet", 2, TableOptions(), ["key"])
    table = Table.from_record(json.loads(json.dumps(table.to_record())))
    pieces = [
        [
            {"row": number, **kept, **({"error": str(row)} if isinstance(row, ItemError) else {"result": 1})}
            for number, (kept, row) in read_rows(file, "t.parquet", table, index, ["key"])
        ]
        for index in range(len(table.pieces))
    ]
    return pq.read_table(file)["Key"], decode_types(table.kept_types), pieces


def collect(path, columns, suffix=".parquet"):
    records, stated = [], []
    for column in columns:
        _, types, pieces = kept_lines(column)
        stated.append(types["key"])
        for lines in pieces:
            records += read_piece_file(io.BytesIO(write_piece(lines, suffix, None, types)), suffix)
    write_records(records, path / "all.parquet", lambda: {"key": stated})
    return pq.read_table(path / "all.parquet")["key"]


def assert_same(found, expected):
    assert found.type == expected.type
    if pa.types.is_dictionary(found.type):
        found, expected = found.cast(pa.string()), expected.cast(pa.string())
    assert found.equals(expected)


@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_a_column_keeps_its_type_and_values_also_in_a_piece_of_nulls(column, tmp_path):
    column = column.take(pa.array([None, None, 0, 1, 1]))
    if pa.types.is_struct(column.type) and not column.type[0].nullable:  # `take` leaves nulls in the field too
        column = pa.array(column.to_pylist(), column.type)
    pq.write_table(pa.table({"key": column}), tmp_path / "t.parquet")
    try:
        pq.read_table(tmp_path / "t.parquet")
    except pa.ArrowInvalid:
        pytest.skip("an older pyarrow cannot read a null in place of a list of fixed size")
    given, types, pieces = kept_lines(column)
    assert not any("error" in line for lines in pieces for line in lines)
    written = [pq.read_table(io.BytesIO(write_piece(lines, ".parquet", None, types))) for lines in pieces]
    assert_same(pa.concat_tables(written)["key"], given)
    for suffix in (".parquet", ".jsonl"):
        assert_same(collect(tmp_path, [column], suffix), given)


@pytest.mark.parametrize(
    ("column", "text"),
    [
        (pa.array([FOLD + 1], pa.timestamp("ns", "Europe/Berlin")), "2023-10-29T02:30:00.000000001+02:00"),
        (pa.array([1500], pa.timestamp("ms")), "1970-01-01T00:00:01.500000"),
        (pa.array([60_000], pa.time32("ms")), "00:01:00"),
        (pa.array([-1500], pa.duration("ms")), "-PT1.500000S"),
        (pa.array([Decimal("1.10")]), "1.10"),
        (pa.array([b"\x01\xfe"]), "Af4="),
    ],
)
def test_json_lines_hold_the_usual_text(column, text):
    assert kept_lines(column)[2] == [[{"row": 0, "key": text, "result": 1}]]


def test_nan_is_not_null_in_parquet(tmp_path):
    nan, infinite, null = collect(tmp_path, [pa.array([math.nan, math.inf, None], pa.float32())]).to_pylist()
    assert (math.isnan(nan), infinite, null) == (True, math.inf, None)


def test_a_value_that_python_cannot_hold_costs_only_its_row():
    _, _, [[bad, good]] = kept_lines(pa.array([2**60, 0], pa.timestamp("us")))
    assert (bad["key"], good["key"]) == (None, "1970-01-01T00:00:00")
    assert "row 0: the value of 'Key' cannot be read" in bad["error"]


def test_so_does_a_time_zone_that_this_machine_lacks():
    _, types, [lines] = kept_lines(pa.array([1, None], pa.timestamp("us", "Mars/Base")))
    written = read_piece_file(io.BytesIO(write_piece(lines, ".parquet", None, types)), ".parquet")
    assert ["error" in line for line in written] == [True, False]


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (pa.array([1], pa.int8()), pa.array([2**40]), pa.array([1, 2**40])),
        (pa.nulls(1), pa.array([b"\xff"]), pa.array([None, b"\xff"])),
        (pa.array([1], "timestamp[ms]"), pa.array([1], "timestamp[ns]"), pa.array([10**6, 1], "timestamp[ns]")),
    ],
)
def test_inputs_that_differ_are_collected_in_the_wider_type(one, other, expected, tmp_path, caplog):
    assert_same(collect(tmp_path, [one, other]), pa.chunked_array([expected]))
    assert not caplog.records


@pytest.mark.parametrize(
    ("one", "other", "expected"),
    [
        (pa.array([7]), pa.array(["007"]), ["7", '"007"']),
        (pa.array(["abcd"]), pa.array([b"\xff"]), ["abcd", "/w=="]),
        (pa.array([-1]), pa.array([2**64 - 1], pa.uint64()), ["-1", str(2**64 - 1)]),
        (pa.array([2**53 + 1]), pa.array([0.5]), [str(2**53 + 1), "0.5"]),
    ],
)
def test_inputs_with_no_type_in_common_lose_no_value(one, other, expected, tmp_path, caplog):
    assert collect(tmp_path, [one, other]).to_pylist() == expected
    assert "different types" in caplog.text
