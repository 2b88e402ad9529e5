"""`Sink`: all that is asked of a job's outputs, whatever form they have."""

import glob
import shlex
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from shardrun.errors import UsageError
from shardrun.formats.piece_file import Line
from shardrun.inputs.globs import Globs
from shardrun.job.content.records import Records
from shardrun.job.protocol.outputs import Outputs, Survey, Surveyor
from shardrun.job.protocol.own_folders import OwnFolders
from shardrun.job.protocol.selection import Selection
from shardrun.job.sources.piece import Listed
from shardrun.storage import RetryingStorage, scrub

if TYPE_CHECKING:
    from shardrun.job.sinks.checkpoint_writer import CheckpointWriter
    from shardrun.job.sinks.counting import Census

Changing = Callable[[list[str]], AbstractContextManager[None]]
"""It makes sure that no runner is at work, and that the job awaits these outputs, which may then be removed."""


class Found(NamedTuple):
    """One result, for the report."""

    output: str
    line: Line | None = None
    """None for an output that is one result, and has not been read."""
    at: int = 0
    """The line's place in its piece."""


class Sink(ABC):
    outputs: Outputs
    """What the claim protocol uses."""
    surveyor: Surveyor
    """It lists the outputs in flat memory."""
    endings: tuple[str, ...]
    """Every file of results ends in one of these."""
    writer: "CheckpointWriter | None" = None
    """Set if finished results wait in checkpoints."""

    def __init__(self, storage: RetryingStorage, runner: str) -> None:
        self._storage = storage
        self._runner = runner

    @cached_property
    def _selection(self) -> Selection | None:
        return Selection.read(self._storage)

    @cached_property
    def own_folders(self) -> OwnFolders:
        return OwnFolders(self._selection)

    def walk(self, surveyor: Surveyor | None = None) -> Iterator[tuple[str, Survey]]:
        """Survey the job's folders in OUT. In each, `folders` has only those that are not outputs."""
        return self.own_folders.walk(surveyor or self.outputs)

    @abstractmethod
    def names(self, survey: Survey) -> set[str]:
        """Return the outputs in a folder of `walk`, with those that are only begun."""

    @abstractmethod
    def has_results(self) -> bool:
        """Whether anything in OUT may be a result, which another model must not add to."""

    @abstractmethod
    def could_write(self, name: str) -> bool:
        """Whether a file or folder of this name, in lower case, would pass for an output."""

    def file_of(self, output: str) -> str:
        return output

    def is_whole(self, file: str) -> bool:
        """Whether a file that is in OUT is a finished result, and not a placeholder."""
        return True

    def is_result_folder(self, folder: str) -> bool:
        """Whether a folder in OUT is known to be one output, and not to mirror a folder of IN."""
        return False

    @abstractmethod
    def records(self, listed: Iterator[Listed]) -> Iterator[Line]:
        """Return the records of `collect`. Raise at once if these outputs cannot go into a table."""

    @abstractmethod
    def sample(self, outputs: list[str]) -> Iterator[Found]:
        """Read all of a small job's results, and of a large one's an even sample."""

    def with_results(self, survey: Survey) -> set[str]:
        """Return the outputs in a folder that `sample` can read."""
        return survey.names

    def examples(self, outputs: list[str], count: int, apart: int) -> list[Found]:
        """Choose so many results to show, from the first of these outputs. Lines are taken up to `apart` apart."""
        return [Found(output) for output in sorted(outputs[:count])]

    def count(self, sizes: Mapping[str, int | None], fresh: bool = False, sweep: bool = False) -> "Census | None":
        """Count the results in these outputs, unless each is just one."""
        return None

    def retry_parts(self, match: Globs, changing: Changing) -> int:
        """Forget the errors that lie among results, and return how many there were."""
        return 0

    @abstractmethod
    def remove(self, outputs: list[str]) -> None:
        """Remove outputs with all that is noted of them. No runner may be at work."""

    @abstractmethod
    def set_aside(self, outputs: list[str]) -> None:
        """Move outputs out of the way, and forget what is noted of them."""

    @abstractmethod
    def restore(self, output: str, source: RetryingStorage, key: str, result: str, is_cut_off: bool) -> str:
        """Publish a copy of `key` as the output, if it has the digest `result`. Return the output's digest, or ""."""

    def files_named(self, output: str) -> list[str]:
        """Return the names that an output may have, in this OUT or in one like it."""
        return [output]

    def models(self) -> set[str]:
        """Return the ids of the models that have made the outputs."""
        return {record.model for record in Records(self._storage).latest()}

    def _damaged(self, file: str, cause: str) -> UsageError:
        command = shlex.join(["shardrun", "redo", scrub(self._storage.location), "--match", f"/{glob.escape(file)}"])
        return UsageError(f"{file}: {cause}\nRemove it with this command, and run the job again:\n{command}")
