"""The part of the failure policy that decides when a row, frame or page of a piece is to blame."""

from collections.abc import Iterable
from dataclasses import replace

from shardrun.runner import actions
from shardrun.runner.actions import Action
from shardrun.worker.messages import Cause, PartFailed, Position, Ticket


class HeldErrors:
    """A part's error is saved only once a later part of its piece has passed, or the piece is published.

    Until then the machine may be at fault, or the signal that is stopping the run.
    """

    def __init__(self) -> None:
        self._held: dict[int, list[PartFailed]] = {}

    def on_error(self, ticket: Ticket, error: PartFailed) -> list[Action]:
        if ticket.canary:
            return []
        if ticket.errors_stand or error.is_repeat:
            return [actions.SaveErrors(ticket, [error])]
        if not error.doubts_network:  # a later result does not show that the network works
            self._held.setdefault(ticket.id, []).append(error)
        return []

    def confirm(self, ticket: Ticket) -> list[Action]:
        held = self._held.pop(ticket.id, None)
        return [actions.SaveErrors(ticket, held)] if held else []

    def drop(self, tickets: Iterable[Ticket]) -> None:
        """These have left their worker unpublished, so the parts that failed will run again."""
        for ticket in tickets:
            self._held.pop(ticket.id, None)


def under_suspicion(ticket: Ticket, cause: Cause) -> Ticket:
    """Return the ticket to run alone from now on, and the parts that were in a call one at a time."""
    last = max(cause.suspects.get(ticket.id, -1), cause.part if len(cause.suspects) < 2 else -1)
    return replace(ticket, alone=True, unbatched_below=max(ticket.unbatched_below, last + 1))


def without_part(ticket: Ticket, position: Position, error: str) -> Ticket:
    """Return the ticket with this error in place of a part, or of a whole that kills workers as it is cut."""
    fatal = {**(ticket.fatal or {}), position: error}
    if position.part < 0:  # the whole's unsaved parts go, so the numbers of later ones move
        return replace(ticket, fatal={at: text for at, text in fatal.items() if at.part < 0}, crashes=None)
    # Such parts come in runs, so the next one runs by itself.
    return replace(ticket, fatal=fatal, unbatched_below=max(ticket.unbatched_below, position.part + 2))
