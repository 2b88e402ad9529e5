"""What the failure policy can ask for. Only the supervisor carries these out. A slot is given by its number."""

from typing import NamedTuple

from shardrun.errors import ShardrunError
from shardrun.job.protocol.failures import Failure
from shardrun.worker.messages import Done, Failed, PartFailed, Ticket


class MarkDone(NamedTuple):
    published: list[tuple[Ticket, Done]]


class RecordFailure(NamedTuple):
    slot: int
    ticket: Ticket
    failure: Failure


class SaveErrors(NamedTuple):
    """Count these parts of a piece as failed, and add their errors to its checkpoints."""

    ticket: Ticket
    errors: list[PartFailed]


class Release(NamedTuple):
    """Give up the claims, with no record, for any runner to take."""

    tickets: list[Ticket]


class HandOn(NamedTuple):
    """Give up the claim, and mark the item as one for a larger GPU."""

    ticket: Ticket
    failed: Failed


class Requeue(NamedTuple):
    """Put the tickets at the front of the queue, for any slot to take."""

    tickets: list[Ticket]


class Postpone(NamedTuple):
    """Requeue the ticket after a pause, since its input is still being written."""

    ticket: Ticket


class Run(NamedTuple):
    slot: int
    ticket: Ticket


class RunCanary(NamedTuple):
    """Run an item that has an output already, and publish nothing, to see whether the worker is healthy."""

    slot: int
    item: str


class RequestProbes(NamedTuple):
    """Claim items from all over the list, and pass them to `FailurePolicy.on_probes`."""

    slot: int
    number: int


class Restart(NamedTuple):
    slot: int


class Retire(NamedTuple):
    """Stop the slot's worker, and start no other."""

    slot: int
    reason: str


class Abort(NamedTuple):
    """End the run with this error."""

    error: ShardrunError


Action = (
    MarkDone
    | RecordFailure
    | SaveErrors
    | Release
    | HandOn
    | Requeue
    | Postpone
    | Run
    | RunCanary
    | RequestProbes
    | Restart
    | Retire
    | Abort
)
