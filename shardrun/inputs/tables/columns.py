"""The names of a table's columns: make them unique, and find the one that a user means, or a field in it."""

import contextlib
import functools
import itertools
import json
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardrun.errors import ItemError, suggest
from shardrun.util.logs import log

_MOST_ROWS_SEARCHED = 100_000


def unique_names(typed: Sequence[str], table: str, unnamed: str = "") -> list[str]:
    """Give every column a name of its own, so that no value is lost from a row's dict. `unnamed` takes a position."""
    names: dict[str, None] = {}
    taken = set(typed)
    for place, name in enumerate(typed, 1):
        unique = name or unnamed.format(place)
        while unique in names or (unique != name and unique in taken):
            unique += f"_{place}"
        if name and unique != name:
            message = "%s has several columns named %r. One is read as %r."
            log.warning(message, table, name, unique, extra={"once": message + unique})
        names[unique] = None
    return list(names)


def find_column(columns: Iterable[str], wanted: str) -> str:
    """Return the column of that name, or else the one that differs only in letter case or spaces."""
    names = list(columns)
    if len(alike := _alike(names, wanted)) == 1:
        return alike[0]
    if alike:
        raise ItemError(f"The column {wanted!r} could be {' or '.join(map(repr, alike))}. Spell it exactly.")
    listed = ", ".join(map(repr, names[:40])) + (f" and {len(names) - 40} more" if len(names) > 40 else "")
    raise ItemError(f"There is no column {wanted!r}.{suggest(wanted, names)} The columns are: {listed or 'none'}.")


def find_columns(columns: Iterable[str], wanted: object) -> list[str]:
    """Return the columns that `-o column` names, in a list or with commas. A column's own name may have commas too."""
    names = list(columns)
    if isinstance(wanted, list | tuple):
        return [find_column(names, str(each)) for each in wanted]
    words = str(wanted).split(",")
    readings = [[str(wanted)], *([",".join(words[:at]), ",".join(words[at:])] for at in range(1, len(words)))]
    reading = next((each for each in readings if all(_alike(names, name) for name in each)), words)
    return [find_column(names, name) for name in reading]


def with_fields(row: Mapping[str, Any], wanted: object) -> Mapping[str, Any]:
    """Return the row, and under dotted names the fields of each cell that `wanted` reaches into. A column's name wins.

    `wanted` is a name, or whatever `find_columns` takes.
    """
    if "." not in (text := ",".join(map(str, wanted)) if isinstance(wanted, list | tuple) else str(wanted)):
        return row
    cells, taken = dict(row), set(map(normalised, row))
    for column, cell in row.items():
        if f"{normalised(column)}." in normalised(text):
            fields = with_fields({f"{column}.{key}": value for key, value in _members(cell)}, text)
            cells |= {name: value for name, value in fields.items() if normalised(name) not in taken}
    return cells


def _members(cell: Any) -> Iterable[tuple[object, Any]]:
    """Return a dict's fields, or a list's by number. In CSV, and sometimes in Parquet, they are there as JSON."""
    if isinstance(cell, str):
        with contextlib.suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    return cell.items() if isinstance(cell, dict) else enumerate(cell) if isinstance(cell, list) else ()


def cell_in(row: Mapping[str, Any], wanted: str) -> Any:
    """Return the value of a row's column, or of a field in it."""
    cells = row if wanted in row else with_fields(row, wanted)
    return cells[wanted if wanted in cells else find_column(cells, wanted)]


def require_fields(rows: Iterable[Any], wanted: object, has_header: bool) -> None:
    """Raise an `ItemError` if no row has what a dotted name asks for. A job's failed rows do not count."""
    errors: dict[tuple[str, ...], ItemError] = {}
    for row in itertools.islice(rows, _MOST_ROWS_SEARCHED if has_header else None):
        row = row if isinstance(row, dict) else {"text": row}
        has_failed = row.get("error") and row.keys() & {"item", "row"} and not row.get("result")
        if not has_failed and (names := tuple(with_fields(row, wanted))) not in errors:
            try:
                find_columns(names, wanted)
                return
            except ItemError as error:
                errors[names] = error
    if errors:
        raise errors[max(errors, key=len)]


def may_be_several(wanted: object) -> bool:
    """Whether `-o column` can name more than one column. Only the table tells whether it does."""
    return len(wanted) > 1 if isinstance(wanted, list | tuple) else "," in str(wanted)


def _alike(names: list[str], wanted: str) -> list[str]:
    return [wanted] if wanted in names else [name for name in names if normalised(name) == normalised(wanted)]


@functools.lru_cache(4096)
def normalised(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
