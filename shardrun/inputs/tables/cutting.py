"""Cut the rows of a text table into pieces."""

import re
import zlib
from collections.abc import Iterable
from dataclasses import replace

from shardrun.errors import UsageError
from shardrun.inputs.tables import encodings
from shardrun.inputs.tables.layout import Layout
from shardrun.inputs.tables.quoting import Quoting
from shardrun.inputs.tables.records import Kind, Record, text_of
from shardrun.inputs.tables.table import RowRange, Table
from shardrun.util.logs import log

# A piece of compressed text is read by decompressing all that comes before it. Past both limits that is too slow.
MAX_COMPRESSED_PIECES = 16
MAX_COMPRESSED_OFFSET = 32 << 20

_TOTAL = re.compile(r'[\s",;|]*(?:grand total|totals?|sum|summe|gesamt):?"?\s*[,;|\t]', re.IGNORECASE)


def add_pieces(
    table: Table, found: Iterable[Record], layout: Layout, *, name: str, size: int, compression: str | None
) -> tuple[Table, list[bytes]]:
    """Return the table with further pieces of `size` rows, and a sample of those rows for `encodings.from_rows`."""
    pieces, total, quoting = list(table.pieces), table.rows, Quoting(layout, name)
    sample, wanted = [b""], encodings.SAMPLE_BYTES  # the empty row stands in for the file's first
    blank = None if table.format == "lines" else Kind.BLANK.value
    plain, first_line = Kind.PLAIN.value, layout.first_line
    count, start, start_line, checksum, last_offset, last = 0, 0, 0, 0, 0, b""
    for record in found:
        kind, offset, line, _, raw = record
        if wanted > 0 and not raw.isascii():
            sample.append(raw)
            wanted -= len(raw)
        if kind > plain:
            quoting.check(record)
        if kind == blank or line < first_line:
            continue
        if count == size:
            pieces.append(RowRange(len(pieces), total, count, start, offset - start, start_line, checksum))
            total, count = total + size, 0
        if not count:
            if compression and len(pieces) >= MAX_COMPRESSED_PIECES and offset > MAX_COMPRESSED_OFFSET:
                raise UsageError(
                    f"{name} is compressed, so each of its many pieces would be unpacked from the file's start.\n"
                    f"Unpack it ({compression} -dk), or raise --split to make {MAX_COMPRESSED_PIECES} pieces at most."
                )
            start, start_line, checksum = offset, line, 0
        count, checksum, last_offset, last = count + 1, zlib.crc32(raw, checksum), offset, raw
    quoting.finish()
    if count:
        pieces.append(RowRange(len(pieces), total, count, start, last_offset + len(last) - start, start_line, checksum))
    if table.format == "csv" and _TOTAL.match(text_of(last, layout.dialect, "replace")):
        log.warning("%s ends in what looks like a total. It is read as a row.", name, extra={"once": True})
    return replace(table, rows=total + count, pieces=pieces, dialect=layout.dialect), sample
