"""The names of a table's columns: make them unique, and find the one that a user means."""

import functools
import unicodedata
from collections.abc import Iterable, Sequence

from shardrun.errors import ItemError, suggest
from shardrun.util.logs import log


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
    if wanted in names:
        return wanted
    alike = [name for name in names if normalised(name) == normalised(wanted)]
    if len(alike) == 1:
        return alike[0]
    if alike:
        raise ItemError(f"The column {wanted!r} could be {' or '.join(map(repr, alike))}. Spell it exactly.")
    listed = ", ".join(map(repr, names[:40])) + (f" and {len(names) - 40} more" if len(names) > 40 else "")
    raise ItemError(f"There is no column {wanted!r}.{suggest(wanted, names)} The columns are: {listed or 'none'}.")


@functools.lru_cache(4096)
def normalised(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())
