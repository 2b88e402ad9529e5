"""A piece that is one input file. No plan fixes its content, so its size and time say which checkpoints are its own."""

from dataclasses import replace

from shardrun.errors import ItemError
from shardrun.inputs.follow import signature
from shardrun.job.sinks.checkpoints import SavedLines
from shardrun.worker.messages import Outcome, Returned
from shardrun.worker.work.base import MOST_CHANGES
from shardrun.worker.work.piece import PieceWork


class CutFileWork(PieceWork):
    _seen: tuple[int, float] | None = None

    def _saved(self) -> SavedLines:
        self._seen = seen = self._signature()
        self._plan = f"{seen[0]} {seen[1]!r}"
        if self._plan != self.ticket.piece.plan:
            self.ticket = replace(self.ticket, unsaved=b"")
        if seen[0] < 0:
            raise ItemError(f"{self.ticket.claim.item} is no longer in IN, or is a link to nothing.")
        if self.ticket.seen not in (None, seen):
            raise ItemError(f"{self.ticket.claim.item} is still changing.")
        return super()._saved()

    def _conclude(self) -> Outcome:
        ticket = self.ticket
        if self._seen and (now := self._signature())[0] >= 0:
            if ticket.seen not in (None, self._seen):
                return Returned(ticket.id, now, ticket.changes)
            if now != self._seen:  # half a file is not a bad file
                if ticket.changes < MOST_CHANGES:
                    return Returned(ticket.id, now, ticket.changes + 1)
                self._fail(ItemError(f"{ticket.claim.item} changes whenever it is processed."))
        return super()._conclude()

    def _signature(self) -> tuple[int, float]:
        return signature(self.context.root.storage, self.ticket.claim.item)
