"""`collect --flat`: a result's keys as columns, and its list of dicts as rows.

What a column is called must not vary from one record to the next, and an empty list does not say what it would hold. So
the records are read twice: once to learn their layout, and once to spread them out.
"""

import math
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


def flatten(
    records: Iterable[Line], top: int | None = None, spool_in: Path | None = None, kept: Container[str] | None = None
) -> Iterator[Line]:
    """Yield the records as flat rows, with only the `top` best of each list of dicts. Errors stay as they are.

    For records of parts, give the `kept` columns: the dicts in all other fields are then spread too. A record with
    neither a result nor an error is null in every column that it lacks.
    """
    layout, spool = _Layout(top, kept), Spool[Line](spool_in)
    for record in records:
        layout.learn(record)
        spool.add(record)
    layout.name_columns()
    for record in spool.scan():
        yield from layout.rows(record)


def cells_of(value: Any, path: KeyPath = ()) -> dict[KeyPath, Any]:
    """Return the values at the ends of nested dicts, by the keys that lead to them."""
    if not isinstance(value, dict):
        return {path: value}
    cells: dict[KeyPath, Any] = {}
    for key, member in value.items():
        if isinstance(member, dict):
            cells |= cells_of(member, (*path, key))
        else:
            cells[*path, key] = member
    return cells


def holds_dicts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(member, dict) for member in value)


def _ranked(members: list[Line], cells: dict[KeyPath, Any]) -> list[Line]:
    """Put the best score first, unless the list has an order of its own, or `cells` are those of an LLM's answer."""
    if ("finish_reason",) in cells or not all(map(_PLACES.isdisjoint, members)):
        return members
    return sorted(members, key=_score, reverse=True)


def _score(member: Line) -> Any:
    """Return a dict's score. One that is missing or NaN ranks last."""
    scores = (each for each in map(member.get, SCORES) if isinstance(each, Real) and each == each)
    return next(scores, -math.inf)


@dataclass
class _Columns:
    """The columns that the results give, or that the dicts in one of their lists give."""

    names: dict[KeyPath, str] = field(default_factory=dict)
    filled: set[KeyPath] = field(default_factory=set)
    """The paths that have ever held anything but null or an empty list."""
    beside: set[KeyPath] = field(default_factory=set)
    """The paths of the results in which this list occurs."""

    def learn(self, cells: dict[KeyPath, Any]) -> None:
        for path in [path for path in cells if path not in self.filled]:
            self.names.setdefault(path, "")
            if not _is_empty(cells[path]):
                self.filled.add(path)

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

    def row(self, cells: dict[KeyPath, Any]) -> Line:
        names = self.names
        return {names[path]: value for path, value in cells.items() if path in names}


class _Layout:
    """The columns of the flat table. Call `learn` for every record, then `name_columns`, then `rows` for each."""

    def __init__(self, top: int | None, kept: Container[str] | None) -> None:
        self._top, self._kept = top, kept
        self._own = {"item", "row", "error"}
        self._fields, self._result = _Columns(), _Columns()
        self._lists: dict[KeyPath, _Columns] = {}
        self._rank = "rank"

    def learn(self, record: Line) -> None:
        self._own.update(record)
        if self._kept is not None:
            self._fields.learn(self._fields_of(record, self._kept))
        self._result.learn(cells := cells_of(record["result"]) if "result" in record else {})
        for path, value in cells.items():
            if holds_dicts(value) and not any(key.endswith("logprobs") for key in path):
                columns = self._lists.get(path) or self._lists.setdefault(path, _Columns())
                columns.beside.update(cells)
                for member in _ranked(value, cells)[: self._top]:
                    columns.learn(cells_of(member))
        if sum(len(each.names) for each in (self._fields, self._result, *self._lists.values())) > MOST_COLUMNS:
            raise UsageError(
                f"The results have over {MOST_COLUMNS:,} different keys, which is too many for columns.\n"
                "Collect them without --flat, or have the handler return a list of dicts: [{'word': …, 'count': …}]."
            )

    def name_columns(self) -> None:
        self._fields.give_names(own := set[str](), set(), "part")
        own |= self._own - {"result"}
        if self._lists or () in self._result.names:
            self._rank = "result.rank" if "rank" in own else "rank"
            own.add(self._rank)
        self._result.give_names(set(), own)
        for path, columns in self._lists.items():
            beside = {name for other, name in self._result.names.items() if other in columns.beside and other != path}
            columns.give_names(beside, own, ".".join(path))

    def rows(self, record: Line) -> Iterator[Line]:
        has_result, cells = "result" in record, cells_of(record.pop("result", None))
        if self._kept is not None:
            record = self._fields.row(self._fields_of(record, self._kept))
        if not has_result:
            yield record if "error" in record else self._nulls | record
            return
        paths = self._lists_in(cells)
        if len(paths) != 1:
            self._keep_whole(paths, cells)
            yield record | self._result.row(cells)
            return
        members, columns = cells.pop(paths[0]), self._lists.get(paths[0]) or _Columns()
        record |= self._result.row(cells)
        if not members:
            yield dict.fromkeys([*record, self._rank, *columns.names.values()]) | record
        for rank, member in enumerate(_ranked(members or [], cells)[: self._top], 1):
            yield {**record, self._rank: rank, **columns.row(cells_of(member))}

    def _fields_of(self, record: Line, kept: Container[str]) -> dict[KeyPath, Any]:
        cells: dict[KeyPath, Any] = {}
        for name, value in record.items():
            if name != "result":
                cells |= {(name,): value} if name in kept else cells_of(value, (name,))
        return cells

    @cached_property
    def _nulls(self) -> Line:
        names = [name for path, name in self._fields.names.items() if path not in (("error",), ("cut_off",))]
        names += [name for path, name in self._result.names.items() if path not in self._lists]
        for columns in self._lists.values():
            names += [self._rank, *columns.names.values()]
        return dict.fromkeys(names)

    def _lists_in(self, cells: dict[KeyPath, Any]) -> list[KeyPath]:
        """Find the lists of dicts. An empty one counts if it holds dicts elsewhere, or if every result is empty."""
        if isinstance(cells.get(()), list) and () not in self._result.filled:
            return [()]
        return [path for path in self._lists if path in cells and (_is_empty(cells[path]) or holds_dicts(cells[path]))]

    def _keep_whole(self, paths: list[KeyPath], cells: dict[KeyPath, Any]) -> None:
        if any(cells[path] for path in paths):
            names = " and ".join(".".join(path) for path in paths)
            template = "A result has several lists of dicts (%s). Each stays whole in one cell."
            log.warning(template, names, extra={"once": True})
        if self._top:
            cells.update({path: _ranked(cells[path], cells)[: self._top] for path in paths if cells[path]})


def _is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list) and not value)
