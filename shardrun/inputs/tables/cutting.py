"""Cut the rows of a text table into pieces."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from shardrun.errors import UsageError
from shardrun.inputs.tables import encodings
from shardrun.inputs.tables.layout import Layout
from shardrun.inputs.tables.quoting import Quoting
from shardrun.inputs.tables.records import Kind, Record
from shardrun.inputs.tables.table import Format, RowRange

# A piece of compressed text is read by decompressing all that comes before it. Past both limits that is too slow.
MAX_COMPRESSED_PIECES = 16
MAX_COMPRESSED_OFFSET = 32 << 20


@dataclass
class Cutter:
    name: str
    format: Format
    rows: int
    compression: str | None
    sample: list[bytes] = field(default_factory=lambda: [b""])
    """For `encodings.from_rows`: the first rows that are not ASCII, after a stand-in for the very first."""
    last_row: bytes = b""

    def cut(self, found: Iterable[Record], layout: Layout, number: int = 0, first_row: int = 0) -> Iterator[RowRange]:
        """Yield the pieces, of which the first has this `number` and `first_row`."""
        blank = None if self.format == "lines" else Kind.BLANK.value
        plain, size, first_line, wanted = Kind.PLAIN.value, self.rows, layout.first_line, encodings.SAMPLE_BYTES
        count, start, start_line, checksum, last_offset, last = 0, 0, 0, 0, 0, b""
        quoting = Quoting(layout, self.name)
        for record in found:
            kind, offset, line, _, raw = record
            if wanted > 0 and not raw.isascii():
                self.sample.append(raw)
                wanted -= len(raw)
            if kind > plain:
                quoting.check(record)
            if kind == blank or line < first_line:
                continue
            if count == size:
                yield RowRange(number, first_row, size, start, offset - start, start_line, checksum)
                number, first_row, count = number + 1, first_row + size, 0
            if not count:
                self._check_reach(number, offset)
                start, start_line, checksum = offset, line, 0
            count, checksum, last_offset, last = count + 1, zlib.crc32(raw, checksum), offset, raw
        quoting.finish()
        self.last_row = last
        if count:
            yield RowRange(number, first_row, count, start, last_offset + len(last) - start, start_line, checksum)

    def _check_reach(self, number: int, offset: int) -> None:
        if self.compression and number >= MAX_COMPRESSED_PIECES and offset > MAX_COMPRESSED_OFFSET:
            raise UsageError(
                f"{self.name} is compressed, so each of its many pieces would be unpacked from the file's start.\n"
                f"Unpack it ({self.compression} -dk), or raise --split to make {MAX_COMPRESSED_PIECES} pieces at most."
            )
