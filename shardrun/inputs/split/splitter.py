"""How a piece's input becomes parts. Batching, errors, checkpoints and counts are the same for every kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from shardrun.formats.piece_file import Line
from shardrun.item import Item
from shardrun.storage import Storage

_LONGEST_KEPT = 60
_PLACE = ("time", "frame", "page", "start", "end", "part")


class Part(NamedTuple):
    line: Line
    """The start of its line in the output."""
    subject: Any
    """What the handler is given, or an `ItemError` if it cannot be read."""


class Splitter(ABC):
    """One piece's parts. It is sent to workers, so it holds no open file."""

    @property
    def size(self) -> int | None:
        """How many parts there are, if that is known without reading the input."""
        return None

    @property
    def kept_types(self) -> str:
        """The types of the lines' columns that the input fixes, as `encode_types` gives them."""
        return ""

    @property
    def has_fixed_numbers(self) -> bool:
        """Whether a part has the same number in every run. If not, saved lines are matched up by `key_of`."""
        return True

    @abstractmethod
    def parts(self, storage: Storage, stored: Callable[[str], Item], start: int = 0) -> Iterator[Part]:
        """Yield the parts from number `start` on. Checkpoints go by that number, so the order must never vary.

        `stored` makes the item for a file in IN. An `ItemError` that is raised fails the whole piece.
        """

    @abstractmethod
    def outline(self) -> Iterator[Line]:
        """The starts of the lines that `collect` gives a piece that failed as a whole."""

    def name_of(self, line: Line) -> str:
        return str(line["item"])

    def key_of(self, line: Line) -> tuple[Hashable, ...]:
        """The key of a part begins with that of its whole."""
        return (self.name_of(line),)

    def describe_error(self, line: Line) -> Line:
        """For notes and messages: its "item" and "error", and perhaps its "row", its "part" or the values to "keep"."""
        part = place_in(line)
        return {"item": self.name_of(line), "error": line["error"]} | ({"part": part} if part else {})


def place_in(line: Line) -> Line:
    """Where in its file a line's part is."""
    return {name: line[name] for name in _PLACE if name in line}


def describe_part(failure: Mapping[str, Any]) -> str:
    """For people: `reviews.csv, row 7 (id=a31)`."""
    name = str(failure["item"]) + (f", row {failure['row']}" if "row" in failure else "")
    values = failure.get("part", {}) | failure.get("keep", {})
    kept = [f"{column}={_shortened(str(value))}" for column, value in values.items()]
    return f"{name} ({', '.join(kept)})" if kept else name


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_KEPT else text[: _LONGEST_KEPT - 1] + "…"
