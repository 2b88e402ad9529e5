"""Plan pieces for the rows that were appended to a text table. The earlier pieces stay as they are."""

from collections.abc import Iterator
from dataclasses import replace
from typing import BinaryIO

from shardrun.inputs.decode.mixed_text import is_utf8
from shardrun.inputs.decode.text import CODE_PAGES, best_code_page, warn_of_guess
from shardrun.inputs.tables import encodings, streams
from shardrun.inputs.tables.cutting import add_pieces
from shardrun.inputs.tables.headers import NotAppendedError, under_one_header
from shardrun.inputs.tables.layout import Layout
from shardrun.inputs.tables.quoting import LiteralQuotesError
from shardrun.inputs.tables.records import Kind, Record, records
from shardrun.inputs.tables.table import Table, TableOptions


def extend_text(file: BinaryIO, name: str, table: Table, rows: int, options: TableOptions) -> Table:
    """Return the table with pieces for its new rows. The file must start with the bytes that it was planned from.

    The new rows decide the encoding if the earlier ones are ASCII, and the quoting if the earlier ones have no quote.
    """
    columns, codec, compression = table.columns or [], table.dialect.encoding, streams.compression(file)

    def earlier_blocks() -> Iterator[bytes]:
        return streams.blocks(file, 0, table.pieces[-1].end)

    def extended(quotes: bool) -> tuple[Table, list[bytes]]:
        names = () if options.header == 0 else columns
        layout = Layout(replace(table.dialect, quotes=quotes), len(columns), names=names)
        found = _new_records(file, table, layout)
        return add_pieces(table, found, layout, name=name, size=rows, compression=compression)

    with streams.reporting_damage(name):
        try:
            grown, sample = extended(table.dialect.quotes)
        except LiteralQuotesError as error:
            if any(b'"' in block for block in earlier_blocks()):
                problem = f"the quotes on line {error} do not enclose a field, as those before do"
                raise NotAppendedError(problem, "Quote that field") from None
            error.warn(name)
            grown, sample = extended(quotes=False)
        if not options.encoding and codec in CODE_PAGES:
            _require_code_page(sample, codec)
        elif not options.encoding and codec == "utf-8":
            guess = encodings.from_rows(sample, name)
            if guess != codec and all(map(bytes.isascii, earlier_blocks())):
                warn_of_guess(guess, name, encodings.OVERRIDE)
                return replace(grown, dialect=replace(grown.dialect, encoding=guess))
    return grown


def _require_code_page(rows: list[bytes], codec: str) -> None:
    data = b"".join(row for row in rows if not is_utf8(row, codec))
    other = best_code_page(data, codec, lead=0.1)
    if data.decode(other, "replace") != data.decode(codec, "replace"):
        raise NotAppendedError(f"its new rows look like {other}, not {codec}", "Convert those rows to UTF-8")


def _new_records(file: BinaryIO, table: Table, layout: Layout) -> Iterator[Record]:
    """Return the records after the last piece. That piece is read too, to check that it still ends where it did."""
    last = table.pieces[-1]
    found = records(streams.blocks(file, last.offset), layout.dialect, last.offset, last.line)
    found, end, count = under_one_header(found, layout, last.end), last.end, 0
    for kind, offset, line, _, raw in found:
        count += kind != Kind.BLANK or table.format == "lines"
        if offset + len(raw) >= end:
            if count != last.rows:
                break
            if raw[end - offset :].strip(b"\r\n\0"):  # the zeros of a line end in UTF-16
                fix = "If a new row has joined it, put a line break there"
                raise NotAppendedError(f"line {line} had no line end, and is now longer", fix)
            return found
    raise NotAppendedError("its earlier rows are no longer where they were", "Put them back")
