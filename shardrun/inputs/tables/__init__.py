"""Split a big table into pieces: plan them in one pass, then read each one independently."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

from shardrun.errors import ItemError, UsageError, printable
from shardrun.formats.column_types import ArrowType
from shardrun.formats.piece_file import storable
from shardrun.inputs.tables import columnar, workbook
from shardrun.inputs.tables.appending import extend_text
from shardrun.inputs.tables.columns import find_column, normalised
from shardrun.inputs.tables.headers import NotAppendedError
from shardrun.inputs.tables.other_formats import refuse_other_format
from shardrun.inputs.tables.planning import plan_text
from shardrun.inputs.tables.reading import is_intact, read_text
from shardrun.inputs.tables.streams import COMPRESSED_SUFFIXES
from shardrun.inputs.tables.table import Table, TableOptions

__all__ = [
    "TABLE_GLOBS",
    "TEXT_GLOBS",
    "NotAppendedError",
    "Table",
    "TableOptions",
    "as_cells",
    "columns_of",
    "extend_text",
    "find_column",
    "good_rows",
    "is_intact",
    "plan_table",
    "read_piece",
    "read_rows",
    "require_keys",
]

_TEXT = (".csv", ".tsv", ".tab", ".jsonl", ".ndjson", ".txt")
TEXT_GLOBS = tuple(f"*{text}{packed}" for text in _TEXT for packed in ("", *COMPRESSED_SUFFIXES))
TABLE_GLOBS = (*TEXT_GLOBS, *(f"*{suffix}" for suffix in (*columnar.SUFFIXES, *workbook.SUFFIXES)))


def plan_table(
    file: BinaryIO,
    name: str,
    rows: int,
    options: TableOptions,
    keep: Sequence[str] = (),
    add_columns: columnar.AddColumns | None = None,
) -> Table:
    """Cut the file into pieces of `rows` rows, or raise a `UsageError` that says why not."""
    try:
        refuse_other_format(file, printable(name))
        if form := columnar.format_of(file, name):
            return columnar.plan(file, printable(name), form, rows, keep, add_columns)
        if workbook.is_one(file, name, options):
            return workbook.plan(file, printable(name), rows, options, keep)
        return plan_text(file, printable(name), rows, options)
    except NotAppendedError as error:
        raise UsageError(f"{printable(name)}: {error.problem}.\n{error.fix}.") from None
    except ItemError as error:  # without a plan there is nothing to run
        raise UsageError(str(error)) from None


def columns_of(file: BinaryIO, name: str, table: Table) -> dict[str, ArrowType | None]:
    """Return every column in order, with its type if it has one. That may take reading all rows."""
    if table.format in columnar.READERS:
        return columnar.types_of(file, printable(name), table)
    if table.format == "workbook":
        return workbook.columns_of(file, printable(name), table)
    rows = good_rows(file, name, table) if table.format == "jsonl" else [""]
    return dict.fromkeys(table.columns or (key for row in rows for key in as_cells(row)))


def as_cells(row: Any) -> dict[str, Any]:
    """A row that is a plain line, or another value than a JSON object, is the column `text`."""
    return row if isinstance(row, dict) else {} if isinstance(row, ItemError) else {"text": row}


def read_piece(file: BinaryIO, name: str, table: Table, index: int) -> Iterator[tuple[int, Any]]:
    """Yield each row's number and value. A bad row's value is an `ItemError`; a damaged or changed file raises one."""
    return ((number, row) for number, (_, row) in read_rows(file, name, table, index, ()))


def good_rows(file: BinaryIO, name: str, table: Table) -> Iterator[Any]:
    """Yield the value of every row in the table that can be read."""
    rows = (row for index in range(len(table.pieces)) for _, row in read_piece(file, name, table, index))
    return (row for row in rows if not isinstance(row, ItemError))


def read_rows(
    file: BinaryIO, name: str, table: Table, index: int, keep: Sequence[str], start: int = 0
) -> Iterator[tuple[int, tuple[dict[str, Any], Any]]]:
    """Yield each row's number, its `keep` cells in JSON's types, and its value. The first `start` rows are skipped."""
    piece, name = table.pieces[index], printable(name)
    first = piece.first_row + start
    if table.format in columnar.READERS:
        rest = piece._replace(first_row=first, rows=piece.rows - start)
        return enumerate(columnar.read(file, name, table, rest, keep), first)
    if table.format == "workbook":
        return enumerate(workbook.read(file, name, table, piece, keep, start), first)
    return enumerate((_with_kept(row, keep) for row in read_text(file, name, table, piece, start)), first)


def _with_kept(row: Any, keep: Sequence[str]) -> tuple[dict[str, Any], Any]:
    try:
        return {column: _cell(row, column) for column in keep}, row
    except RecursionError:
        return dict.fromkeys(keep), ItemError("A value for --keep is nested too deeply to be copied.")


def _cell(row: Any, column: str) -> Any:
    if not isinstance(row, dict):
        return None
    try:
        return storable(row[column if column in row else find_column(row, column)])
    except ItemError:  # JSON Lines may leave a key out
        return None


def require_keys(file: BinaryIO, name: str, table: Table, wanted: Iterable[str], of_plain_values: str = "") -> None:
    """Raise an `ItemError` for a key that no row of JSON Lines has. Keys are optional, so it may read all rows.

    A row that is just a string counts as having the key `of_plain_values`.
    """
    missing = {normalised(key): key for key in wanted}
    example: dict[str, Any] = {}
    for row in good_rows(file, name, table) if missing else ():
        row = {of_plain_values: row} if of_plain_values and isinstance(row, str) else row
        if isinstance(row, dict):
            example = example or row
            for key in row:
                missing.pop(normalised(key), None)
            if not missing:
                return
    for key in missing.values() if table.rows else ():
        find_column(example, key)
