"""How many tickets a worker with many calls in flight should hold.

The runner cannot tell: one slow call keeps its piece open long after the piece has stopped filling any others.
"""

import math
from collections.abc import Iterable

from shardrun.worker.messages import Outcome
from shardrun.worker.work.base import Work


class Demand:
    """Learns how many parts a ticket usually has. Several threads may use it at once."""

    def __init__(self, parts_per_ticket: int) -> None:
        self._usual = float(parts_per_ticket)
        self._held: dict[int, Work] = {}

    def add(self, works: Iterable[Work]) -> None:
        self._held.update({work.ticket.id: work for work in works})

    def settle(self, outcomes: Iterable[Outcome]) -> None:
        for outcome in outcomes:
            if (work := self._held.pop(outcome.ticket)).exhausted:
                self._usual += (max(1, work.parts_given) - self._usual) / 4

    def tickets(self, parts: float) -> int:
        """Return how many tickets to hold, so that this many parts are still to be read."""
        held = list(self._held.values())
        unread = sum(max(1, (work.size or self._usual) - work.position) for work in held if not work.exhausted)
        unread += sum(work.parts_waiting for work in held)  # or a table of equal rows would be claimed whole
        return max(1, len(held) + math.ceil((parts - unread) / self._usual))
