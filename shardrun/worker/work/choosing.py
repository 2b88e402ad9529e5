"""Run only some of a piece's parts: those of a `--sample`, and no more than `--limit` leaves."""

from collections.abc import Hashable, Iterator

from shardrun.inputs.split.splitter import OneFile, Part
from shardrun.worker.messages import Ticket
from shardrun.worker.work.piece_parts import LeftOutError, PieceParts


class ChosenParts:
    def __init__(self, ticket: Ticket, source: PieceParts) -> None:
        assert ticket.piece
        self.is_partial = False
        """Whether a part has been passed over, so that the piece cannot be published."""
        self._most, self._source = ticket.most, source
        self._counts_parts = isinstance(ticket.piece.splitter, OneFile)
        self._begun: set[Hashable] = set()

    @property
    def begun(self) -> int | None:
        """How much of the ticket's limit is used, if it has one."""
        return self._most and len(self._begun)

    def among(self, parts: Iterator[tuple[int, Part]], has_saved_lines: bool) -> Iterator[tuple[int, Part]]:
        for number, part in parts:
            if isinstance(part.subject, LeftOutError):
                self.is_partial = True
            elif self._is_within_limit(number, part):
                yield number, part
            else:
                self.is_partial = True
                if self._source.can_seek or not has_saved_lines:
                    return
                self._source.only = frozenset()  # the saved lines that follow may have to move

    def _is_within_limit(self, number: int, part: Part) -> bool:
        if self._most is None:
            return True
        key = number if self._counts_parts else self._source.key_of(part.line)[0]
        if len(self._begun) < self._most:
            self._begun.add(key)
        return key in self._begun
