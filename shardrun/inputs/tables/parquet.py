"""Plan and read Parquet. The plan needs only the file's footer.

A row group can only be decoded from its start, and may hold a million rows. So a reader decodes as far as it needs, a
batch at a time, and keeps some rows beyond its piece, since a worker's next piece is usually nearby.
"""

import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO, NamedTuple

from shardrun.errors import ItemError
from shardrun.formats import column_types
from shardrun.formats.column_types import ArrowType, arrow
from shardrun.inputs.tables import streams
from shardrun.inputs.tables.columns import find_column, unique_names
from shardrun.inputs.tables.reading import changed
from shardrun.inputs.tables.table import AddedColumn, RowRange, Table

AddColumns = Callable[[Mapping[str, ArrowType]], Mapping[str, AddedColumn]]
"""A function that takes a file's own columns, and returns those that its dataset adds."""

SUFFIXES = (".parquet", ".parq", ".pq")
KEEP_BYTES = 64 << 20
_BATCH_BYTES = 4 << 20


class _Batch(NamedTuple):
    first_row: int
    data: Any

    @property
    def end(self) -> int:
        return self.first_row + len(self.data)


_kept: tuple[str, list[_Batch]] = ("", [])
"""The batches that were decoded ahead, with their plan's token. It is only ever replaced, so it needs no lock."""


def is_named(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def has_signature(file: BinaryIO) -> bool:
    return streams.peek(file, 5) == b"PAR1\x15"


def columns_of(file: BinaryIO, name: str) -> dict[str, ArrowType]:
    return _columns(_open(file, name), name)


def _columns(reader: Any, name: str) -> dict[str, ArrowType]:
    schema = reader.schema_arrow
    return dict(zip(unique_names(schema.names, name), schema.types, strict=True))


def plan(file: BinaryIO, name: str, rows: int, keep: Sequence[str], add_columns: AddColumns | None) -> Table:
    reader = _open(file, name)
    count = reader.metadata.num_rows
    pieces = [RowRange(number, first, min(rows, count - first)) for number, first in enumerate(range(0, count, rows))]
    own = _columns(reader, name)
    added = add_columns(own) if add_columns and count else {}
    types = own | {key: column.type for key, column in added.items()}
    try:
        kept = column_types.encode_types({key: types[find_column(types, key)] for key in keep if count})
    except ItemError as error:
        raise ItemError(f"{name}: {error}") from None
    values = {key: column.value for key, column in added.items()}
    return Table("parquet", list(types), count, pieces, token=uuid.uuid4().hex, added=values, kept_types=kept)


def read(
    file: BinaryIO, name: str, table: Table, piece: RowRange, keep: Sequence[str]
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each row's kept cells, and the row."""
    start, end = piece.first_row, piece.first_row + piece.rows
    token, kept = _kept
    is_kept = token == table.token and kept and kept[0].first_row <= start and end <= kept[-1].end
    for batch in kept if is_kept else _decode(file, name, table, start, end):
        if batch.first_row < end and start < batch.end:
            first = max(start, batch.first_row)
            yield from _rows(batch.data[first - batch.first_row : end - batch.first_row], name, table, first, keep)


def _open(file: BinaryIO, name: str) -> Any:
    with streams.reporting_damage(name, arrow().ArrowInvalid):
        return arrow().parquet.ParquetFile(
            file,
            buffer_size=1 << 20,  # or a column of a row group is fetched whole
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # in nanoseconds, Spark's 9999-12-31 wraps round to 1816
        )


def _decode(file: BinaryIO, name: str, table: Table, start: int, end: int) -> Iterator[_Batch]:
    global _kept
    reader = _open(file, name)
    if reader.metadata.num_rows != table.rows:
        raise changed(name)
    _kept = ("", [])
    kept, size = [], 0
    for batch in _batches(reader, name, start, end):
        if batch.first_row < end:
            yield batch
        if batch.end > end:
            kept.append(batch)
            size += batch.data.nbytes
            if size >= KEEP_BYTES:
                break
    _kept = (table.token, kept)


def _batches(reader: Any, name: str, start: int, end: int) -> Iterator[_Batch]:
    """Decode the row groups that hold any of the rows from `start` up to `end`."""
    group_start = 0
    for index in range(reader.num_row_groups):
        group = reader.metadata.row_group(index)
        if group_start < end and start < group_start + group.num_rows:
            size = max(1, min(8192, _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)))
            position = group_start
            with streams.reporting_damage(name, arrow().ArrowInvalid):
                for data in reader.iter_batches(size, row_groups=[index], use_threads=False):
                    yield _Batch(position, data)
                    position += len(data)
            if position != group_start + group.num_rows:
                raise streams.damaged(name, f"row group {index} lacks some rows")
        group_start += group.num_rows


def _rows(data: Any, name: str, table: Table, first: int, keep: Sequence[str]) -> Iterator[tuple[dict[str, Any], Any]]:
    names, added = table.columns or [], table.added or {}
    if len(names) != data.num_columns + len(added):
        raise changed(name)
    own = dict(zip(names, data.columns, strict=False))
    rows: list[Any] = [{} for _ in range(len(data))]
    kept: list[dict[str, Any]] = [{} for _ in rows]
    unreadable: dict[int, str] = {}
    for key, column in own.items():
        cells, errors = _cells(column, _to_python)
        unreadable |= {at: f"the value of {key!r} cannot be read ({error})" for at, error in errors.items()}
        for row, cell in zip(rows, cells, strict=True):
            row[key] = cell
    for key in keep:
        found = find_column(names, key)
        cells = _cells(own[found], column_types.to_values)[0] if found in own else [added[found]] * len(data)
        for line, cell in zip(kept, cells, strict=True):
            line[key] = cell
    for at, row in enumerate(rows):
        row.update(added)
        yield kept[at], ItemError(f"{name}, row {first + at}: {unreadable[at]}.") if at in unreadable else row


def _cells(column: Any, convert: Callable[[Any], list[Any]], first: int = 0) -> tuple[list[Any], dict[int, str]]:
    """Return the cells, with None for those that cannot be read, and the cause for each of those."""
    try:
        if re.search(r"time\d\d\[", str(column.type)):  # Python would turn 25:00 into 01:00
            arrow().concat_arrays([column]).validate(full=True)  # a slice of a list keeps all members
        return convert(column), {}
    except (ValueError, KeyError, OverflowError, NotImplementedError) as error:  # bad UTF-8, a time zone, year 10000
        if len(column) == 1:
            return [None], {first: str(error)}
    half = len(column) // 2
    (left, errors), (right, more) = _cells(column[:half], convert, first), _cells(column[half:], convert, first + half)
    return left + right, errors | more


def _to_python(column: Any) -> list[Any]:
    """Return the cells as Python values. Nanoseconds are cut off first, or Arrow would refuse them."""
    coarser = column_types.replace_leaves(column.type, _in_microseconds)
    return list((column if coarser == column.type else column.cast(coarser, safe=False)).to_pylist())


def _in_microseconds(kind: ArrowType) -> ArrowType:
    if getattr(kind, "unit", None) != "ns":
        return kind
    pa = arrow()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz)
    return pa.time64("us") if pa.types.is_time(kind) else pa.duration("us")
