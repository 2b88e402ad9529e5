"""Write the caller's rows as a table: Parquet for typed columns, and JSON Lines for Python's own objects."""

import contextlib
import io
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from shardrun.errors import ItemError, UsageError, message_of
from shardrun.formats.column_types import arrow
from shardrun.formats.encode import is_a, to_exact_json, to_json
from shardrun.inputs.tables.columns import find_column
from shardrun.mapping.data import Column, Data, as_list
from shardrun.storage import is_url
from shardrun.util.logs import log

JSON_LINES, PARQUET = TABLE_NAMES = "rows.jsonl", "rows.parquet"
_PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")


def write_table(folder: Path, data: Data, names: list[str], from_: str | None, group: int) -> Path:
    """Write these columns, or with none the list's values. A row group has `group` rows, so a worker reads no more."""
    if not names:
        return _write_lines(folder, data.values, to_json)
    columns = {name: data.columns[name]() for name in names if data.columns}
    rows = [{str(key): cell for key, cell in (row or {}).items() if str(key) in names} for row in data.values]
    columns = columns or {name: as_list(row.get(name) for row in rows) for name in names}
    with contextlib.suppress(ItemError):  # the job says which column may be meant
        if name := from_ and find_column(names, from_):
            columns[name] = _references(as_list(columns[name]))
    if not any(isinstance(each, list) for each in columns.values()):
        return _write_parquet(folder, columns, group)
    lists = {name: as_list(column) for name, column in columns.items()}
    rows = [{name: lists[name][at] for name in (rows[at] if rows else names)} for at in range(data.size)]
    lines = [None if given is None else row for row, given in zip(rows, data.values or rows, strict=True)]
    with contextlib.suppress(UsageError):
        return _write_lines(folder, lines, to_exact_json)
    try:
        return _write_parquet(folder, columns, group)
    except UsageError as error:
        with contextlib.suppress(UsageError):
            path = _write_lines(folder, lines, to_json)
            log.warning("%s\nSo the rows are given as JSON, with any dates and decimals as text.", error)
            return path
        raise UsageError(f"{error}\nConvert it, as with astype(str), or leave it out.") from None


def _write_lines(folder: Path, rows: Iterable[Any], encode: Callable[[Any], str | None]) -> Path:
    with (path := folder / JSON_LINES).open("w", encoding="utf-8") as file:
        for at, row in enumerate(rows):
            try:
                text = encode(row)
            except ItemError:
                text = None
            if text is None:
                kinds = "texts, numbers, lists and dicts of those, or else paths, bytes and images"
                raise UsageError(f"Row {at} ({type(row).__name__}) cannot be written to a table. It takes {kinds}.")
            file.write(text + "\n")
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
    if {str, bytes} <= set(map(type, cells)):
        raise TypeError("it mixes text and bytes")  # which Arrow would make all bytes
    return arrow().array([os.fsdecode(cell) if isinstance(cell, os.PathLike) else cell for cell in cells])


def _references(cells: list[Any]) -> list[Any]:
    """Return the cells as --from takes them. A path counts from the working folder, and not from the table's."""
    cells = list(map(_reference, cells))
    if len(set(map(type, cells)) & {str, bytes, dict}) > 1:
        keys: dict[type, str] = {str: "path", bytes: "bytes"}
        return [{keys[type(cell)]: cell} if type(cell) in keys else cell for cell in cells]
    return cells


def _reference(cell: Any) -> Any:
    if is_a(cell, "PIL.Image", "Image"):
        cell.save(file := io.BytesIO(), "PNG" if cell.mode in _PNG_MODES else "TIFF", compress_level=1)
        return file.getvalue()
    if isinstance(cell, dict) and cell.get("path") and not cell.get("bytes"):
        return cell | {"path": _reference(cell["path"])}
    place = os.fsdecode(cell).strip() if isinstance(cell, str | os.PathLike) else ""
    return str(Path(os.path.expanduser(place)).absolute()) if place and not is_url(place) else cell
