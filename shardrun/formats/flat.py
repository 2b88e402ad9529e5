"""`collect --flat`: a result's keys as columns, and its list of dicts as rows.

What a column is called must not vary from one record to the next, and an empty list does not say what it would hold. So
the records are read twice: once to learn their layout, and once to spread them out.
"""

import math
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

from shardrun.errors import UsageError
from shardrun.formats.piece_file import Line
from shardrun.util.disk_dict import Spool
from shardrun.util.logs import log

MOST_COLUMNS = 2000
SCORES = ("score", "confidence")
_PLACES = frozenset({"start", "timestamp", "rank"})
"""A list whose dicts have one of these keys keeps its order."""

KeyPath = tuple[str, ...]
"""The keys that lead to a value. The result itself has none."""
Cells = dict[KeyPath, Any]


def flatten(
    records: Iterable[Line], top: int | None = None, spool_in: Path | None = None, kept: Container[str] | None = None
) -> Iterator[Line]:
    """Yield the records as flat rows, with only the `top` best of each list of dicts. Errors stay as they are.

    For records of parts, give the `kept` columns: the dicts in all other fields are then spread too. A record with
    neither a result nor an error is null in every column that it lacks.
    """
    layout, spool = _Layout(top, kept), Spool[tuple[Line, Cells | None]](spool_in)
    for record in records:
        spool.add(layout.learn(record))
    layout.name_columns()
    for fields, cells in spool.scan():
        yield from layout.rows(fields, cells)


def best_rows(results: Iterable[Any]) -> Iterator[Line]:
    """Yield one flat row for each result, with the best dict of its list. They are all held in memory."""
    layout = _Layout(top=1, kept=None, has_rank=False)
    found = list(map(layout.learn_result, results))
    layout.name_columns()
    return (row for cells in found for row in layout.rows({}, cells))


def cells_of(value: Any, path: KeyPath = ()) -> Cells:
    """Return the values at the ends of nested dicts, by the keys that lead to them."""
    if not isinstance(value, dict):
        return {path: value}
    cells: Cells = {}
    for key, member in value.items():
        if isinstance(member, dict):
            cells |= cells_of(member, (*path, key))
        else:
            cells[*path, key] = member
    return cells


def holds_dicts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(member, dict) for member in value)


def _ranked(members: list[Line], cells: Cells) -> list[Line]:
    """Put the best score first, unless the list has an order of its own, or `cells` are those of an LLM's answer."""
    if ("finish_reason",) in cells or not all(map(_PLACES.isdisjoint, members)):
        return members
    return sorted(members, key=_score, reverse=True)


def _score(member: Line) -> Any:
    """Return a dict's score. One that is missing or NaN ranks last."""
    for score in map(member.get, SCORES):
        if isinstance(score, (float, Real)) and score == score:  # a float is much quicker to tell
            return score
    return -math.inf


@dataclass
class _Columns:
    """The columns that the results give, or that the dicts in one of their lists give."""

    names: dict[KeyPath, str] = field(default_factory=dict)
    filled: set[KeyPath] = field(default_factory=set)
    """The paths that have ever held anything but null or an empty list."""
    beside: set[KeyPath] = field(default_factory=set)
    """The paths of the results in which this list occurs."""

    def learn(self, cells: Cells) -> None:
        if not self.filled.issuperset(cells):
            self.names |= dict.fromkeys(cells, "")
            self.filled.update(path for path, value in cells.items() if not _is_empty(value))
            if len(self.names) > MOST_COLUMNS:
                raise UsageError(
                    f"The results have over {MOST_COLUMNS:,} different keys, which is too many for columns.\n"
                    "Collect them without --flat, or let the handler return a list of dicts: [{'word': …, 'count': …}]."
                )

    def give_names(self, taken: set[str], own: set[str], list_name: str = "result") -> None:
        """Name each column, avoiding the record's `own` names and those `taken` by other columns of its row."""
        parents = {path[:end] for path in self.names for end in range(len(path))}
        for path in sorted(self.names, key=len):
            if path in parents and path not in self.filled:  # a null in place of a dict leaves the dict's columns null
                del self.names[path]
                continue
            name = ".".join(path) if path else "result"
            if name in taken and name not in own:
                name = f"{list_name}.{name}"
            while name in taken or name in own:
                name = f"result.{name}"
            taken.add(name)
            self.names[path] = name

    def row(self, cells: Cells) -> Line:
        names = self.names
        return {names[path]: value for path, value in cells.items() if path in names}


class _Layout:
    """The columns of the flat table. Call `learn` for every record, then `name_columns`, then `rows` for each."""

    def __init__(self, top: int | None, kept: Container[str] | None, has_rank: bool = True) -> None:
        self._top, self._kept = top, kept
        self._own = {"item", "row", "error"}
        self._fields, self._result = _Columns(), _Columns()
        self._lists: dict[KeyPath, _Columns] = defaultdict(_Columns)
        self._rank = "rank" if has_rank else ""

    def learn(self, record: Line) -> tuple[Line, Cells | None]:
        """Return the record's other fields, and the cells of its result if it has one."""
        self._own.update(fields := {name: value for name, value in record.items() if name != "result"})
        if self._kept is not None:
            self._fields.learn(self._fields_of(fields, self._kept))
        return fields, self.learn_result(record["result"]) if "result" in record else None

    def learn_result(self, result: Any) -> Cells:
        """Return its cells, whose lists are already ranked and cut if there is a `top`."""
        self._result.learn(cells := cells_of(result))
        for path, value in cells.items():
            if isinstance(value, list) and holds_dicts(value) and not any(key.endswith("logprobs") for key in path):
                (columns := self._lists[path]).beside.update(cells)
                for member in (members := _ranked(value, cells)[: self._top]):
                    columns.learn(cells_of(member))
                cells[path] = members if self._top else value
        return cells

    def name_columns(self) -> None:
        self._fields.give_names(own := set[str](), set(), "part")
        own |= self._own
        if self._rank and (self._lists or () in self._result.names):
            self._rank = "result.rank" if "rank" in own else "rank"
            own.add(self._rank)
        self._result.give_names(set(), own)
        for path, columns in self._lists.items():
            beside = {name for other, name in self._result.names.items() if other in columns.beside and other != path}
            columns.give_names(beside, own, ".".join(path))

    def rows(self, record: Line, cells: Cells | None) -> Iterator[Line]:
        if self._kept is not None:
            record = self._fields.row(self._fields_of(record, self._kept))
        if cells is None:
            yield record if "error" in record else self._nulls | record
        elif len(paths := self._lists_in(cells)) == 1:
            members, columns = cells.pop(paths[0]) or [], self._lists.get(paths[0]) or _Columns()
            record |= self._result.row(cells)
            if not members:
                yield dict.fromkeys([*record, *filter(None, [self._rank]), *columns.names.values()]) | record
            for rank, member in enumerate(members if self._top else _ranked(members, cells), 1):
                yield record | ({self._rank: rank} if self._rank else {}) | columns.row(cells_of(member))
        else:
            if paths and any(map(cells.get, paths)):
                template = "A result has several lists of dicts (%s). Each stays whole in one cell."
                log.warning(template, " and ".join(map(".".join, paths)), extra={"once": True})
            yield record | self._result.row(cells)

    def _fields_of(self, record: Line, kept: Container[str]) -> Cells:
        cells: Cells = {}
        for name, value in record.items():
            cells |= {(name,): value} if name in kept else cells_of(value, (name,))
        return cells

    @cached_property
    def _nulls(self) -> Line:
        names = [name for path, name in self._fields.names.items() if path not in (("error",), ("cut_off",))]
        names += [name for path, name in self._result.names.items() if path not in self._lists]
        for columns in self._lists.values():
            names += [self._rank, *columns.names.values()]
        return dict.fromkeys(names)

    def _lists_in(self, cells: Cells) -> list[KeyPath]:
        """Find the lists of dicts. An empty one counts if it holds dicts elsewhere, or if every result is empty."""
        if isinstance(cells.get(()), list) and () not in self._result.filled:
            return [()]
        return [path for path in self._lists if path in cells and (_is_empty(cells[path]) or holds_dicts(cells[path]))]


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)
