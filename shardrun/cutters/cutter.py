"""`Cutter`: the one interface of everything that cuts a row or a file into parts."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from shardrun.formats.piece_file import Line
from shardrun.inputs.split.splitter import Part


class Cutter(ABC):
    """Batches, checkpoints, `retry`, `collect` and the report are the same for every cutter."""

    name: str
    """Its name in the registry. For a cutter that the model brings, it is also the unit that people count."""

    skips_cheaply = False
    """Whether passing over parts costs much less than making them."""

    @property
    def ahead(self) -> int:
        """How many parts to make before they are needed, since making one starts work in the background."""
        return 0

    @abstractmethod
    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        """Yield the parts of an item or a row, always in the same order. An error that is raised is the whole's.

        `start` is the number of parts to pass over. It is 0 unless the cutter's kind `can_seek`.
        """

    def count(self, whole: Any, name: str) -> int:
        return sum(1 for _ in self.cut(whole, name))

    def find(self, whole: Any, name: str, line: Line) -> Part | None:
        """Return the part that a line of the output is from, for the report."""
        return next((part for part in self.cut(whole, name) if part.line.items() <= line.items()), None)
