"""`Source` says what a job claims and which inputs each output is from. Its `Planner` does so during a run."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from shardrun.config.settings import Settings
from shardrun.cutters.registry import Cutters
from shardrun.errors import ShardrunError, UsageError
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import InputRoot
from shardrun.inputs.scan import Group
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.selection import Filter, Selection
from shardrun.job.protocol.session import Session
from shardrun.job.sinks.sink import Sink
from shardrun.job.sources.listings import InputListings, input_locations
from shardrun.job.sources.piece import Listed, Orphan, Piece
from shardrun.job.sources.sample import RandomSample
from shardrun.models.spec import ModelSpec
from shardrun.storage import RetryingStorage, Storage, open_input
from shardrun.util.humanize import counted, first_few
from shardrun.util.logs import log

if TYPE_CHECKING:
    from shardrun.formats.export import InputTypes


@dataclass
class RunContext:
    """What a planner is told of the run that it serves."""

    root: InputRoot
    settings: Settings
    session: Session
    model: ModelSpec
    stopped: threading.Event
    planning: threading.Lock
    """A run gets a new planner if its model turns out to take other files, and the two must not plan at once."""
    manifest: Manifest
    """The job's, as of the last `read_manifest`."""
    reuse: Sequence[tuple[RetryingStorage, Manifest]] = ()
    reused: int = 0
    source: str = ""
    """IN as it was given, with any credentials."""

    @property
    def model_id(self) -> str:
        return (self.session.joined or self.manifest).id

    @property
    def topic(self) -> list[object]:
        """What, beside their items, two runs must share for one's check to serve the other."""
        return [self.model_id, self.manifest.epoch, [storage.location for storage, _ in self.reuse]]

    def read_manifest(self) -> None:
        """Another run may have brought its own model, whose results this run must not take for outdated ones."""
        if own := self.session.joined:
            self.manifest = now = Manifest.read(self.session.storage) or own
            if not now.usable(now)(own.id, False):
                raise UsageError(f"Another run has replaced this job's model with {now.title}, by --recompute.")


def say_set_aside(inputs: Sequence[str], of_other_models: int = 0) -> None:
    if inputs:
        names, has = first_few(inputs, 3, ", "), "has" if len(inputs) == 1 else "have"
        log.info("%s %s changed (%s). Only the difference will be computed.", counted(len(inputs), "input"), has, names)
    if of_other_models:
        log.info("Set aside %s of an earlier model.", counted(of_other_models, "output"))


class Planner(ABC):
    """Turns the files that a run's scan finds into the items that the run claims."""

    def __init__(self) -> None:
        self.sizes: dict[str, int | None] = {}
        """The selected pieces, each with its number of lines if that is known."""

    def also_takes(self, group: Group, chosen: list[str]) -> list[str]:
        """Add to the names that were chosen by their type any that are inputs although their type does not show it."""
        return chosen

    @abstractmethod
    def items(self, found: Iterable[Group]) -> Iterable[Group]: ...

    @abstractmethod
    def piece_of(self, item: str) -> Piece | None:
        """Return what a worker must know of an item, if it has many results."""

    @abstractmethod
    def population(self) -> tuple[int, str] | None:
        """Count and name what `--limit` counts, once the items are found. Return None if only reading would tell."""

    @abstractmethod
    def sample(self, size: int) -> RandomSample:
        """Draw a sample, once the items are found."""

    @abstractmethod
    def is_current(self) -> bool:
        """Once all items are settled, check IN again. Return False if that has left work to do."""


@dataclass(eq=False)
class Source(ABC):
    _storage: RetryingStorage
    _manifest: Manifest
    _cutters: Cutters
    _inputs: Storage | None
    naming: Naming = Naming("")
    piece_size: int = 0
    """The number of rows or files in a piece, if plans make the pieces."""
    depth: int | None = None
    """The depth of its inputs, if they are folders."""

    allows_files = True
    """Whether a result may be a file of its own."""
    flag = ""
    """The option that chooses it."""
    unit = claimed_unit = "item"
    """What it gives to the cutters or the model, and what has one claim and one output."""

    @abstractmethod
    def planner(self, run: RunContext, sink: Sink) -> Planner: ...

    def file_types(self) -> Sequence[str]:
        """Return the globs of the files that a run takes, unless the user chooses others."""
        return self._manifest.include

    def file_globs(self, root: InputRoot, include: Sequence[str]) -> Sequence[str]:
        """Return those of the user's globs that choose among the files of IN."""
        return include

    @abstractmethod
    def piece(self, output: str) -> Piece | None:
        """Return what an output is made from, or None if it is not one of the job's."""

    def current_piece(self, output: str) -> Piece | None:
        """Return a piece whose splitter can read the input again as it is now."""
        return self.piece(output)

    @abstractmethod
    def listed(self, sink: Sink) -> Iterator[Listed]:
        """Yield all that the job has made, begun or failed, in the order of its inputs."""

    @abstractmethod
    def orphans(self, sink: Sink, inputs: InputListings) -> Iterator[Orphan]:
        """Yield the outputs and failures whose inputs are gone. In any doubt, an input counts as being there."""

    @abstractmethod
    def has_taken(self, name: str, sink: Sink) -> bool:
        """Whether this file of IN is one of the job's inputs."""

    def would_take(self, name: str, chosen: Filter) -> bool:
        """Whether a run with this filter selects the file. Files that it excludes are still the user's data."""
        if chosen.only:
            return name == chosen.only
        if self.depth:
            return name.count("/") >= self.depth
        types = Globs(chosen.include or self.file_types())
        return not types or types.match(name)

    def needs_folder(self, name: str, chosen: Filter) -> bool:
        """Whether this file of IN gets a folder of its own name in OUT."""
        return False

    def reopen(self, outputs: Iterable[str], runner: str) -> None:  # noqa: B027 (most plans stay as they are)
        """`retry` or `redo` has these outputs made again."""

    def sizes(self, selections: list[Selection]) -> dict[str, int | None]:
        """Return the pieces of these selections, each with its number of lines if that is known."""
        return {piece: size for each in selections for piece, size in each.sizes.items()}

    def changes(self, sink: Sink, selection: Selection) -> list[str]:
        """Say how IN differs from what the results were made from. It need not be within reach."""
        with contextlib.suppress(ShardrunError, OSError):
            return list(self._changes(sink, selection, open_input(input_locations(self._storage, self._manifest)[0])))
        return []

    @abstractmethod
    def _changes(self, sink: Sink, selection: Selection, root: Storage) -> Iterator[str]: ...

    def kept_types(self) -> "InputTypes":
        """Return the types that the `--keep` columns have in the inputs."""
        return {}
