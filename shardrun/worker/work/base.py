"""What goes through the pipeline: a `Work` is one ticket, and gives one `Entry` for each thing to predict."""

import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from shardrun.config.settings import Settings
from shardrun.errors import ItemError
from shardrun.handler import Handler
from shardrun.inputs.content import Reading
from shardrun.inputs.items import NOWHERE_TO_WRITE
from shardrun.inputs.root import InputRoot
from shardrun.inputs.version import Version
from shardrun.item import Item
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.outputs import Outputs
from shardrun.models.base import MayBeCut
from shardrun.models.traits import ModelTraits
from shardrun.storage import RetryingStorage
from shardrun.worker.batch_size import FailedBatch
from shardrun.worker.messages import Done, Journalled, Measurement, Outcome, Returned, Ticket, WorkerConfig
from shardrun.worker.work.keying import SharedAnswers

if TYPE_CHECKING:
    from shardrun.job.sources.plans import Plans
    from shardrun.worker.work.cutting import Cutting

_USUAL_PARTS = 32
MOST_CHANGES = 3
"""How often a ticket is put off because its input changed while it was read."""


@dataclass(frozen=True)
class Context:
    config: WorkerConfig
    handler: Handler
    traits: ModelTraits
    root: InputRoot
    storage: RetryingStorage
    outputs: Outputs
    journal: Callable[[Journalled], None] = lambda _: None
    cutting: "Cutting | None" = None
    """Set if the job has pieces."""
    seconds: dict[str, float] = field(default_factory=dict)
    answers: SharedAnswers = field(default_factory=SharedAnswers)
    good_line: dict[str, Any] = field(default_factory=dict)
    """Any line of a piece that held a result, to give a piece of nothing but errors the same columns."""
    _measurements: deque[Measurement] = field(default_factory=deque)

    @cached_property
    def settings(self) -> Settings:
        return self.config.settings

    @cached_property
    def measures(self) -> bool:
        """Whether the run ends with an estimate of the whole job."""
        return bool(self.settings.sample or self.settings.limit)

    def measure(self, name: str, **amounts: float | None) -> None:
        if self.measures:
            self._measurements.extend((name, what, amount or 0) for what, amount in amounts.items())

    def measured(self) -> list[Measurement]:
        """Return the measurements since the last call."""
        return [self._measurements.popleft() for _ in range(len(self._measurements))]

    @cached_property
    def plans(self) -> "Plans":
        from shardrun.job.sources.plans import Plans

        return Plans(self.storage)

    @property
    def parts_per_ticket(self) -> int:
        """A first guess at how many things to predict each ticket has."""
        if self.cutting is None or (self.settings.sample and not self.cutting.job.cutters.splitting):
            return 1
        return self.cutting.job.source.piece_size or _USUAL_PARTS

    def spend(self, name: str, seconds: float) -> None:
        """Add to a running total. Threads may now and then lose an addition, which a statistic can bear."""
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds


@dataclass(slots=True, eq=False)
class Entry:
    work: "Work"
    name: str
    subject: Any = None
    """What `load` is given."""
    part: int = -1
    """Its place in a piece."""
    value: Any = None
    """What `load` returned, and later what `predict` did."""
    nbytes: int = 0
    """What its subject holds in memory, as a video's frame does."""
    shape: Hashable = None
    unbatched: bool = False
    """It gets a batch to itself, since it was in one that failed or crashed."""
    blocks_next: bool = False
    """Its work gives no further entry until this one is finished."""
    failed_batch: FailedBatch | None = None
    attempts: int = 0
    queued_at: float = 0.0
    """When it began to wait for `predict`, and later for a saver."""
    began: float = 0.0
    failed_at: float | None = None
    failure: Failure | None = None
    """Set once it is given up on."""
    skip: bool = False
    """It goes straight to `Work.finish`."""
    is_cut_off: bool | None = None
    """Whether the model cut its input or its answer. It is None for a model that never does."""
    followers: Sequence["Entry"] = ()
    """Those of equal rows, which have waited for this one, and can be finished once it is."""

    def take_result(self, result: Any, began: float = 0.0) -> None:
        if isinstance(self.value, MayBeCut):
            self.is_cut_off = self.value.is_cut_off
            self.work.context.traits.counts["cut_off"] += bool(self.is_cut_off)
        self.value, self.began = result, began


class Work(ABC):
    size: int | None = 1
    """How many parts it has, if that is known."""
    parts_waiting = 0
    """How many of its parts wait for the answer of an equal row."""
    position = parts_given = 0
    """The number of its next part, and how many it has given. A resumed piece passes over some."""

    def __init__(self, context: Context, ticket: Ticket) -> None:
        self.context = context
        self.ticket = ticket
        self.has_begun = self.exhausted = False
        self.is_prepared = True

    def prepare(self) -> None:  # noqa: B027 (a file needs none)
        """Pass over finished parts, with no `--timeout` running. It is called before `next` unless `is_prepared`."""

    @abstractmethod
    def next(self) -> Entry:
        """Give the next entry, and set `exhausted` with the last. One thread at a time calls this."""

    @abstractmethod
    def load(self, entry: Entry) -> Any:
        """Begin an attempt: call the handler's `load`."""

    @abstractmethod
    def undo(self, entry: Entry, error: BaseException) -> bool:
        """Clear up after a failed attempt, and say whether to count it. Raise if it was the storage's fault."""

    def keep(self, entries: list[Entry]) -> None:  # noqa: B027 (a file's result is on its way to OUT anyway)
        """Put new results out of a crash's reach. The thread that predicts calls this before its next call."""

    def give_up(self, entry: Entry, failure: Failure) -> None:
        entry.failure, entry.skip = failure, True

    def begin_saving(self, entry: Entry) -> float:
        """Do what comes before waiting for the disk. Return the seconds that went into encoding the result."""
        return 0.0

    def flush(self, entry: Entry) -> None:  # noqa: B027 (it may all be left to `finish`)
        """Wait until what `begin_saving` wrote is on the disk."""

    @abstractmethod
    def finish(self, entry: Entry) -> Outcome | None:
        """Take an entry's result or failure. With the last, publish, and return what came of the ticket."""

    def measure(self, entry: Entry, outcome: Outcome | None) -> None:
        """Note the room that a finished entry takes in OUT."""
        self.context.measure(entry.name, bytes=outcome.size if isinstance(outcome, Done) else 0)

    def still_changing(self, now: Version | None) -> Returned | None:
        """Hand the ticket back again if it was put off for a changing input, and that has changed since."""
        ticket = self.ticket
        return Returned(ticket.id, now, ticket.changes) if ticket.seen and ticket.seen != now else None

    def changed_meanwhile(self, before: Version, now: Version) -> Returned | None:
        """Hand the ticket back if its input changed while it was read. Raise if that happens every time."""
        ticket = self.ticket
        if not now.replaces(before):
            return None
        if ticket.changes >= MOST_CHANGES:
            advice = "A handler must not write to its input."
            raise ItemError(f"{ticket.claim.item} changes whenever it is processed. {advice}")
        return Returned(ticket.id, now, ticket.changes + 1)


def spare_folder(runner: str) -> Path:
    """Where a runner's workers keep local copies of remote inputs."""
    return Path(tempfile.gettempdir(), f"shardrun-{runner}-inputs")


class InputItem(Item):
    """An item in IN. If that is remote, it is copied here only when its path is asked for."""

    reading: Reading | None = None

    def __init__(self, name: str, context: Context, out: Callable[[], Path] | None = None) -> None:
        self.name = name
        self._context = context
        self._make_out = out
        self._local: Path | None = None
        self._copy: Path | None = None

    @property
    def path(self) -> Path:
        if self._local is None:
            if self._context.root.storage.whole_files:
                self._copy = spare_folder(self._context.config.runner) / os.urandom(8).hex()
                self._copy.parent.mkdir(mode=0o700, exist_ok=True)
            local = self.reading.local if self.reading else partial(self._context.root.storage.local, self.name)
            self._local = local(self._copy or _NOWHERE)
        return self._local

    @property
    def out(self) -> Path:
        if self._make_out is None:
            raise ItemError(NOWHERE_TO_WRITE)
        return self._make_out()

    def open(self) -> BinaryIO:
        return self.reading.open() if self.reading else self._context.root.storage.open(self.name)

    def version(self) -> Version | None:
        """Return None on a storage where files appear whole, so that none is ever seen being copied."""
        return None if self._context.root.storage.whole_files else Version.of(self._context.root.storage, self.name)

    def forget(self) -> None:
        if self.reading:
            self.reading.close()
        if self._copy:
            shutil.rmtree(self._copy, ignore_errors=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """In a process that the handler starts, it is a plain item."""
        return Item, (self.path, self.name, self._make_out and self.out)


_NOWHERE = Path()
