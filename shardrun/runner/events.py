"""All that other threads can tell the runner's loop, and all the reasons for that loop to end."""

import enum
from dataclasses import dataclass
from typing import NamedTuple

from shardrun.job.protocol.claims import Claim
from shardrun.runner.metrics.peer_stats import PeerStats
from shardrun.worker.messages import FromWorker


@dataclass(frozen=True)
class JobState:
    """The whole job, as the claimer last saw it."""

    total: int = 0
    done: int = 0
    failed: int = 0
    """These two come from listings, so they are never too high."""
    done_at_first: int = 0
    failed_at_first: int = 0
    scanning: bool = True
    more_may_come: bool = True
    claimable: bool = False
    few_left: int | None = None
    others_are_alive: bool = False
    """Nothing is left to claim, and every runner that holds the rest has been seen to beat."""
    failed_claims: int = 0
    examples: tuple[str, ...] = ()
    others: PeerStats = PeerStats()
    left_of_sample: int | None = None
    """How many items the run's sample still has work in."""
    larger_gpu: int = 0
    """The GiB of another runner's GPU that is larger than all of ours, if there is one."""

    @property
    def settled(self) -> bool:
        return not self.more_may_come and self.done + self.failed == self.total


class ClaimerUpdate(NamedTuple):
    claimer: object
    claims: list[Claim]
    job_state: JobState


class Checked(NamedTuple):
    """IN has been checked, after all the items of this claimer were settled."""

    claimer: object
    is_current: bool


class ProbesClaimed(NamedTuple):
    slot: int
    claims: list[Claim]


class WorkerMessage(NamedTuple):
    slot: int
    message: FromWorker


class ThreadFailed(NamedTuple):
    error: BaseException


class Signalled(NamedTuple):
    """It only wakes the loop. `Signals.received` is read ahead of the events that wait."""


Event = ClaimerUpdate | Checked | ProbesClaimed | WorkerMessage | ThreadFailed | Signalled


class StopReason(enum.Enum):
    """The values are those of `Summary.stopped_by`, where a signal goes by its name."""

    FINISHED = None
    SAMPLE = "--sample"
    LIMIT = "--limit"
    NO_WAIT = "--no-wait"
    BUDGET = "--budget"
    MAX_TIME = "--max-time"
    SIGNAL = "a signal"

    @property
    def is_urgent(self) -> bool:
        return self in (StopReason.MAX_TIME, StopReason.SIGNAL)
