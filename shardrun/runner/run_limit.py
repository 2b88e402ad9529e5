"""`--limit`: how many more files or rows this runner may begin."""

import math

from shardrun.inputs.split.stretch import Joining
from shardrun.worker.messages import Ticket


class RunLimit:
    """A ticket takes its part as it is issued, and gives back what it has not used."""

    def __init__(self, limit: int | None = None) -> None:
        self.used = self.piece_size = 0
        self._limit = limit
        self._granted: dict[int, int] = {}
        self._taken = 0

    @property
    def claims_left(self) -> float:
        return math.ceil(max(0, self._limit - self._taken) / (self.piece_size or 1)) if self._limit else math.inf

    def grant(self, ticket: Ticket) -> None:
        if not self._limit or (ticket.piece and isinstance(ticket.piece.splitter, Joining)):
            return
        if self.piece_size and ticket.piece:
            ticket.most = max(1, min(self._limit - self._taken, ticket.piece.splitter.size or self.piece_size))
        self._granted[ticket.id] = ticket.most or 1
        self._taken += ticket.most or 1

    def settle(self, ticket: int, used: int | None = None) -> None:
        """Without `used`, the ticket has used all that it had."""
        granted = self._granted.pop(ticket, 0)
        used = granted if used is None else min(used, granted)
        self._taken, self.used = self._taken - granted + used, self.used + used

    def release_all(self) -> None:
        self._taken, self._granted = self.used, {}
