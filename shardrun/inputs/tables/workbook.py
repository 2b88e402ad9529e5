"""Plan and read workbooks. A sheet can only be parsed whole, so each process does that once, and keeps its rows.

For its plan, a sheet is written as text with a line for each row. So its header is found as a CSV file's is.
"""

import datetime
import hashlib
import io
import itertools
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from shardrun.errors import ItemError
from shardrun.formats.column_types import ArrowType, arrow, to_values
from shardrun.formats.piece_file import storable
from shardrun.inputs.tables import streams
from shardrun.inputs.tables.columnar import kept_types
from shardrun.inputs.tables.columns import find_column, unique_names
from shardrun.inputs.tables.headers import repeats_header
from shardrun.inputs.tables.planning import plan_text
from shardrun.inputs.tables.reading import changed
from shardrun.inputs.tables.sheets import Sheet
from shardrun.inputs.tables.table import RowRange, Table, TableOptions
from shardrun.inputs.tables.xlsx_fixes import NoValue
from shardrun.storage import split
from shardrun.util.disk_dict import DiskDict

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_CHUNK_ROWS, _SHEETS_KEPT, _MOST_HELD = 256, 16, 4 << 20
_needs_quotes = re.compile('["\t\x1a]').search

Chunks = DiskDict[int, list[list[Any]]]
_kept: dict[tuple[str, str], Chunks] = {}
"""The rows of the latest sheets, by the workbook's digest and the sheet's name."""
_parsing = threading.Lock()


def is_one(file: BinaryIO, name: str, options: TableOptions) -> bool:
    """Some programs export text under the name .xls, and --delimiter reads that."""
    return streams.peek(file, 4) in _SIGNATURES or (name.lower().endswith(SUFFIXES) and not options.delimiter)


def is_lock_file(name: str) -> bool:
    """Excel puts one beside each workbook that is open."""
    return split(name)[1].startswith("~$") and name.lower().endswith(SUFFIXES)


def plan(file: BinaryIO, name: str, rows: int, options: TableOptions, keep: Sequence[str]) -> Table:
    data, digest = _load(file)
    sheet, text = Sheet(data, name, options.sheet), io.BytesIO()
    with _parsing:
        chunks = _keep(digest, sheet)
    sheet.warn()
    text.write("\ufeff".encode())
    text.writelines(("\t".join(map(_field, cells)) + "\n").encode() for cells in _rows_from(chunks, 1))
    found = plan_text(text, name, rows, TableOptions("\t", "utf-8", options.header))
    pieces = [RowRange(*piece[:3], line=piece.line) for piece in found.pieces]
    types = _types(chunks, pieces, columns := found.columns or [])
    columns = unique_names([*columns, *[""] * (len(types) - len(columns))], name, "column{}")
    kept = kept_types(name, dict(zip(columns, types, strict=True)), keep if pieces else ())
    return Table("workbook", columns, found.rows, pieces, token=digest, added={}, kept_types=kept, sheet=sheet.name)


def read(
    file: BinaryIO, name: str, table: Table, piece: RowRange, keep: Sequence[str], start: int
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yield each row's kept cells, and the row."""
    columns = table.columns or []
    kept = {key: find_column(columns, key) for key in keep}
    rows = (each for each in enumerate(_rows_from(_chunks(file, name, table), piece.line), piece.line) if each[1])
    for number, cells in itertools.islice(rows, start, piece.rows):
        if _repeats_header(cells, columns):
            yield dict.fromkeys(keep), ItemError(f"{name}, line {number}: the row repeats the header.")
        else:
            row = {key: None if type(cell) is NoValue else cell for key, cell in zip(columns, cells, strict=False)}
            yield {key: _json_value(row[column]) for key, column in kept.items()}, row


def columns_of(file: BinaryIO, name: str, table: Table) -> dict[str, ArrowType | None]:
    columns = table.columns or []
    return dict(zip(columns, _types(_chunks(file, name, table), table.pieces, columns), strict=True))


def _load(file: BinaryIO) -> tuple[bytes, str]:
    data = streams.buffered(file).read()
    return data, hashlib.sha256(data).hexdigest()


def _chunks(file: BinaryIO, name: str, table: Table) -> Chunks:
    with _parsing:
        if (chunks := _kept.get((table.token, table.sheet))) is not None:
            return chunks
        data, digest = _load(file)
        if digest != table.token:
            raise changed(name)
        return _keep(digest, Sheet(data, name, table.sheet))


def _keep(digest: str, sheet: Sheet) -> Chunks:
    chunks, rows = Chunks(_MOST_HELD), sheet.rows()
    chunks.update(enumerate(iter(lambda: list(itertools.islice(rows, _CHUNK_ROWS)), [])))
    _kept[digest, sheet.name] = chunks
    if len(_kept) > _SHEETS_KEPT:
        del _kept[next(iter(_kept))]
    return chunks


def _rows_from(chunks: Chunks, line: int) -> Iterable[list[Any]]:
    first, skipped = divmod(line - 1, _CHUNK_ROWS)
    rows = itertools.chain.from_iterable(chunks[at] for at in range(first, len(chunks)))
    return itertools.islice(rows, skipped, None)


def _field(cell: Any) -> str:
    if type(cell) is not str:
        return "" if cell is None else cell.text if type(cell) is NoValue else str(cell)
    text = cell.replace("\r", " ").replace("\n", " ")
    return '"' + text.replace('"', '""') + '"' if _needs_quotes(text) else text


def _repeats_header(cells: list[Any], columns: Sequence[str]) -> bool:
    is_likely = type(cells[0]) is str and columns[0].lower().startswith(cells[0].strip().lower())
    return is_likely and repeats_header(b"", list(map(_field, cells)), columns)


def _json_value(cell: Any) -> Any:
    return to_values(arrow().array([cell]))[0] if type(cell) is datetime.timedelta else storable(cell)


def _types(chunks: Chunks, pieces: list[RowRange], columns: Sequence[str]) -> list[ArrowType | None]:
    """Return the type of each column, and of any further ones that rows fill. One with mixed cells has None."""
    rows = filter(None, _rows_from(chunks, pieces[0].line) if pieces else ())
    shapes = {tuple(map(type, cells)) for cells in rows if not _repeats_header(cells, columns)}
    found = [set(kinds) - {type(None)} for kinds in zip(*shapes, strict=True)]
    width = max([len(columns), *(place for place, kinds in enumerate(found, 1) if kinds)])
    pa, date, moment = arrow(), datetime.date, datetime.datetime
    holds: list[tuple[set[type], ArrowType]] = [
        (set(), pa.null()), ({str}, pa.string()), ({bool}, pa.bool_()), ({int}, pa.int64()),
        ({int, float}, pa.float64()), ({date}, pa.date32()), ({date, moment}, pa.timestamp("us")),
        ({datetime.time}, pa.time64("us")), ({datetime.timedelta}, pa.duration("us")),
    ]  # fmt: skip
    found = (found or [set()] * width)[:width]
    return [next((kind for held, kind in holds if kinds - {NoValue} <= held), None) for kinds in found]
