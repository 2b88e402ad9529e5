"""All of a job's results as one .jsonl, .csv or .parquet file, written in flat memory."""

import csv
import errno
import io
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from shardrun.errors import ItemError, UsageError
from shardrun.formats import column_types, piece_file
from shardrun.formats.column_types import ArrowType, arrow
from shardrun.formats.depth import from_json
from shardrun.formats.encode import TEXT_EXTENSIONS, extension_of, to_json
from shardrun.formats.piece_file import Line, Shape
from shardrun.util.atomic_write import writing
from shardrun.util.disk_dict import Spool, cannot_write
from shardrun.util.humanize import counted
from shardrun.util.logs import log

InputTypes = Mapping[str, Sequence[ArrowType | None]]
"""The types that each kept column has in the inputs. None stands for an input without types, such as CSV."""

_GROUP_BYTES = 8 << 20
_GROUP_ROWS = 1 << 14
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"\s*[+-](?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)


class Beside(NamedTuple):
    """The columns of an input table that every record begins with, and the prefix of the names after them."""

    columns: Collection[str] = ()
    prefix: str = ""
    metadata: Mapping[bytes, bytes] | None = None
    """That of the table's schema, where pandas and `datasets` note their own types."""


def write_records(
    records: Iterable[Line],
    path: Path,
    input_types: Callable[[], InputTypes] = dict,
    flat: bool = False,
    beside: Beside | None = None,
) -> int:
    """Write the records in the format that the extension names, and count them. The file is whole or absent.

    Unless they are `flat`, a table has the column `result` even if every one has failed.
    """
    if (suffix := path.suffix.lower()) not in (".jsonl", ".csv", ".parquet"):
        raise UsageError(f"Cannot tell which format {path.name} should have. End its name in .jsonl, .csv or .parquet.")
    if suffix == ".parquet":
        arrow()
    beside = beside or Beside()
    try:
        with writing(path) as file:
            if suffix == ".jsonl":
                return sum(1 for record in records if file.write(to_json(record).encode() + b"\n"))
            # Records wait beside the file, since TMPDIR is often small or held in memory.
            if suffix == ".csv":
                return _write_csv(records, file, Spool(path.parent), flat, beside)
            return _write_parquet(records, file, Spool(path.parent), flat, beside, input_types())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise cannot_write(error, path.parent) from None


def _in_order(shapes: dict[str, Shape], flat: bool, beside: Beside) -> dict[str, Shape]:
    own = {name.removeprefix(beside.prefix): shape for name, shape in shapes.items() if name not in beside.columns}
    ordered = piece_file.in_order(own or {"item": None})
    if flat and "result" not in own:
        del ordered["result"]
    given = {name: "text" if shapes.get(name) is None else shapes[name] for name in beside.columns}
    return given | {beside.prefix + name: shape for name, shape in ordered.items()}


def _write_csv(records: Iterable[Line], file: BinaryIO, spool: Spool[Line], flat: bool, beside: Beside) -> int:
    """Write CSV. Its header needs every key, so the rows wait in the spool until the last has been seen."""
    names: dict[str, Shape] = {}
    result = None if (name := beside.prefix + "result") in beside.columns else name
    for record in records:
        names.update(dict.fromkeys(record))
        spool.add({name: _cell(value, name == result) for name, value in record.items()})
    columns = list(_in_order(names, flat, beside))
    # Without the byte-order mark, Excel reads UTF-8 as the local code page.
    text = io.TextIOWrapper(file, "utf-8-sig", "backslashreplace", newline="")
    writer = csv.writer(text)
    guarded = Counter[str]()
    for cells in chain([{name: name for name in columns}], spool.scan()):
        for name, cell in cells.items():
            if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
                cells[name] = "'" + cell
                guarded[name] += 1
        writer.writerow([cells.get(name, "") for name in columns])
    text.detach()
    if guarded:
        template = "%s in %s got a leading apostrophe, so that a spreadsheet sees no formula. %s"
        advice = "For exact values, as for a join, collect to .jsonl or .parquet."
        log.warning(template, counted(guarded.total(), "cell"), ", ".join(map(repr, guarded)), advice)
    return len(spool)


def _cell(value: Any, is_result: bool) -> str:
    if not isinstance(value, str | dict | list):
        value = piece_file.storable(value)  # a date or a path becomes text
    if isinstance(value, str):
        return value
    return "" if value is None and not is_result else to_json(value)


def _write_parquet(
    records: Iterable[Line], file: BinaryIO, spool: Spool[Line], flat: bool, beside: Beside, stated: InputTypes
) -> int:
    """Write Parquet. Its schema depends on every record, so they wait in the spool until the last has been seen."""
    types = {
        name: column_types.common_type(kinds) for name, kinds in stated.items() if all(one is not None for one in kinds)
    }
    types = {name: kind for name, kind in types.items() if kind is not None}
    widened = [name for name in types if len(stated[name]) > 1]
    settled = types.keys() - widened
    shapes: dict[str, Shape] = {}
    for record in records:
        rest = piece_file.storable({name: None if name in settled else value for name, value in record.items()})
        piece_file.add_shapes(shapes, rest)
        spool.add(rest | {name: record.get(name) for name in settled})
    group_rows = max(1, _GROUP_ROWS // max(1, len(shapes) // 16))  # a missing column takes memory too
    for group in spool.groups(_GROUP_BYTES, group_rows) if widened else ():
        types = {name: kind for name, kind in types.items() if name not in widened or _fits(group, name, kind)}
    shapes = _in_order((shapes or {beside.prefix + "item": None}) | dict.fromkeys(types, "typed"), flat, beside)
    for name, shape in shapes.items():
        if _holds_json(shape):
            log.warning("The column %r holds values of different types, so they are written as JSON text.", name)
        elif name not in types and any(kind is not None for kind in stated.get(name, ())):
            log.warning("The column %r has different types in the inputs, so it is written as in JSON Lines.", name)
    piece_file.write_groups(file, spool.groups(_GROUP_BYTES, group_rows), shapes, types, beside.metadata)
    return len(spool)


def _fits(group: list[Line], name: str, kind: ArrowType) -> bool:
    """Whether this type holds the column's values. Arrow's common type may not: for int64 and uint64 it is int64."""
    try:
        column_types.from_values([record.get(name) for record in group], kind)
    except (ValueError, TypeError, OverflowError):
        return False
    return True


def _holds_json(shape: Shape) -> bool:
    if isinstance(shape, dict):
        return any(map(_holds_json, shape.values()))
    return _holds_json(shape[1]) if isinstance(shape, list) else bool(shape == "json")


def can_decode(suffix: str) -> bool:
    return extension_of(suffix) in _DECODERS


def decode_output(data: bytes, suffix: str) -> Any:
    """Return the result that an output file holds, or raise `ItemError`. Nothing is ever unpickled."""
    extension = extension_of(suffix)
    if extension not in _DECODERS:
        raise ItemError(f"A {suffix} output cannot go into a table. Only .json, text, .npy and .npz can.")
    try:
        return _DECODERS[extension](data)
    except (ValueError, EOFError, RecursionError, zipfile.BadZipFile, zlib.error) as error:
        raise ItemError(f"The output cannot be read as .{extension}: {error}") from None


def _text(data: bytes) -> str:
    return data.decode("utf-8-sig", "surrogateescape")


def _npy(data: bytes) -> Any:
    from numpy.lib.format import read_array

    return read_array(io.BytesIO(data), allow_pickle=False)


def _npz(data: bytes) -> dict[str, Any]:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        return {name.removesuffix(".npy"): _npy(archive.read(name)) for name in archive.namelist()}


_DECODERS: dict[str, Callable[[bytes], Any]] = {"json": from_json, "npy": _npy, "npz": _npz}
_DECODERS |= dict.fromkeys(TEXT_EXTENSIONS, _text)
