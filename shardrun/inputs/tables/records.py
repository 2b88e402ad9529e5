"""Find where the rows of a text file end, and the fields in a row. The planner and the workers share this grammar.

Rows are found without decoding. That gives exact byte offsets, and keeps a bad byte from failing more than its row.
"""

import codecs
import enum
import functools
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from shardrun.errors import ItemError
from shardrun.inputs.decode.mixed_text import decode_unmixed, is_utf8
from shardrun.inputs.tables.table import Dialect

MAX_ROW_BYTES = 16 << 20

MARKS = (codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_WIDE = {"utf-16-le": "<u2", "utf-16-be": ">u2", "utf-32-le": "<u4", "utf-32-be": ">u4"}
_INSIDE_QUOTES = r'[^"]*+(?:""[^"]*+)*+'


class Kind(enum.IntEnum):
    """What a row is like. The first four values are the numbers of the groups in `_row_pattern`."""

    BLANK = 1
    PLAIN = 2
    QUOTED = 3
    MISQUOTED = 4
    UNCLOSED = 5
    TOO_LONG = 6


Record = tuple[int, int, int, int, bytes]
"""A row's kind, byte offset, first line, count of lines, and bytes with the line end. A class would halve the speed."""


def records(blocks: Iterable[bytes], dialect: Dialect, offset: int = 0, line: int = 1) -> Iterator[Record]:
    """Yield every row, blank ones too. Stop after one that is unclosed or too long."""
    match_row = _row_pattern(dialect).match
    width = len("\n".encode(dialect.encoding))
    plain, data = Kind.PLAIN.value, b""
    for block in chain(blocks, [b""]):
        data += block
        units = _units(data, dialect.encoding)
        if not block and data:
            units += b"" if units.endswith((b"\n", b"\r")) and len(data) % width == 0 else b"\n"
        # A row that touches the end of a block waits for the next: its CR may be half of a CRLF.
        start, limit = 0, len(units) - bool(block)
        while (found := match_row(units, start)) and (end := found.end()) <= limit:
            kind = found.lastindex or plain
            lines = 1 if kind <= plain else _count_lines(found[0])
            raw = data[start * width : end * width]
            if len(raw) > MAX_ROW_BYTES:
                break
            yield kind, offset + start * width, line, lines, raw
            start, line = end, line + lines
        data, offset = data[start * width :], offset + start * width
        if len(data) > MAX_ROW_BYTES or (data and not block):
            is_open = not found and re.search(rb"[\r\n]", units[start:])
            yield Kind.UNCLOSED if is_open else Kind.TOO_LONG, offset, line, 1, data
            return


def _count_lines(row: bytes) -> int:
    return row.count(b"\n") + (row.count(b"\r") - row.count(b"\r\n") if 13 in row else 0)


def _units(data: bytes, encoding: str) -> bytes:
    """Return one byte for each code unit, so that one pattern serves every encoding. ASCII stays, and a mark is 255."""
    if encoding not in _WIDE:
        return data
    import numpy as np

    unit = np.dtype(_WIDE[encoding])
    units = np.frombuffer(data, unit, len(data) // unit.itemsize)
    return bytes((np.minimum(units, 254).astype("u1") + (units == 0xFEFF)).data)


@functools.cache
def _row_pattern(dialect: Dialect) -> re.Pattern[bytes]:
    delimiter = re.escape(dialect.delimiter)
    kinds = [rf"[ \t\x1a{delimiter}]*+", r'[^"\r\n]*+' if dialect.quotes else r"[^\r\n]*+"]
    if dialect.quotes:
        mark = r"\xff" if dialect.encoding in _WIDE else r"\xef\xbb\xbf"  # where files were joined
        opening, bare = _opening(dialect), rf"[^\r\n{delimiter}]*+"
        # Many tab-separated files do not quote at all, and a quote inside a bare field identifies those.
        sound = r'[^\r\n\t"]*+' if dialect.delimiter == "\t" else bare
        for after_closing, unquoted in ((_spaces(dialect), sound), (bare, bare)):
            field = rf'(?>{opening}{_INSIDE_QUOTES}"{after_closing}|(?!{opening}){unquoted})'
            kinds.append(rf'(?:{mark}(?="))?+{field}(?:{delimiter}{field})*')
    return re.compile(("(?:" + "|".join(f"({kind})" for kind in kinds) + r")(?:\r\n?|\n)").encode())


@functools.cache
def _field_pattern(dialect: Dialect) -> re.Pattern[str]:
    delimiter = re.escape(dialect.delimiter)
    quoted = rf'{_opening(dialect)}({_INSIDE_QUOTES})"{_spaces(dialect)}'
    return re.compile(rf"{quoted}{delimiter}|([^{delimiter}]*+){delimiter}")


def _opening(dialect: Dialect) -> str:
    return ' *+"' if dialect.spaced else '"'


def _spaces(dialect: Dialect) -> str:
    return "" if dialect.delimiter == " " else " *+"


def text_of(raw: bytes, dialect: Dialect, errors: str = "strict") -> str:
    """Decode a row. Joined files have a byte-order mark at the start of each part, and a part may be in UTF-8."""
    codec = dialect.encoding
    if not codec.startswith("utf-") and not raw.isascii() and is_utf8(raw, codec):
        codec = "utf-8"
    text = decode_unmixed(raw, codec) if errors == "strict" else raw.decode(codec, errors)
    return text.removesuffix("\n").removesuffix("\r").removeprefix("\ufeff")


def fields_of(text: str, dialect: Dialect) -> list[str]:
    """Split a row into fields. The csv module would need its size limit raised for the user's code too."""
    if dialect.quotes and '"' in text:
        found = _field_pattern(dialect).findall(text + dialect.delimiter)
    elif dialect.spaced:
        found = [("", bare) for bare in text.split(dialect.delimiter)]
    else:
        return text.split(dialect.delimiter)
    space = " " if dialect.spaced else ""
    return [quoted.replace('""', '"') or bare.removeprefix(space) for quoted, bare in found]


def refusal(record: Record, name: str) -> ItemError:
    """Say what is wrong with a row that is misquoted, unclosed or too long."""
    kind, _, line, lines, raw = record
    where, limit = f"{name}, line {line}", f"{MAX_ROW_BYTES >> 20} MiB"
    if kind == Kind.TOO_LONG:
        fix = "Shorten or remove it."
        if raw.lstrip().startswith(b"["):
            fix = "If it is one JSON array, put each value on a line: jq -c '.[]'"
        return ItemError(f"{where}: the row is larger than {limit}, the most that a row may be.\n{fix}")
    if kind == Kind.UNCLOSED:
        cause = "a quote is not closed within " + limit if len(raw) > MAX_ROW_BYTES else "a quote is never closed"
    elif lines > 1:
        cause = f"a quote is not closed where a field ends, so the row seems to run on to line {line + lines - 1}"
    else:
        cause = "a quote is in the middle of a field"
    fix = 'Enclose the whole field in quotes, and write each quote inside it twice ("").'
    if b'\\"' in raw[:4096]:
        fix = "Quotes seem to be written as \\\". Export the table with doubled quotes (in Spark: escape='\"')."
    return ItemError(f"{where}: {cause}.\n{fix}")
