"""Read the rows of one piece of a text table."""

import contextlib
import json
import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO

from shardrun.errors import ItemError
from shardrun.inputs.tables import streams
from shardrun.inputs.tables.headers import repeats_header
from shardrun.inputs.tables.records import Kind, Record, fields_of, records, refusal, text_of
from shardrun.inputs.tables.table import RowRange, Table
from shardrun.util.humanize import counted


def read_text(file: BinaryIO, name: str, table: Table, piece: RowRange, start: int = 0) -> Iterator[Any]:
    count = 0
    with streams.reporting_damage(name):
        for count, record in enumerate(_rows(file, name, table, piece), 1):
            if count > piece.rows:
                break
            if count > start:
                yield _value(record, name, table)
    if count != piece.rows:
        raise changed(name)


def is_intact(file: BinaryIO, table: Table, piece: RowRange) -> bool:
    """Whether the piece's rows still have their planned checksum, whatever has happened to the rest of the file."""
    checksum = 0
    with contextlib.suppress(ItemError), streams.reporting_damage(""):
        for record in _rows(file, "", table, piece):
            checksum = zlib.crc32(record[-1], checksum)
    return checksum == piece.checksum


def _rows(file: BinaryIO, name: str, table: Table, piece: RowRange) -> Iterator[Record]:
    end = piece.offset
    for record in records(streams.blocks(file, piece.offset, piece.size), table.dialect, piece.offset, piece.line):
        end += len(record[-1])
        if record[0] != Kind.BLANK or table.format == "lines":
            yield record
    if end != piece.end:
        raise changed(name)


def changed(name: str) -> ItemError:
    return ItemError(f"{name} has changed since its pieces were planned.\nRestore it, or use another output folder.")


def _value(record: Record, name: str, table: Table) -> Any:
    kind, _, line, _, raw = record
    if kind >= Kind.MISQUOTED:
        return refusal(record, name)
    try:
        text = text_of(raw, table.dialect)
        if table.format == "csv":
            return _by_column(raw, fields_of(text, table.dialect), table)
        return json.loads(text) if table.format == "jsonl" else text
    except UnicodeDecodeError as error:
        fix = "Fix it, or name the file's encoding with --encoding"
        cause = f"the row is not valid {table.dialect.encoding} ({error.reason}). {fix}"
    except json.JSONDecodeError as error:
        cause = f"the row is not valid JSON ({error.msg.removesuffix(' at')} at character {error.colno})"
    except (ValueError, RecursionError) as error:
        cause = str(error)
    return ItemError(f"{name}, line {line}: {cause}.")


def _by_column(raw: bytes, fields: list[str], table: Table) -> dict[str, str]:
    columns = table.columns or []
    extra = fields[len(columns) :]
    if len(fields) < len(columns) or len(extra) > table.dialect.padding or any(map(str.strip, extra)):
        fix = f". Put quotes around a field that holds {table.dialect.delimiter!r}" if extra else ""
        if len(columns) == 1 and table.dialect.delimiter != "\t":
            fix += ", or pass --delimiter tab"
        raise ValueError(f"the row has {counted(len(fields), 'field')} where the table has {len(columns)}{fix}")
    if repeats_header(raw, fields, columns):
        raise ValueError("the row repeats the header, as happens when files are joined")
    return dict(zip(columns, fields, strict=False))
