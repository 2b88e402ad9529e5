"""Detect a CSV file's delimiter and header from its first rows, and refuse a file where they are ambiguous."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from typing import NamedTuple

from shardrun.errors import UsageError
from shardrun.inputs.tables.columns import unique_names
from shardrun.inputs.tables.records import Kind, Record, fields_of, refusal, text_of
from shardrun.inputs.tables.table import Dialect, TableOptions
from shardrun.util.logs import log

ReadRows = Callable[[Dialect], Iterator[Record]]
"""A function that reads the file's rows from its start, in a given dialect."""

_SAMPLE_ROWS = 200
_DELIMITERS = {",": "','", ";": "';'", "\t": "tab", "|": "'|'"}
_SPELLED = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "pipe": "|", "space": " "}
NUMBER = re.compile(r"\s*[-+$€£]?\.?\d[\d.,:/ T-]*(?:[eE][-+]?\d+)?[%Z]?\s*")  # dates and times too
_ADDRESS = re.compile(r"\w+://\S+|\S+@\S+\.\w+|.+\.(?:jpe?g|png|tiff?|wav|mp[34]|flac|pdf|txt|npy|gz)", re.IGNORECASE)
_YEAR = re.compile(r"(?:1[89]|2[01])\d\d")
_DATE = re.compile(r"\d{4}([-/])\d\d?(?:\1\d\d?)?|\d\d?([-/.])\d\d?\2(?:\d\d){1,2}|\d\d?/\d{4}")
MISSING = frozenset({"", "na", "n/a", "nan", "null", "none", "-", "?", "inf", "#n/a"})


class _Row(NamedTuple):
    line: int
    cells: list[str]
    record: Record
    after_blank: bool

    @property
    def filled(self) -> set[int]:
        return {place for place, cell in enumerate(self.cells) if cell.strip()}


@dataclass(frozen=True)
class Layout:
    """What the first rows of a text table show: its dialect, its header, and where its data begins."""

    dialect: Dialect
    width: int = 0
    header: Record | None = None
    first_line: int = 1
    """Lines before this one are not rows."""
    names: Sequence[str] = ()
    """The header's cells, perhaps in an encoding that is only a first guess."""

    def columns(self, encoding: str, name: str) -> list[str]:
        cells = [""] * self.width
        if self.header:
            try:
                text = text_of(self.header[-1], replace(self.dialect, encoding=encoding))
            except UnicodeDecodeError:
                fix = "Save the file as UTF-8, or name its encoding with --encoding."
                raise UsageError(f"{name}, line {self.header[2]}: the header is not valid {encoding}.\n{fix}") from None
            cells = [cell.strip() for cell in fields_of(text, self.dialect)[: self.width]]
        return unique_names(cells, name, unnamed="column{}")


def find_layout(scan: ReadRows, base: Dialect, name: str, options: TableOptions, is_tsv: bool) -> Layout:
    opening = next((text_of(record[-1], base, "replace") for record in scan(replace(base, quotes=False))), "")
    hint = re.fullmatch(r'"?sep=([\t -~])"?[,;\t]*', opening, re.IGNORECASE)  # Excel's delimiter hint
    start = options.header or (2 if hint else 1)
    stated = options.delimiter or (hint[1] if hint else None)
    delimiter = _stated(stated) if stated else _find_delimiter(scan, base, name, start, is_tsv)
    dialect = replace(base, delimiter=delimiter)
    rows = _sample(scan, dialect, start, name)
    if options.header and (not rows or rows[0].line != options.header):
        raise UsageError(
            f"{name} has no row that starts on line {options.header}. Check --header, which counts from 1."
        )
    if not rows:
        return Layout(dialect, first_line=start)
    top = rows[_find_header(rows, name) if options.header is None else 0]
    if delimiter != " " and _is_spaced(top, dialect):
        dialect = replace(dialect, spaced=True)
    rows = _sample(scan, dialect, top.line, name)
    if options.header == 0:
        return Layout(dialect, Counter(len(row.cells) for row in rows).most_common(1)[0][0], first_line=start)
    if options.header is None:
        _check_header(rows, name)
    return _under_header(rows, dialect, name)


def _under_header(rows: list[_Row], dialect: Dialect, name: str) -> Layout:
    header, *body = rows
    kind, _, line, lines, _ = header.record
    if kind >= Kind.MISQUOTED and dialect.delimiter != "\t":
        raise refusal(header.record, name)
    # A delimiter at the end of each line, the header's or only the rows', makes no column.
    width = 1 + max((place for row in rows for place in row.filled if place < len(header.cells)), default=0)
    most = len(header.cells)
    if body and all(len(row.cells) > most and max(row.filled, default=0) < width for row in body):
        most = min(len(row.cells) for row in body)
    return Layout(replace(dialect, padding=most - width), width, header.record, line + lines, header.cells[:width])


def _stated(delimiter: str) -> str:
    delimiter = _SPELLED.get(delimiter.lower(), delimiter)
    if len(delimiter) != 1 or not delimiter.isascii() or delimiter in '"\r\n':
        raise UsageError(f"--delimiter takes one ASCII character such as ';', or the word tab, not {delimiter!r}.")
    return delimiter


def _sample(scan: ReadRows, dialect: Dialect, start: int, name: str) -> list[_Row]:
    rows, after_blank = [], False
    for record in islice((record for record in scan(dialect) if record[2] >= start), 10 * _SAMPLE_ROWS):
        kind, _, line, _, raw = record
        if kind == Kind.TOO_LONG:
            raise refusal(record, name)
        if kind != Kind.BLANK:
            text = text_of(raw, dialect, "replace")
            cells = fields_of(text.partition("\n")[0] if kind >= Kind.UNCLOSED else text, dialect)
            rows.append(_Row(line, cells, record, after_blank))
        after_blank = kind == Kind.BLANK
        if len(rows) == _SAMPLE_ROWS:
            break
    # Ignore blank lines if one follows every row, as when Python's csv module writes CR CR LF on Windows.
    if len(rows) > 2 and all(row.after_blank for row in rows[1:]):
        return [row._replace(after_blank=False) for row in rows]
    return rows


def _find_delimiter(scan: ReadRows, base: Dialect, name: str, start: int, is_tsv: bool) -> str:
    """Return the delimiter that splits most rows into the same number of fields."""
    shares = {}
    for delimiter in _DELIMITERS:
        rows = _sample(scan, replace(base, delimiter=delimiter, spaced=True), start, name)
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1 and row.record[0] < Kind.MISQUOTED)
        share = max(widths.values(), default=0) / max(len(rows), 1)
        cuts_first = bool(rows) and len(rows[0].cells) > 1
        is_plausible = cuts_first or share >= 0.5
        if is_tsv and delimiter == "\t" and is_plausible:
            return delimiter
        if share == 1 or (is_plausible and not is_tsv):
            shares[delimiter] = (share, cuts_first)
    best = [delimiter for delimiter, share in shares.items() if share == max(shares.values())]
    if len(best) > 1:
        choices = " or ".join(f"--delimiter {_DELIMITERS[delimiter]}" for delimiter in best)
        raise UsageError(f"{name}, line {start}: more than one character could separate the columns.\nPass {choices}.")
    return next(iter(best), "\t" if is_tsv else ",")


def _is_spaced(row: _Row, dialect: Dialect) -> bool:
    outside_quotes = re.sub(r'"[^"]*"', "x", text_of(row.record[-1], dialect, "replace")).rstrip(dialect.delimiter)
    return 0 < outside_quotes.count(dialect.delimiter) == outside_quotes.count(dialect.delimiter + " ")


def _find_header(rows: list[_Row], name: str) -> int:
    """Return the header's index. Titles and notes above it are empty in columns that later rows fill."""
    counts = Counter(place for row in rows for place in row.filled)
    # pandas leaves its index column unnamed, and a rarely filled column is ignored.
    usual = {place for place, count in counts.items() if place and count * 3 > len(rows)}
    width = Counter(len(row.cells) for row in reversed(rows)).most_common(1)[0][0]
    is_comment = _comments(rows, width)
    found = next((at for at, row in enumerate(rows) if row.filled and row.filled >= usual and not is_comment[at]), 0)
    first, candidate = rows[0], rows[found]
    if found == 0 or (_data_cell(rows[found:]) and len(first.cells) >= width and len(first.filled) > 1):
        return 0
    is_titled = all(is_comment[at] or len(row.filled) == 1 for at, row in enumerate(rows[:found]))
    # One word above rows of prose is more likely the name of a lone column, whose commas were not quoted.
    is_prose = len(first.cells) == 1 and (" " not in first.cells[0] or candidate.cells[-1].startswith(" "))
    is_clear = is_titled and (not is_prose or is_comment[0] or _has_words_over_numbers(rows[found:]))
    if _data_cell(rows[found:]) or not (candidate.after_blank or is_clear):
        raise UsageError(
            f"{name}: line {first.line} names fewer columns than line {candidate.line} fills, so the header is unclear."
            "\nPass --header with the number of its line, or --header 0 if there is none."
            + (" If there is just one column, pass --delimiter tab." if len(first.cells) == 1 else "")
        )
    _notice("%s: the header is taken to be line %d, and the lines above it are left out.", name, candidate.line)
    return found


def _comments(rows: list[_Row], width: int) -> list[bool]:
    """Say for each row whether it is a leading # comment. One as wide as the data and just above it is the header."""
    end = next((at for at, row in enumerate(rows) if not row.cells[0].startswith("#")), 0)
    is_apart = width == 1 or rows[end].after_blank
    return [at < end and (is_apart or len(row.cells) != width) for at, row in enumerate(rows)]


def _data_cell(rows: list[_Row]) -> str | None:
    """Return a cell of the first row that reads as a value and not as a column's name."""
    first, *body = rows
    periods = _period_columns(rows)
    for place, cell in enumerate(first.cells):
        if place in periods:
            continue
        below = [row.cells[place] for row in body if place < len(row.cells) and row.cells != first.cells]
        shape = re.sub(r"\d+", "0", cell)
        is_serial = "0" in shape and below and all(re.sub(r"\d+", "0", other) == shape for other in below)
        recurs = cell.strip() and below.count(cell) > max(1, len(below) // 20)
        is_sentence = cell.endswith((".", "!")) and len(cell.split()) > 3
        if NUMBER.fullmatch(cell) or _ADDRESS.fullmatch(cell[:500]) or is_serial or recurs or is_sentence:
            return cell
    return None


def _period_columns(rows: list[_Row]) -> set[int]:
    """Return the columns that are named by a series of years or dates, over values that are mostly something else."""
    first, *body = rows
    for pattern in (_YEAR, _DATE):
        tops = {place: cell.strip() for place, cell in enumerate(first.cells) if pattern.fullmatch(cell.strip())}
        below = [row.cells[place].strip() for row in body for place in row.filled & tops.keys()]
        below = [cell for cell in below if cell.lower() not in MISSING]
        is_series = len(first.cells) > len(set(tops.values())) == len(tops) > 1
        if is_series and pattern is _YEAR:  # two amounts may look like years, but seldom like these
            years = list(map(int, tops.values()))
            steps = [later - earlier for earlier, later in pairwise(years)]
            is_series = (min(steps) > 0 or max(steps) < 0) and (len(years) > 2 or abs(steps[0]) in (1, 2, 5, 10))
        if is_series and 2 * sum(bool(pattern.fullmatch(cell)) for cell in below) < len(below):
            return set(tops)
    return set()


def _has_words_over_numbers(rows: list[_Row]) -> bool:
    """Whether every column of numbers lacks one in the first row, and some have a word there."""
    first, *body = rows
    tops = []
    for place, cell in enumerate(first.cells):
        below = [row.cells[place] for row in body if place < len(row.cells) and row.cells[place].strip()]
        if below and all(map(NUMBER.fullmatch, below)):
            tops.append(cell.strip().lower())
    return not any(map(NUMBER.fullmatch, tops)) and not MISSING.issuperset(tops)


def _check_header(rows: list[_Row], name: str) -> None:
    line = rows[0].line
    if cell := _data_cell(rows):
        raise UsageError(
            f"{name}, line {line}: {cell[:60]!r} looks like a value, not the name of a column.\n"
            f"Pass --header 0 if the file has no header, or --header {line} if this line is the header."
        )
    # With one column, only the blank line under a title tells it from the header.
    gaps = [row.after_blank or not row.filled for row in rows[1:]]
    if len(rows[0].filled) == 1 and " " in rows[0].cells[0].strip() and gaps[:1] == [True] and not all(gaps):
        raise UsageError(
            f"{name}, line {line}: {rows[0].cells[0][:60]!r} could be a title or the name of a column.\n"
            "Pass --header with the number of the header's line, or --header 0 if there is none."
        )
    for at, row in enumerate(rows[1:-1][:20], 1):
        if any(map(NUMBER.fullmatch, row.cells)):
            return
        if (at == 1 or row.after_blank) and _has_words_over_numbers(rows[at:]):
            message = (
                "%s: line %d has words where later rows have numbers, and is read as a row. "
                "If it is the header, pass --header %d; if it holds units, delete it."
            )
            _notice(message, name, row.line, row.line)


def _notice(message: str, name: str, *arguments: object) -> None:
    """Warn once per table, since each table gets its own guess."""
    log.warning(message, name, *arguments, extra={"once": message + name})
