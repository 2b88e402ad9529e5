"""`--split` on parts: a piece is a stretch of one file's frames, pages or other parts."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from shardrun.formats.piece_file import Line
from shardrun.inputs.split.splitter import Part, Splitter
from shardrun.inputs.version import Version
from shardrun.item import Item
from shardrun.storage import Storage


@dataclass(frozen=True)
class FileStretch(Splitter):
    """It gives the file, and the job's first cutter is held to the stretch."""

    name: str
    version: Version
    content: str
    """It stands for what the file holds, and how many parts that gave."""
    first: int
    count: int | None
    """None if the file's parts could not be counted. It then has no other stretch."""
    is_last: bool

    def parts(self, storage: Storage, stored: Callable[[str], Item], start: int = 0) -> Iterator[Part]:
        yield Part({}, stored(self.name))

    def outline(self) -> Iterator[Line]:
        yield {}

    def name_of(self, line: Line) -> str:
        return self.name

    @property
    def is_all(self) -> bool:
        return self.is_last and not self.first


@dataclass(frozen=True)
class Joining(FileStretch):
    """The piece that follows all of a file's stretches, and joins their results."""

    pieces: int
    joined: str
    """The name of the joined file in OUT."""
