"""Notice a second header among the rows, as where one table was appended to another."""

import re
from collections.abc import Iterable, Iterator, Sequence

from shardrun.errors import ItemError
from shardrun.inputs.tables.columns import normalised
from shardrun.inputs.tables.layout import MISSING, NUMBER, Layout
from shardrun.inputs.tables.records import MARKS, Kind, Record, fields_of, text_of
from shardrun.util.logs import log

_ROWS_COMPARED = 20
_has_number = re.compile(rb"\d(?:\d|(?<![^,;|\t]\d)[,;|\t\r\n])").search


class NotAppendedError(ItemError):
    """The table's later lines do not continue its earlier ones."""

    def __init__(self, problem: str, fix: str) -> None:
        super().__init__(f"{problem}. {fix}.")
        self.problem, self.fix = problem, fix


def repeats_header(raw: bytes, cells: Sequence[str], columns: Sequence[str]) -> bool:
    """Whether a row names these columns, in any letter case. A lone name may be a value, unless a mark precedes it."""
    if not columns[0].strip().lower().startswith(cells[0].strip().lower()) or len(cells) < len(columns):
        return False
    pairs = enumerate(zip(map(normalised, cells), map(normalised, columns), strict=False), 1)
    is_same = all(name in (cell, f"{cell}_{at}" if cell else f"column{at}") for at, (cell, name) in pairs)
    is_same = is_same and any(cells) and not any(cells[len(columns) :])
    return is_same and (len(columns) > 1 or raw.startswith(MARKS))


def under_one_header(found: Iterable[Record], layout: Layout, start: int = 0) -> Iterator[Record]:
    """Pass the records on, and raise at a header with other columns. Records before offset `start` are not judged."""
    names, above = [normalised(name) for name in layout.names], list[list[str]]()
    typed = ",".join(names).encode() + b"\n"
    longest, allows_number = 8 * len(typed) + 100, _has_number(typed)
    has_name = re.compile("|".join(re.escape(name) for name in names if name)).search
    is_early, has_numbers, has_warned = bool(names), False, False
    for record in found:
        yield record
        kind, offset, line, _, raw = record
        # Splitting every row would be slow, so most are ruled out by their length, a number, or the lack of a name.
        if not is_early and (len(raw) > longest or not names or (not allows_number and _has_number(raw))):
            continue
        text = text_of(raw, layout.dialect, "replace")
        if not (is_early or has_numbers or has_name(text.casefold())) or line < layout.first_line:
            continue
        cells = fields_of(text, layout.dialect)
        if kind not in (Kind.PLAIN, Kind.QUOTED) or repeats_header(raw, cells, layout.names):
            continue
        if len(cells) == 1 < len(names):  # it may have another delimiter
            cells = re.split(r"[,;|\t]", text.replace('"', ""))
        cells = list(map(normalised, cells))
        signs = _signs_of_header(cells, names, above, raw.startswith(MARKS)) if offset >= start else 0
        if signs >= 2:
            fix = "Move it and its rows to a file of their own, or give them the columns of the first"
            raise NotAppendedError(f"line {line} is a second header, {text[:80]!r}", fix)
        if signs and not has_warned:
            has_warned = True
            log.warning("Line %d of a table is read as a row, though it may be a second header: %r", line, text[:80])
        if is_early and len(cells) >= len(names):
            above.append(cells)
            is_early, has_numbers = len(above) < _ROWS_COMPARED, any(map(NUMBER.fullmatch, above[0]))


def _signs_of_header(cells: list[str], names: list[str], above: list[list[str]], has_mark: bool) -> int:
    """Count the signs that a row is a header: the columns' names, a byte-order mark, and words under numbers."""
    words = set(cells) - {""}
    if len(words) > 1 and words >= set(names) - {""}:
        return 2
    has_value = any(word in MISSING or NUMBER.fullmatch(word) or "\0" in word for word in words - set(names))
    if has_value or len(words) < sum(map(bool, cells)) or len(words) < len(cells) - 1:
        return 0
    columns = [(cell, values) for cell, *values in zip(cells, *above, strict=False) if cell and values]
    # In a survey, a box that was ticked holds its column's name, and one that was not is empty.
    named = sum(cell in names and {"", cell}.isdisjoint(values) for cell, values in columns)
    under_numbers = sum(all(map(NUMBER.fullmatch, values)) for _, values in columns)
    if named or has_mark:
        return named + has_mark + bool(under_numbers)
    return len(cells) == len(names) and under_numbers > 0 and under_numbers >= len(names) - 1
