"""Write the caller's rows as a table: Parquet for typed columns, and JSON Lines for Python's own objects."""

import contextlib
import io
import os
import reprlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardrun.errors import ItemError, UsageError, message_of
from shardrun.formats.column_types import arrow
from shardrun.formats.encode import is_a, to_exact_json
from shardrun.formats.piece_file import storable
from shardrun.inputs.tables.columns import find_column
from shardrun.inputs.tables.planning import ROW_MARK
from shardrun.mapping.data import Column, Data, as_list
from shardrun.storage import is_url
from shardrun.util.logs import log

JSON_LINES, PARQUET = TABLE_NAMES = "rows.jsonl", "rows.parquet"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def write_table(folder: Path, data: Data, names: list[str], from_: str | None, group: int) -> Path:
    """Write these columns, or with none the list's values. A row group has `group` rows, so a worker reads no more."""
    columns = {name: data.columns[name]() for name in names}
    with contextlib.suppress(ItemError):  # the job says which column may be meant
        if name := from_ and find_column(names, from_):
            columns[name] = _references(as_list(columns[name]))
    if names and not any(isinstance(each, list) for each in columns.values()):
        return _write_parquet(folder, columns, group)
    rows = data.values or [columns] * data.size
    if lists := {name: each if isinstance(each, list) else as_list(each) for name, each in columns.items()}:
        rows = [row and {key: lists[key][at] for key in map(str, row) if key in lists} for at, row in enumerate(rows)]
    with contextlib.suppress(UsageError):
        return _write_lines(folder, rows, lambda row: row)
    problem = UsageError("The list has values that JSON lacks, and only a table's columns keep their types.")
    try:
        if names:
            return _write_parquet(folder, columns, group)
    except UsageError as error:
        problem = error
    try:
        path = _write_lines(folder, rows, storable)
    except UsageError as error:
        raise UsageError(f"{problem}\n{error}") from None
    log.warning("%s\nSo the rows are given as JSON, with any dates and decimals as text.", problem)
    return path


def _write_lines(folder: Path, rows: list[Any], convert: Callable[[Any], Any]) -> Path:
    with (path := folder / JSON_LINES).open("w", encoding="utf-8") as file:
        for at, row in enumerate(rows):
            with contextlib.suppress(ItemError):
                if text := to_exact_json(convert(row)):
                    file.write(ROW_MARK * (len(rows) == 1) + text + "\n")
                    continue
            raise UsageError(f"Row {at} is {reprlib.repr(row)}. Convert such values, as with str, or leave them out.")
    return path


def _write_parquet(folder: Path, columns: dict[str, Column], group: int) -> Path:
    pa, arrays = arrow(), {}
    for name, column in columns.items():
        try:
            arrays[name] = _to_arrow(column) if isinstance(column, list) else column
            pa.parquet.write_table(pa.table({name: arrays[name][:0]}), pa.BufferOutputStream())
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            raise UsageError(f"The column {name!r} has no type that Parquet holds: {message_of(error)}.") from None
    pa.parquet.write_table(pa.table(arrays), path := folder / PARQUET, row_group_size=group)
    return path


def _to_arrow(cells: list[Any]) -> Any:
    """Arrow fits every cell to one type in silence: it cuts a time to its date, and adds keys to a dict."""
    cells = [os.fsdecode(cell) if isinstance(cell, os.PathLike) else cell for cell in cells]
    if (array := arrow().array(cells)).to_pylist() != cells:
        raise TypeError("its cells are of different types")
    return array


def _references(cells: list[Any]) -> list[Any]:
    """Return the cells as --from takes them. A path counts from the working folder, and not from the table's."""
    cells, keys = list(map(_reference, cells)), dict[type, str]({str: "path", bytes: "bytes"})
    if dict in (kinds := set(map(type, cells))) or kinds >= keys.keys():
        cells = [{keys[type(cell)]: cell} if type(cell) in keys else cell for cell in cells]
    return [{"bytes": None, "path": None} | cell if type(cell) is dict else cell for cell in cells]


def _reference(cell: Any) -> Any:
    if is_a(cell, "PIL.Image", "Image"):
        cell.save(file := io.BytesIO(), "PNG" if cell.mode in _PNG_MODES else "TIFF", compress_level=1)
        return file.getvalue()
    if isinstance(cell, dict) and cell.get("path") and not cell.get("bytes"):
        return cell | {"path": _reference(cell["path"])}
    place = os.fsdecode(cell) if isinstance(cell, os.PathLike) else cell.strip() if isinstance(cell, str) else ""
    return str(Path(os.path.expanduser(place)).absolute()) if place and not is_url(place) else cell
