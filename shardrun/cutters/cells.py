"""What a cell says of a file: its bytes, its URL or its path."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from shardrun.errors import ItemError
from shardrun.inputs.globs import Globs
from shardrun.inputs.tables import find_column
from shardrun.storage import is_url
from shardrun.util.http import exact_url

_LOOKED_AT = 1000
_TELLING_NAME = re.compile(r"(?i)image|img|photo|picture|audio|sound|clip|video|file|path|ur[il]")


class Reference(NamedTuple):
    place: str
    """A URL or a path. Beside `content` it is only a name, and may be empty."""
    content: bytes | None = None

    @property
    def is_url(self) -> bool:
        return self.content is None and is_url(self.place)


def reference_in(row: Any, column: str) -> Reference:
    """Return what a row's cell says of a file. A row that is just a line of text is its own cell."""
    cell = row[column if column in row else find_column(row, column)] if isinstance(row, Mapping) else row
    match cell:
        case bytes() if cell:
            return Reference("", cell)
        case {"bytes": bytes(content), **rest} if content:
            return Reference(str(rest.get("path") or ""), content)
        case str(place) | {"path": str(place)} if place.strip():
            return Reference(place.strip())
        case None | str() | bytes() | {"path": _} | {"bytes": _}:
            raise ItemError(f"This row has no file: its {column} is empty.")
    raise ItemError(f"This row's {column} is of type {type(cell).__name__}, not a path, a URL or bytes.")


def holds_urls(rows: Iterable[Any], column: str) -> bool:
    """Whether the column holds URLs, not paths. It cannot hold both, or a list from the web could read local files."""
    for each in _first_cells(rows, column):
        if each.content is not None or each.is_url:
            return each.is_url
    return False


def web_hosts(rows: Iterable[Any], column: str) -> tuple[str, ...]:
    """Return the hosts that the column's first cells name. They decide what its rows may reach."""
    hosts = []
    for each in _first_cells(rows, column):
        with contextlib.suppress(ValueError):
            if each.is_url and (url := exact_url(each.place)).scheme in ("http", "https") and url.raw_host:
                hosts.append(url.raw_host)
    return tuple(dict.fromkeys(hosts))


def likely_column(row: Any, file_types: Iterable[str]) -> str | None:
    """Return the column of a row that most likely gives a file of one of these types."""
    if not isinstance(row, Mapping):
        return "text"
    is_wanted = Globs(file_types).match

    def score(column: str) -> int:
        if (found := _reference_or_none(row, column)) is None:
            return 0
        is_a_file = found.content is not None or is_wanted(found.place.partition("?")[0])
        return 4 * is_a_file + 2 * found.is_url + bool(_TELLING_NAME.search(column))

    return best if (best := max(row, key=score, default=None)) and score(best) else None


def _first_cells(rows: Iterable[Any], column: str) -> Iterator[Reference]:
    return itertools.islice(filter(None, (_reference_or_none(row, column) for row in rows)), _LOOKED_AT)


def _reference_or_none(row: Any, column: str) -> Reference | None:
    try:
        return reference_in(row, column)
    except ItemError:
        return None
