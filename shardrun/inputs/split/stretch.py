"""`--split` on parts: a piece is a stretch of one file's frames, pages or other parts."""

from dataclasses import dataclass

from shardrun.inputs.split.splitter import OneFile
from shardrun.inputs.version import Version


@dataclass(frozen=True)
class FileStretch(OneFile):
    """It gives the file, and the job's first cutter is held to the stretch."""

    version: Version
    content: str
    """It stands for what the file holds, and how many parts that gave."""
    first: int
    count: int | None
    """None if the file's parts could not be counted. It then has no other stretch."""
    is_last: bool

    @property
    def numbers(self) -> range | None:
        return None if self.count is None else range(self.first, self.first + self.count)

    @property
    def is_all(self) -> bool:
        return self.is_last and not self.first


@dataclass(frozen=True)
class Joining(FileStretch):
    """The piece that follows all of a file's stretches, and joins their results."""

    pieces: int
    joined: str
    """The name of the joined file in OUT."""
