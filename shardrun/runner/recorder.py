"""Record what this runner's outputs were made from."""

import threading
from collections.abc import Callable

from shardrun.job.content.records import Record, Records, RecordWriter
from shardrun.job.protocol.session import Session
from shardrun.runner.ticket_queue import TicketQueue
from shardrun.util.logs import start_thread

_TEND_EVERY = 0.1


class Recorder:
    """A thread of its own writes the records, so that the runner's loop never waits for storage."""

    def __init__(self, session: Session, tickets: TicketQueue, on_error: Callable[[BaseException], None]) -> None:
        self.writer = RecordWriter(Records(session.storage, session.id))
        self._tickets, self._on_error = tickets, on_error
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_idle = False

    def take(self, model: str, is_idle: bool) -> None:
        """Take what the tickets have to record. A runner that `is_idle` writes at once, since others may wait."""
        if made := self._tickets.made:
            self._tickets.made = []
            self.writer.add(Record(claim.output, claim.item, *facts, model) for claim, facts in made)
            self._thread = self._thread or start_thread("records", self._tend, self._on_error)
        self._is_idle = is_idle

    def stop(self) -> None:
        self._stopped.set()
        self.writer.close()

    def _tend(self) -> None:
        while not self._stopped.wait(_TEND_EVERY):
            self.writer.tend(self._is_idle)
