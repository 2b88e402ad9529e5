"""How a piece's input becomes rows or files. Cutters may then cut those further."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from shardrun.formats.piece_file import Line
from shardrun.inputs.version import Version
from shardrun.item import Item
from shardrun.storage import Storage

NAME_COPY = "name_copy"
"""An archive can hold several files of one name. In the parts of all but the first, this field says which it is."""
_LONGEST_KEPT = 60


class Part(NamedTuple):
    line: Line
    """The start of its line in the output."""
    subject: Any
    """What the handler is given, or an `ItemError` if it cannot be read."""


class References(NamedTuple):
    """What is known of the files that a table's --from column names."""

    folder: str = ""
    """The table's own, from which paths count."""
    are_urls: bool = False
    hosts: tuple[str, ...] = ()
    """The web hosts that the first cells name."""


class Splitter(ABC):
    """Gives the rows or files of one piece. It is sent to workers, so it holds no open file."""

    is_one_input = True
    """Whether all of them come from one table, archive or file."""
    version: Version | None
    """Set if a plan has fixed the content of that input."""

    @property
    def size(self) -> int | None:
        """How many there are, if that is known without reading the input."""
        return None

    @property
    def numbers(self) -> range | None:
        """Which of a table's rows or a file's parts it gives, if other pieces give the rest."""
        return None

    @property
    def is_all(self) -> bool:
        """Whether the piece has all the parts of its rows or files."""
        return True

    @property
    def kept_types(self) -> str:
        """The types of the lines' columns that the input fixes, as `encode_types` gives them."""
        return ""

    @property
    def references(self) -> References:
        return References()

    @abstractmethod
    def parts(self, storage: Storage, stored: Callable[[str], Item], start: int = 0) -> Iterator[Part]:
        """Yield them from number `start` on. Checkpoints go by that number, so the order must never vary.

        `stored` makes the item for a file in IN. An `ItemError` that is raised fails the whole piece.
        """

    @abstractmethod
    def outline(self) -> Iterator[Line]:
        """Yield the starts of the lines that `collect` gives a piece that failed as a whole."""

    def number_of(self, line: Line) -> int | None:
        """Return the number of the row or file that a line is from, if the line shows it."""
        return None

    def name_of(self, line: Line) -> str:
        return str(line["item"])

    def describe_error(self, line: Line, place: Line) -> Line:
        """Return what notes and messages say of a failed line. `place` says where in its file the part is."""
        return {"item": self.name_of(line), "error": line["error"]} | ({"part": place} if place else {})


@dataclass(frozen=True)
class OneFile(Splitter):
    """A piece that is from one file. Its lines have no "item", since the output is named after that."""

    name: str

    def parts(self, storage: Storage, stored: Callable[[str], Item], start: int = 0) -> Iterator[Part]:
        yield Part({}, stored(self.name))

    def outline(self) -> Iterator[Line]:
        yield {}

    def name_of(self, line: Line) -> str:
        return self.name


@dataclass(frozen=True)
class WholeFile(OneFile):
    """A file that is a piece by itself."""

    version = None


def describe_part(failure: Mapping[str, Any]) -> str:
    """Name a part for people, as in `reviews.csv, row 7 (id=a31)`."""
    name = str(failure["item"]) + (f", row {failure['row']}" if "row" in failure else "")
    values = failure.get("part", {}) | failure.get("keep", {})
    kept = [f"{column}={_shortened(str(value))}" for column, value in values.items()]
    return f"{name} ({', '.join(kept)})" if kept else name


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_KEPT else text[: _LONGEST_KEPT - 1] + "…"
