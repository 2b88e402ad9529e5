"""Parquet files. A plan needs only the footer, and a row group is decoded a batch at a time."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from shardrun.formats.column_types import arrow
from shardrun.inputs.tables import streams
from shardrun.inputs.tables.reading import changed
from shardrun.inputs.tables.table import Batch, RowRange, Table

SUFFIXES = (".parquet", ".parq", ".pq")
SIGNATURE = rb"PAR1\x15"
BATCH_BYTES = 4 << 20


def schema(file: BinaryIO, name: str) -> Any:
    return _open(file, name).schema_arrow


def pieces(file: BinaryIO, name: str, rows: int) -> list[RowRange]:
    count = _open(file, name).metadata.num_rows
    return [RowRange(number, first, min(rows, count - first)) for number, first in enumerate(range(0, count, rows))]


def batches(file: BinaryIO, name: str, table: Table, piece: RowRange) -> Iterator[Batch]:
    """Decode the row groups that hold any of the piece's rows."""
    reader = _open(file, name)
    if reader.metadata.num_rows != table.rows:
        raise changed(name)
    group_start, start, end = 0, piece.first_row, piece.first_row + piece.rows
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        if group_start < end and start < group_start + group.num_rows:
            size = max(1, min(8192, BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            position = group_start
            with streams.reporting_damage(name, arrow().ArrowInvalid):
                for data in reader.iter_batches(size, row_groups=[index], use_threads=False):
                    yield Batch(position, data)
                    position += len(data)
            if position != group_start + group.num_rows:
                raise streams.damaged(name, f"row group {index} lacks some rows")
        group_start += group.num_rows


def _open(file: BinaryIO, name: str) -> Any:
    with streams.reporting_damage(name, arrow().ArrowInvalid):
        return arrow().parquet.ParquetFile(
            file,
            buffer_size=1 << 20,  # or a column of a row group is fetched whole
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, Spark's 9999-12-31 wraps round to 1816
        )
