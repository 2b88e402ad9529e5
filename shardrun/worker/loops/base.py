"""What a pipeline and its predict loop know of each other."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from shardrun.worker.activity import ActivityBoard
from shardrun.worker.batch_size import Sizes
from shardrun.worker.messages import Arithmetic, Cause, Outcome, Ready, Share
from shardrun.worker.queues import LINGER, Queues
from shardrun.worker.work.base import Context, Entry, Work


class Stages(NamedTuple):
    """The pipeline on either side of a loop."""

    queues: Queues
    sizes: Sizes
    board: ActivityBoard
    succeeded: Callable[[list[Entry]], None]
    failed: Callable[[list[Entry], str, BaseException], None]
    take_turn: Callable[[float], AbstractContextManager[None]]
    crowded: Callable[[], None]
    """Tells the runner that an item does not fit beside the device's other workers."""


class Loop(ABC):
    """Takes loaded entries from the queues and calls `predict` on them, in one thread."""

    batch_size: int | None = None
    """Set if the loop itself fixes it."""
    linger = LINGER
    interrupted = False
    """A signal came. A program that got it too may have stopped half-way and still have reported success."""
    seconds_each = math.inf
    """What an entry of the latest batch took."""

    out_of_budget = ""
    """If its calls wait for a budget that is used up, the sentence that says so."""

    def __init__(self, context: Context, stages: Stages) -> None:
        self.threads = context.config.placement.threads
        """How many threads `predict` computes with."""
        self._context = context
        self._queues = stages.queues
        self._board = stages.board
        self._succeeded = stages.succeeded
        self._failed = stages.failed

    @abstractmethod
    def run(self) -> Cause | None:
        """Predict until the queues stop. Return a cause if the worker is to be replaced."""

    @property
    def arithmetic(self) -> Arithmetic | None:
        return None

    @property
    def demand(self) -> int | None:
        """The number of tickets to hold, where the runner cannot judge that."""
        return None

    @property
    def in_flight(self) -> int:
        """How many entries are in calls that the queues do not know of."""
        return 0

    def least_seconds(self, seconds: float) -> float:
        """Return the worker's time that an entry takes if its call lasts so long, and every place is filled."""
        return seconds

    def describe(self, ready: Ready) -> Ready:
        """Add what the runner must know of this loop."""
        return ready

    def on_added(self, works: list[Work]) -> None:  # noqa: B027
        """The worker was given these tickets."""

    def on_settled(self, outcomes: list[Outcome]) -> None:  # noqa: B027
        """The worker is done with these tickets."""

    def on_share(self, share: Share) -> None:  # noqa: B027
        """The worker's share of its device has changed. Any thread may call this."""
