"""The claims that this runner holds, as tickets: those that wait for a worker, and counts of the rest."""

import itertools
import math
import socket
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace

from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.failures import Failure
from shardrun.job.sources.piece import Piece
from shardrun.runner.claimer import Claimer
from shardrun.runner.failure_log import log_failure
from shardrun.runner.piece_tracker import PieceTracker
from shardrun.runner.run_limit import RunLimit
from shardrun.util.logs import log
from shardrun.worker.messages import Done, Failed, Ticket

_ALONE_FROM_OWNER = 3
"""From this owner on an item runs alone, so that one that kills machines takes no others along."""
_POSTPONED_FOR = _LONGEST_WAIT = 1.0


class TicketQueue:
    claimer: Claimer
    """Where claims go back to. It is set before the first is made."""

    def __init__(
        self, piece_of: Callable[[str], Piece | None], pieces: PieceTracker | None = None, limit: RunLimit | None = None
    ) -> None:
        self.pieces = pieces
        self.limit = limit or RunLimit()
        self.made: list[tuple[Claim, tuple[str, str, str, bool]]] = []
        """What is to be recorded of the outputs, since its reader last cleared it."""
        self.waiting: deque[Ticket] = deque()
        self.taken = 0
        """Claims made and not given back."""
        self.partly_done = 0
        self.done = self.failed = self.bytes = self.bad_rows = self.takeovers = 0
        self._piece_of = piece_of
        self._unwanted_for = 0.0
        self._ids = itertools.count(1)
        self._postponed: deque[tuple[float, Ticket]] = deque()

    @property
    def held(self) -> int:
        return self.taken - self.done - self.failed

    @property
    def parts_each(self) -> float:
        """How many things to predict a ticket has had so far."""
        if self.pieces is None:
            return 1
        return max(1, self.pieces.done / tickets) if (tickets := self.done + self.partly_done) else math.inf

    def issue(self, claims: Iterable[Claim]) -> list[Ticket]:
        tickets = [
            Ticket(next(self._ids), claim, self._piece_of(claim.item), claim.number >= _ALONE_FROM_OWNER)
            for claim in claims
        ]
        for ticket in tickets:
            self.limit.grant(ticket)
            ticket.too_small = self.claimer.too_small.get(ticket.claim.output, 0)
        self.taken += len(tickets)
        self.takeovers += sum(ticket.claim.number > 1 for ticket in tickets)
        return tickets

    def issue_canary(self, item: str) -> Ticket:
        return Ticket(next(self._ids), Claim(item, item), self._piece_of(item), alone=True, canary=True)

    def take(self, most: int, for_an_idle_worker: bool, gpu_gib: float) -> list[Ticket]:
        """A ticket that must run alone waits at the front for an idle worker. Those that do not fit are passed over."""
        waiting, taken, passed = self.waiting, list[Ticket](), list[Ticket]()
        while waiting and len(taken) < most:
            if waiting[0].too_small >= gpu_gib:
                passed.append(waiting.popleft())
            elif not waiting[0].alone:
                taken.append(waiting.popleft())
            else:
                taken = taken or ([waiting.popleft()] if for_an_idle_worker else [])
                break
        waiting.extendleft(reversed(passed))
        return taken

    def postpone(self, ticket: Ticket) -> None:
        log.info("%s is still being written, so it is left for later.", ticket.claim.item, extra={"once": True})
        self._postponed.append((time.monotonic() + _POSTPONED_FOR, ticket))

    def requeue_postponed(self, now: float) -> None:
        while self._postponed and self._postponed[0][0] <= now:
            self.waiting.append(self._postponed.popleft()[1])

    def mark_done(self, finished: list[tuple[Ticket, Done]]) -> None:
        for ticket, done in finished:
            self.limit.settle(ticket.id, done.begun)
            self.bad_rows += done.bad_rows
            if done.is_partial:
                self.taken, self.partly_done = self.taken - 1, self.partly_done + 1
                self.claimer.hand_back(ticket.claim, is_sampled=ticket.most is None or done.begun != ticket.most)
        published = [pair for pair in finished if not pair[1].is_partial]
        self.done += len(published)
        self.bytes += sum(done.size for _, done in published)
        self.made += [(ticket.claim, done.made) for ticket, done in published if done.made]
        if self.pieces:
            for ticket, _ in published:
                self.pieces.published(ticket.claim.output)
        self.claimer.published([ticket.claim for ticket, _ in published])

    def release(self, tickets: list[Ticket]) -> None:
        if tickets:
            self.taken -= len(tickets)
            for ticket in tickets:
                self.limit.settle(ticket.id, 0)
            self.claimer.release([ticket.claim for ticket in tickets])

    def hand_on(self, ticket: Ticket, failed: Failed) -> None:
        name, gib = failed.failure.item, failed.failure.gpu_gib
        log.info("%s does not fit in %d GiB. Such items wait for a larger GPU.", name, gib, extra={"once": True})
        self.taken -= 1
        self.limit.settle(ticket.id, failed.begun)
        self.claimer.hand_on(ticket.claim, gib)

    def release_all(self) -> None:
        """Give up every claim, also those whose tickets went with workers that were stopped."""
        self.taken -= self.held
        self.limit.release_all()
        self.waiting.clear()
        self._postponed.clear()
        self.claimer.release_all()

    def release_if_unwanted(self, seconds: float) -> None:
        """Give other runners the tickets that no worker has room for. Those that carry a history stay."""
        self._unwanted_for = self._unwanted_for + seconds if self.waiting else 0.0
        if self._unwanted_for < _LONGEST_WAIT:
            return
        self._unwanted_for = 0.0
        is_plain = [
            each
            == Ticket(each.id, each.claim, each.piece, most=each.most, too_small=each.too_small, may_wait=each.may_wait)
            for each in self.waiting
        ]
        self.release(list(itertools.compress(self.waiting, is_plain)))
        self.waiting = deque(ticket for ticket, plain in zip(self.waiting, is_plain, strict=True) if not plain)

    def record_failure(self, ticket: Ticket, failure: Failure, device: str) -> None:
        self.failed += 1
        self.limit.settle(ticket.id)
        self.claimer.fail(ticket.claim, replace(failure, host=socket.gethostname(), device=device))
        error = failure.error.partition("\n")[0]
        named = error.startswith(f"{failure.item} ") and not failure.traceback
        line = error if named else f"{failure.item} failed in {failure.stage}: {error}"
        log_failure(self.failed, line, failure.traceback)
