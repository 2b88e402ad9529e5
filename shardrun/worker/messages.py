"""What a runner and its workers say to each other. Results go straight to storage, and not this way.

runner ──▶ worker    WorkerConfig, once;  then lists of Ticket, and perhaps Share and Recall;  then STOP
runner ◀── worker    Ready or Fatal, once;  then Report, Notice, Crowded;  at worst Cause or Fatal;  last, Exited
runner ◀── journal   Resumed, PartsDone and PartFailed, for pieces. These hold results, for checkpoints
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any, NamedTuple

from shardrun.config.settings import Settings
from shardrun.errors import ShardrunError
from shardrun.formats.piece_file import Line
from shardrun.inputs.version import Version
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.failures import Failure
from shardrun.job.sinks.checkpoints import Tally
from shardrun.job.sources.piece import Piece
from shardrun.models.base import Placement
from shardrun.models.spec import ModelSpec

STOP = "stop"
"""Start nothing more, publish what is computed, and leave."""


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker knows of its job."""

    runner: str
    root: str
    out: str
    model: ModelSpec
    settings: Settings = Settings()
    """Every option but `--model`, which `model` stands for."""
    root_identity: object = None
    """IN's `InputRoot.identity` when the run began."""
    placement: Placement = Placement()
    gpu_gib: int = 0
    """As in `Place`."""


class Position(NamedTuple):
    """Where in a piece a worker is. With neither number, it is reading the input or writing the output."""

    part: int = -1
    """The number of the part that is being loaded or predicted."""
    whole: int = -1
    """The number of the row or file that is being cut into parts."""


@dataclass(slots=True)
class Ticket:
    """A claimed item, as handed to a worker."""

    id: int
    claim: Claim
    piece: Piece | None = None
    """Set if the item has many results."""
    alone: bool = False
    """Nothing else runs in the worker meanwhile, so that a crash has one suspect."""
    attempts: int = 0
    canary: bool = False
    """A finished item, run again only to see that the worker is healthy. Nothing is published."""
    seen: Version | None = None
    """The input's version when it was last found to be changing."""
    changes: int = 0
    rerun: bool = False
    """A worker died while it held this, perhaps after publishing it."""
    errors_stand: bool = False
    """The machine has been shown to be healthy, so this piece's errors count even if none of its parts passes."""
    unbatched_below: int = 0
    """The parts before this number run one at a time, so that a crash has one suspect."""
    crashes: Mapping[Position, int] | None = None
    """How often a worker has died at each position."""
    fatal: Mapping[Position, str] | None = None
    """What is known to kill workers, each with the error to write in its place."""
    unsaved: bytes = b""
    """Lines of a piece that earlier workers finished, and that are in no checkpoint yet."""
    most: int | None = None
    """Under --limit, how many of a piece's rows or files may be begun; or of a stretch's parts."""
    too_small: int = 0
    """The most GiB of GPU memory that it is known not to fit."""
    may_wait: bool = False
    """A larger GPU works on the job, so what does not fit this one is neither retried nor written as an error."""


_further_values = attrgetter(*(each.name for each in fields(Ticket)[2:]))


def pack_tickets(tickets: list[Ticket]) -> list[tuple[Any, ...]]:
    """As plain tuples, which pickle without a call of Python code for each."""
    return [(ticket.id, tuple(ticket.claim), _further_values(ticket)) for ticket in tickets]


def unpack_tickets(packed: list[tuple[Any, ...]]) -> list[Ticket]:
    return [Ticket(number, Claim(*claim), *further) for number, claim, further in packed]


@dataclass(frozen=True)
class Share:
    """What a worker has of its device, where the runner chooses how many workers that gets."""

    threads: int
    is_shared: bool


@dataclass(frozen=True)
class Recall:
    """Another worker is idle: return the tickets that wait, all but the first `keep`."""

    keep: int


@dataclass(frozen=True)
class Crowded:
    """One item does not fit beside the device's other workers. The answer is a `Share` that is not shared."""


@dataclass(frozen=True)
class Ready:
    suffix: str
    include: tuple[str, ...]
    task: str | None
    weights: str | None
    runtime: str
    batch_size: int
    prefetch: bool
    """Whether holding the next batch lets loading overlap with the device's work."""
    resident_bytes: int = 0
    """What the process takes of the machine's memory, with the model loaded."""
    demand: int | None = None
    """If `predict` is async, the number of tickets that the worker wants to hold."""
    cut: str | None = None
    """The name of the model's own cutter."""
    join: str = ""
    """As in `ModelTraits`."""
    fills_batches: bool = False
    """A call is so dear that even the first should be a full batch."""


class Done(NamedTuple):
    ticket: int
    began: float
    """When its predict began. Times in messages are `time.monotonic`, which a machine's processes share."""
    size: int = 0
    bad_rows: int = 0
    made: tuple[str, str, str, bool] | None = None
    """For its record: the input's stamp and digest, the output's digest, and whether the result was cut off."""
    is_partial: bool = False
    """Only some of a piece was to be done. Its lines are in the journal, and nothing is published."""
    begun: int | None = None
    """How much of the ticket's `most` it has used."""


class Failed(NamedTuple):
    ticket: int
    failure: Failure
    at: float
    """When it first went wrong. A success that began later shows that the worker was healthy."""
    parts: int = 0
    """For a piece that was read but is not published, how many of its parts failed."""
    doubts_network: bool = False
    """A download failed while nothing showed that the network works."""
    begun: int = 0
    """For a piece that waits for a larger GPU, how much of the ticket's `most` it has used."""


class Returned(NamedTuple):
    """Handed back undone: its input is changing (`seen`), it was recalled, or its program keeps failing (`alone`)."""

    ticket: int
    seen: Version | None = None
    changes: int = 0
    alone: bool = False


Outcome = Done | Failed | Returned


class Resumed(NamedTuple):
    """A worker has begun a piece from saved lines."""

    ticket: int
    tally: Tally
    checkpoints: int
    plan: str
    """The id of its plan's entry, or for a piece that is one file, what stands for that."""


class PartsDone(NamedTuple):
    ticket: int
    records: bytes
    """For a checkpoint."""
    done: int


class PartFailed(NamedTuple):
    ticket: int
    record: bytes
    """For a checkpoint."""
    description: Line
    """As `Piece.describe_error` gives it."""
    is_repeat: bool = False
    """It had failed before, and `retry` took that back."""
    doubts_network: bool = False


Journalled = Resumed | PartsDone | PartFailed


class Arithmetic(NamedTuple):
    """What `-o precision=auto` has chosen in a worker, and why."""

    precision: str
    evidence: str


Measurement = tuple[str, str, float]
"""The name of a file or row, what was measured of it, and how much that was."""


@dataclass(frozen=True)
class Report:
    outcomes: list[Outcome]
    batch_size: int
    loaders: int = 1
    seconds: dict[str, float] = field(default_factory=dict)
    """Time spent since the last report, by the names in `job.ops.bottleneck`."""
    counts: dict[str, int] = field(default_factory=dict)
    """What `BuiltIn.counts` has gained since the last report."""
    demand: int | None = None
    arithmetic: Arithmetic | None = None
    threads: int | None = None
    """A new `Share` takes effect only between the steps of `predict`."""
    out_of_budget: str = ""
    """If its calls wait for a budget that is used up, the sentence that says so."""
    measurements: Sequence[Measurement] = ()


@dataclass(frozen=True)
class Notice:
    level: int
    text: str
    once: str | None


@dataclass(frozen=True)
class Cause:
    """Why a worker's process ends. A worker that knows sends this before it exits."""

    failure: Failure
    part: int = -1
    suspects: Mapping[int, int] = field(default_factory=dict)
    """The tickets that were in a call, each with the highest of its parts that was."""
    whole: int = -1

    @property
    def position(self) -> Position:
        return Position(self.part, self.whole)

    @property
    def headline(self) -> str:
        return self.failure.error.partition("\n")[0].rstrip(".")


class DeviceFault(Cause):
    """A sticky CUDA error: every later call in this process would fail too."""


class EngineDeath(Cause):
    """The engine that the worker started has ended, or no longer answers. The traceback is its last output."""


@dataclass(frozen=True)
class Fatal:
    """The worker cannot go on."""

    error: ShardrunError
    ends_the_run: bool = True
    """False if the fault may be this device's alone."""


class Exited(NamedTuple):
    """The worker, and all that it started, are gone."""

    status: int


FromWorker = Ready | Report | Journalled | Notice | Crowded | Cause | Fatal | Exited
