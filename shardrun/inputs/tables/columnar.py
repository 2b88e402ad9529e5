"""Plan and read Parquet and Arrow files, which both give their rows as Arrow's batches.

A batch or a row group can only be decoded from its start, and may hold a million rows. So a reader keeps some rows
beyond its piece, since a worker's next piece is usually nearby.
"""

import json
import re
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from shardrun.errors import ItemError
from shardrun.formats import column_types
from shardrun.formats.column_types import ArrowType, arrow
from shardrun.inputs.tables import arrow_ipc, parquet, streams
from shardrun.inputs.tables.columns import find_column, unique_names
from shardrun.inputs.tables.reading import changed
from shardrun.inputs.tables.table import AddedColumn, Batch, Format, RowRange, Table

AddColumns = Callable[[Mapping[str, ArrowType]], Mapping[str, AddedColumn]]
"""A function that takes a file's own columns, and returns those that its dataset adds."""

READERS: dict[Format, Any] = {"parquet": parquet, "arrow": arrow_ipc}
"""Each has `SUFFIXES`, `SIGNATURE`, `schema`, `pieces` and `batches`."""
SUFFIXES = (*parquet.SUFFIXES, *arrow_ipc.SUFFIXES)
KEEP_BYTES = 64 << 20

_kept: tuple[str, list[Batch]] = ("", [])
"""The batches that were decoded ahead, with their plan's token. It is only ever replaced, so it needs no lock."""


def is_named(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def format_of(file: BinaryIO, name: str) -> Format | None:
    """Go by the first bytes, and else by the name, so that a damaged file is called damaged."""
    head = streams.peek(file, 16)
    signed = (form for form, reader in READERS.items() if re.match(reader.SIGNATURE, head, re.DOTALL))
    named = (form for form, reader in READERS.items() if name.lower().endswith(reader.SUFFIXES))
    return next(signed, None) or next(named, None)


def columns_of(file: BinaryIO, name: str) -> dict[str, ArrowType]:
    schema = READERS[format_of(file, name) or "parquet"].schema(file, name)
    return dict(zip(unique_names(schema.names, name), schema.types, strict=True))


def types_of(file: BinaryIO, name: str, table: Table) -> dict[str, ArrowType]:
    """Return the type of each of a planned table's columns. For categories, it is an empty array that has them all."""
    pa, types = arrow(), columns_of(file, name)
    coded = {key: at for at, (key, kind) in enumerate(types.items()) if pa.types.is_dictionary(kind)}
    found = {key: [pa.nulls(0, types[key])] for key in coded}
    for batch in READERS[table.format].batches(file, name, table, RowRange(0, 0, table.rows)) if coded else ():
        for key, at in coded.items():
            if not (column := batch.data.column(at)).dictionary.equals(found[key][-1].dictionary):
                found[key].append(pa.DictionaryArray.from_arrays(pa.array([], column.indices.type), column.dictionary))
    types |= {key: column_types.all_categories(columns) for key, columns in found.items()}
    added = (table.added or {}).items()
    return types | {key: pa.int32() if type(value) is int else pa.scalar(value).type for key, value in added}


def metadata_of(file: BinaryIO, name: str, table: Table, is_whole: bool) -> dict[bytes, Any]:
    """Return what other libraries have noted in the schema, as far as it holds for a table with more columns."""
    found = dict((READERS[table.format].schema(file, name).metadata if table.format in READERS else None) or {})
    found.pop(b"shardrun", None)
    if b"pandas" in found:  # it notes the type of all columns' names, and an index that is a range by its ends
        notes = json.loads(found[b"pandas"])
        index = [each for each in notes["index_columns"] if is_whole or isinstance(each, str)]
        found[b"pandas"] = json.dumps(notes | {"column_indexes": [], "index_columns": index})
    return found


def plan(
    file: BinaryIO, name: str, form: Format, rows: int, keep: Sequence[str], add_columns: AddColumns | None
) -> Table:
    own, pieces = columns_of(file, name), READERS[form].pieces(file, name, rows)
    count = sum(piece.rows for piece in pieces)
    added = add_columns(own) if add_columns and count else {}
    types = own | {key: column.type for key, column in added.items()}
    values = {key: column.value for key, column in added.items()}
    kept = kept_types(name, types, keep if count else ())
    return Table(form, list(types), count, pieces, token=uuid.uuid4().hex, added=values, kept_types=kept)


def kept_types(name: str, types: Mapping[str, ArrowType | None], keep: Sequence[str]) -> str:
    try:
        kept = {key: types[find_column(types, key)] for key in keep}
    except ItemError as error:
        raise ItemError(f"{name}: {error}") from None
    return column_types.encode_types({key: kind for key, kind in kept.items() if kind is not None})


def read(
    file: BinaryIO, name: str, table: Table, piece: RowRange, keep: Sequence[str]
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each row's kept cells, and the row."""
    start, end = piece.first_row, piece.first_row + piece.rows
    token, kept = _kept
    is_kept = token == table.token and kept and kept[0].first_row <= start and end <= kept[-1].end
    for batch in kept if is_kept else _decode(file, name, table, piece):
        step = max(1, min(8192, parquet.BATCH_BYTES * len(batch.data) // max(1, batch.data.get_total_buffer_size())))
        for first in range(max(start, batch.first_row), min(end, batch.end), step):
            data = batch.data.slice(first - batch.first_row, min(step, end - first))
            yield from _rows(data, name, table, first, keep)


def _decode(file: BinaryIO, name: str, table: Table, piece: RowRange) -> Iterator[Batch]:
    global _kept
    _kept = ("", [])
    kept, size, end = [], 0, piece.first_row + piece.rows
    for batch in READERS[table.format].batches(file, name, table, piece):
        if batch.first_row < end:
            yield batch
        if batch.end > end:
            kept.append(batch)
            size += batch.data.get_total_buffer_size()
            if size >= KEEP_BYTES:
                break
    _kept = (table.token, kept)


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
