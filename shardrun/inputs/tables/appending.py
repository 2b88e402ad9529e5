"""Plan pieces for the rows that were appended to a text table. The earlier pieces stay as they are."""

from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from shardrun.inputs.decode.mixed_text import is_utf8
from shardrun.inputs.decode.text import CODE_PAGES, best_code_page, warn_of_guess
from shardrun.inputs.tables import encodings, streams
from shardrun.inputs.tables.cutting import Cutter
from shardrun.inputs.tables.headers import NotAppendedError, under_one_header
from shardrun.inputs.tables.layout import Layout
from shardrun.inputs.tables.quoting import LiteralQuotesError
from shardrun.inputs.tables.records import Kind, Record, records
from shardrun.inputs.tables.table import Dialect, Table, TableOptions


def extend_text(file: BinaryIO, name: str, table: Table, rows: int, options: TableOptions) -> Table:
    """The caller has seen to it that the file starts with the bytes that `table` was planned from.

    What the earlier rows left open, the encoding if they are ASCII and the quoting if they have no quote, the new
    rows decide.
    """
    last, dialect = table.pieces[-1], table.dialect
    cutter = Cutter(name, table.format, rows, streams.compression(file))

    def earlier_blocks() -> Iterator[bytes]:
        return streams.blocks(file, 0, last.end)

    def extended(dialect: Dialect) -> Table:
        columns = table.columns or []
        layout = Layout(dialect, len(columns), names=columns if options.header != 0 else ())
        new = list(cutter.cut(_new_records(file, table, layout), layout, last.number + 1, table.rows))
        count = table.rows + sum(piece.rows for piece in new)
        return replace(table, rows=count, pieces=table.pieces + new, dialect=dialect)

    with streams.reporting_damage(name):
        try:
            grown = extended(dialect)
        except LiteralQuotesError as error:
            if any(b'"' in block for block in earlier_blocks()):
                raise NotAppendedError(
                    f"the quotes on line {error} do not enclose a field, as those before do", "Quote that field"
                ) from None
            error.warn(name)
            grown = extended(replace(dialect, quotes=False))
        if not options.encoding and dialect.encoding in CODE_PAGES:
            _require_code_page(cutter.sample, dialect.encoding)
        if options.encoding or dialect.encoding != "utf-8":
            return grown
        encoding = encodings.from_rows(cutter.sample, name)
        if encoding == dialect.encoding or not all(map(bytes.isascii, earlier_blocks())):
            return grown
    warn_of_guess(encoding, name, encodings.OVERRIDE)
    return replace(grown, dialect=replace(grown.dialect, encoding=encoding))


def _require_code_page(rows: list[bytes], codec: str) -> None:
    data = b"".join(row for row in rows if not is_utf8(row, codec))
    other = best_code_page(data, codec, lead=0.1)
    if data.decode(other, "replace") != data.decode(codec, "replace"):
        raise NotAppendedError(f"its new rows look like {other}, not {codec}", "Convert those rows to UTF-8")


def _new_records(file: BinaryIO, table: Table, layout: Layout) -> Iterator[Record]:
    """Read from the last piece on, to see that its last row still ends where it did."""
    last = table.pieces[-1]
    found = records(streams.blocks(file, last.offset), layout.dialect, last.offset, last.line)
    found, end, count = under_one_header(found, layout, last.end), last.end, 0
    for kind, offset, line, _, raw in found:
        count += kind != Kind.BLANK or table.format == "lines"
        if offset + len(raw) >= end:
            if count != last.rows:
                break
            if raw[end - offset :].strip(b"\r\n\0"):  # the zeros of a line end in UTF-16
                raise NotAppendedError(
                    f"line {line} had no line end, and is now longer",
                    "If a new row has joined it, put a line break there",
                )
            return found
    raise NotAppendedError("its earlier rows are no longer where they were", "Put them back")
