"""Arrow files, in the file form (Feather) and the stream form, which `datasets` saves.

Neither says how many rows a batch has, so a plan reads them all, and notes where each piece's first batch is.
"""

from collections.abc import Iterator
from typing import Any, BinaryIO

from shardrun.formats.column_types import arrow
from shardrun.inputs.tables import streams
from shardrun.inputs.tables.reading import changed
from shardrun.inputs.tables.table import Batch, RowRange, Table

SUFFIXES = (".arrow", ".arrows", ".feather", ".ipc")
SIGNATURE = rb"ARROW1\0\0|\xff{4}...\0"


def schema(file: BinaryIO, name: str) -> Any:
    with streams.reporting_damage(name, arrow().ArrowException):
        return _open(file).schema


def pieces(file: BinaryIO, name: str, rows: int) -> list[RowRange]:
    starts, count = list[tuple[int, int]](), 0
    for start, batch in _batches(file, name, 0, 0):
        count = batch.end
        starts += [start] * (-(-count // rows) - len(starts))
    return [
        RowRange(number, number * rows, min(rows, count - number * rows), offset=place, line=first_row)
        for number, (place, first_row) in enumerate(starts)
    ]


def batches(file: BinaryIO, name: str, table: Table, piece: RowRange) -> Iterator[Batch]:
    for _, batch in _batches(file, name, piece.offset, piece.line):
        yield batch
        if batch.end >= piece.first_row + piece.rows:
            return
    raise changed(name)


def _open(file: BinaryIO) -> Any:
    is_stream = streams.peek(file, 6) != b"ARROW1"
    file.seek(0)
    options = arrow().ipc.IpcReadOptions(use_threads=False)
    return (arrow().ipc.open_stream if is_stream else arrow().ipc.open_file)(file, options=options)


def _batches(file: BinaryIO, name: str, place: int, row: int) -> Iterator[tuple[tuple[int, int], Batch]]:
    """Yield the batches from a place on, each with the latest place and row from which it can be read."""
    with streams.reporting_damage(name, arrow().ArrowException):
        reader, start = _open(file), (place, row)
        in_file = ((at, reader.get_batch(at)) for at in range(place, getattr(reader, "num_record_batches", 0)))
        for at, data in in_file if hasattr(reader, "get_batch") else _in_stream(reader, file, place):
            data.validate(full=True)  # Arrow trusts a file's offsets, and would crash on a bad one
            start = start if at is None else (at, row)
            yield start, Batch(row, data)
            row += len(data)


def _in_stream(reader: Any, file: BinaryIO, offset: int) -> Iterator[tuple[int | None, Any]]:
    """A batch has no place of its own once a dictionary has changed, since a jump would miss that change."""
    if offset:
        if "dictionary<" in str(reader.schema.types):
            reader.read_next_batch()  # the dictionaries come with it
        file.seek(offset)
    place: int | None = offset
    for data in reader:
        stats, after = reader.stats, file.tell()
        yield place, data
        file.seek(after)
        place = None if stats.num_replaced_dictionaries or stats.num_dictionary_deltas else after
