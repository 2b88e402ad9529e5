"""A piece that is one input file. No plan fixes its content, so its digest says which checkpoints are its own."""

from dataclasses import replace

from shardrun.errors import ItemError
from shardrun.inputs.content import Content, Reading
from shardrun.inputs.version import MISSING, Version
from shardrun.job.sinks.checkpoints import SavedLines
from shardrun.worker.messages import Outcome
from shardrun.worker.work.base import InputItem
from shardrun.worker.work.piece import PieceWork


class CutFileWork(PieceWork):
    _version = MISSING
    _reading: Reading | None = None

    def _saved(self) -> SavedLines:
        self._version = self._look()
        self._reading = Reading(self.context.root.storage, self.ticket.claim.item)
        self._plan = self._name_of_content(self._reading)
        if self._plan != self._piece.plan:
            self.ticket = replace(self.ticket, unsaved=b"")
        if self._version == MISSING:
            raise ItemError(f"{self.ticket.claim.item} is no longer in IN, or is a link to nothing.")
        if self.still_changing(self._version):
            raise ItemError(f"{self.ticket.claim.item} is still changing.")
        return super()._saved()

    def _stored(self, name: str) -> InputItem:
        (item := InputItem(name, self.context)).reading = self._reading
        return item

    def _name_of_content(self, reading: Reading) -> str:
        """A remote file has not been read yet. Its version stands for it, as it does in checkpoints of format 2."""
        piece, name = self._piece, self._version.id
        if not self.context.root.storage.whole_files and self._outputs.checkpoints.plan_of(piece.output, 1) != name:
            name = reading.content().digest or name
        return f"{name} {piece.epoch}" if piece.epoch else name

    def _content(self) -> Content | None:
        return self._reading.content() if self._reading else None

    def _conclude(self) -> Outcome:
        if self._version != MISSING and (now := self._look()) != MISSING:
            if returned := self.still_changing(self._version):
                return returned._replace(seen=now)
            try:
                if returned := self.changed_meanwhile(self._version, now):  # half a file is not a bad file
                    return returned
            except ItemError as error:
                self._fail(error)
        return super()._conclude()

    def _may_replace(self) -> bool:
        return not self._look().replaces(self._version) and super()._may_replace()

    def _require_current(self) -> str:
        return self._plan

    def _look(self) -> Version:
        return Version.of(self.context.root.storage, self.ticket.claim.item)
