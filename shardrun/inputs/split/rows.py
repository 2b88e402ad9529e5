"""`--split`: the parts are rows of a table."""

import reprlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from shardrun.formats.encode import to_exact_json
from shardrun.formats.piece_file import Line
from shardrun.inputs import tables
from shardrun.inputs.split.splitter import Part, References, Splitter
from shardrun.inputs.split.unchanged import open_unchanged
from shardrun.inputs.version import Version
from shardrun.item import Item
from shardrun.storage import Storage, redact, scrub, split

_LONGEST_NOTED = 200


@dataclass(frozen=True)
class Rows(Splitter):
    name: str
    version: Version
    table: tables.Table
    """With only this piece in it."""
    keep: tuple[str, ...]
    holds_urls: bool = False
    hosts: tuple[str, ...] = ()
    stamp: str = ""
    """The one that the table had when it was last found to have its planned content."""

    @property
    def size(self) -> int:
        return self.table.pieces[0].rows

    @property
    def numbers(self) -> range:
        first = self.table.pieces[0].first_row
        return range(first, first + self.size)

    @property
    def kept_types(self) -> str:
        return self.table.kept_types

    @property
    def references(self) -> References:
        return References(split(self.name)[0], self.holds_urls, self.hosts)

    def parts(self, storage: Storage, stored: Callable[[str], Item], start: int = 0) -> Iterator[Part]:
        stamp = self.stamp if self.table.is_text else ""  # only text has checksums to clear a doubt
        with open_unchanged(storage, self.name, self.version, partial(self._is_intact, storage), stamp) as file:
            for number, (kept, row) in tables.read_rows(file, self.name, self.table, 0, self.keep, start):
                yield Part({"row": number} | kept, row)

    def _is_intact(self, storage: Storage) -> bool:
        with storage.open(self.name) as file:
            return tables.is_intact(file, self.table, self.table.pieces[0])

    def outline(self) -> Iterator[Line]:
        return ({"row": row} for row in self.numbers)

    def number_of(self, line: Line) -> int:
        return int(line["row"]) - self.table.pieces[0].first_row

    def name_of(self, line: Line) -> str:
        return f"{self.name}, row {line['row']}"

    def describe_error(self, line: Line, place: Line) -> Line:
        """Name the row, with its kept values and the part's place under "keep"."""
        kept = {column: _brief(value) for column, value in line.items() if column not in ("row", "error")}
        return {"item": self.name, "row": line["row"], "error": line["error"]} | ({"keep": kept} if kept else {})


def _brief(value: Any) -> Any:
    """Shorten a kept value for a note. It may be a whole document, a signed URL, or not fit for JSON."""
    text = scrub(value) if isinstance(value, str) else to_exact_json(value)
    if text is not None and len(text) <= _LONGEST_NOTED and not isinstance(value, str | dict | list):
        return value
    text = redact(reprlib.repr(value) if text is None else text)
    return text if len(text) <= _LONGEST_NOTED else text[:_LONGEST_NOTED] + "…"
