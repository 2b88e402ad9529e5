"""How the whole job stands, as far as one runner knows."""

from dataclasses import dataclass

from shardrun.runner.events import JobState
from shardrun.runner.ticket_queue import TicketQueue
from shardrun.summary import RowCounts


@dataclass(frozen=True)
class Progress:
    """The whole job, all machines together."""

    total: int
    done: int
    failed: int
    scanning: bool
    runners: int
    items_per_second: float
    activity: str
    """"loading", "running" or "waiting"."""
    rows: RowCounts | None = None
    rows_per_second: float = 0.0

    @property
    def left(self) -> int:
        return self.total - self.done - self.failed


def estimate(job_state: JobState, tickets: TicketQueue) -> tuple[int, int]:
    """Return the job's done and failed items: as listed, or if that is older, as first listed plus what came since."""
    if job_state.settled:
        return job_state.done, job_state.failed
    done = max(job_state.done, job_state.done_at_first + tickets.done + job_state.others.done)
    failed = max(job_state.failed, job_state.failed_at_first + tickets.failed + job_state.others.failed)
    done = min(done, job_state.total - job_state.failed)
    return done, min(failed, job_state.total - done)
