"""One place for a worker, through all the processes that fill it: its state, and the tickets that it holds."""

import enum
import math
import time
from dataclasses import dataclass, field

from shardrun.runner.placement import Place
from shardrun.runner.worker_process import Worker
from shardrun.worker.activity import Activity
from shardrun.worker.messages import Arithmetic, Cause, Ready, Ticket

_MOST_HELD = 2048
_SLOW_FLOOR, _SLOW_FACTOR, _SLOW_FIRST = 5.0, 20, 600.0


class SlotState(enum.Enum):
    EMPTY = "it has no process"
    LOADING = "its process loads the model"
    READY = "its process takes tickets"
    FAULTED = "its process is ending for a known cause, such as a timeout, which counts as a crash"
    STOPPING = "its process was told to stop, so its exit is no one's fault"
    RETIRING = "the same, and no other will be started"
    RETIRED = "it has no process, and gets none"


@dataclass(eq=False)
class Slot:
    """Only the supervisor changes `state`. docs/architecture.md draws the transitions."""

    place: Place
    state: SlotState = SlotState.EMPTY
    seconds_in_state: float = 0.0
    worker: Worker | None = None
    model: Ready | None = None
    """What the latest process to load the model said of it."""
    exit_cause: Cause | None = None
    """Why it is FAULTED."""
    in_flight: dict[int, Ticket] = field(default_factory=dict)
    batch_size: int = 1
    loaders: int = 1
    demand: int | None = None
    """If its `predict` is async, the number of tickets that its worker wants to hold."""
    threads: int | None = None
    """How many its worker last said that it computes with."""
    arithmetic: Arithmetic | None = None
    out_of_budget: str = ""
    finished: int = 0
    load_seconds: float = 0.0
    idle_for: float = 0.0
    overloaded_for: float = 0.0
    """Seconds for which it has held more than its window."""
    _rate: float = 0.0
    _rate_at: float = 0.0
    _ages: dict[Activity, float] = field(default_factory=dict)
    _longest: float = 0.0

    @property
    def number(self) -> int:
        return self.place.number

    @property
    def is_idle(self) -> bool:
        return self.state is SlotState.READY and not self.in_flight

    @property
    def is_retired(self) -> bool:
        return self.state in (SlotState.RETIRING, SlotState.RETIRED)

    @property
    def slow_after(self) -> float:
        """The time past which one call is far slower than the rest."""
        return max(_SLOW_FLOOR, _SLOW_FACTOR * self._longest) if self.finished else _SLOW_FIRST

    def enter(self, state: SlotState, exit_cause: Cause | None = None) -> None:
        self.state, self.exit_cause, self.seconds_in_state, self._ages = state, exit_cause, 0.0, {}

    def count_finished(self, count: int) -> None:
        self._rate, self._rate_at = self.per_second() + count, time.monotonic()
        self.finished += count

    def room(self, share: int | None, parts_each: float) -> int:
        held = len(self.in_flight)
        if self.state is not SlotState.READY or (held == 1 and next(iter(self.in_flight.values())).alone):
            return 0
        window = self.window(share, parts_each)
        room = window - held
        # While it has plenty in hand, wait until a group is worth claiming: each top-up wakes four threads.
        has_plenty = self.demand is None and 4 * room < window and held >= 2 * self._two_batches(parts_each)
        return 0 if has_plenty else max(0, room)

    def window(self, share: int | None, parts_each: float) -> int:
        """How many it should hold: one at first, then a second's work or two batches, and at most its share."""
        work = self.demand or min(max(self._two_batches(parts_each), int(self.per_second())), _MOST_HELD)
        return max(1, work if share is None else min(work, share))

    def _two_batches(self, parts_each: float) -> int:
        assert self.model
        if self.model.prefetch and self.finished:
            return max(2, math.ceil(2 * self.batch_size / parts_each))
        return self.batch_size if self.model.fills_batches else 1

    def time_activities(self, seconds: float) -> dict[Activity, float]:
        """Add `seconds` to the age of each call that its process is still in."""
        assert self.worker
        ages = {each: self._ages.get(each, -seconds) + seconds for each in self.worker.board.read()}
        self._longest = max([self._longest, *(age for each, age in self._ages.items() if each not in ages)])
        self._ages = ages
        return ages

    def per_second(self) -> float:
        """An exponential moving average with a time constant of one second. It starts low, never high."""
        return self._rate * math.exp(self._rate_at - time.monotonic())
