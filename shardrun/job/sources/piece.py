"""What a source tells a sink, or a worker, about one output."""

from collections.abc import Sequence
from typing import NamedTuple

from shardrun.formats.piece_file import Line
from shardrun.inputs.split.splitter import Splitter, WholeFile
from shardrun.job.protocol.failures import Failure
from shardrun.storage import split


def piece_name(number: int) -> str:
    return f"part-{number:05}"


class Piece(NamedTuple):
    """What one output is made from."""

    output: str
    splitter: Splitter
    place_fields: Sequence[str] = ()
    """The fields of a line that say where in its file a part is."""
    size: int | None = None
    """How many lines it has, if the plan knows."""
    plan: str = ""
    """The id of its plan's entry. A file that is a piece by itself has none, and its version stands in for one."""
    plans_read: int = 0
    model: str = ""
    """The id of the run's model."""
    epoch: int = 0
    inputs: Sequence[str] = ()
    """The files of IN that it may be from. Workers are not sent these."""
    only: frozenset[int] | None = None
    """The numbers of its rows or files that are in the run's sample, unless all are."""

    @property
    def folder(self) -> str:
        """Where its results go, if they are files of their own."""
        return self.output if isinstance(self.splitter, WholeFile) else split(self.output)[0]

    def place_of(self, line: Line) -> Line:
        return {name: line[name] for name in self.place_fields if name in line}

    def describe_error(self, line: Line) -> Line:
        return self.splitter.describe_error(line, self.place_of(line))


class Listed(NamedTuple):
    """An output that a listing of OUT shows to be made, begun or failed."""

    item: str
    output: str
    failure: Failure | None = None
    is_cut_off: bool = False
    checkpoint: int = 0
    """The number of its latest checkpoint."""


class Orphan(NamedTuple):
    """An output or a failure record whose input is no longer in IN."""

    output: str
    item: str
    """Its input, as far as that can be told from the output's name."""
    is_failure: bool = False
    is_shared: bool = False
    """Its output is a pack which also holds the results of files that are there."""
    is_users: bool = False
    """It is only named like an output: the job has not made it."""
