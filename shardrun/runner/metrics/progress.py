"""How the whole job stands, as far as one runner knows."""

from dataclasses import dataclass

from shardrun.runner.events import JobState
from shardrun.runner.ticket_queue import TicketQueue
from shardrun.summary import Counts


@dataclass(frozen=True)
class Progress:
    """The whole job, all machines together."""

    items: Counts
    rows: Counts | None = None
    activity: str = "running"
    """"loading", "running" or "waiting"."""
    scanning: bool = False
    runners: int = 1


def estimate(job_state: JobState, tickets: TicketQueue) -> Counts:
    """Count the job's items as they were last listed, or if that is older, as first listed plus what came since."""
    total, done, failed, others = job_state.total, job_state.done, job_state.failed, job_state.others.items
    if not job_state.settled:
        done = min(max(done, job_state.done_at_first + tickets.done + others.done), total - failed)
        failed = min(max(failed, job_state.failed_at_first + tickets.failed + others.failed), total - done)
    return Counts("item", total, done, failed)
