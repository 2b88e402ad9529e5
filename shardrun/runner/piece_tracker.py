"""What this runner's workers have finished of their pieces: counted, logged, and kept in checkpoints."""

import threading
import time
from collections.abc import Callable
from dataclasses import replace

from shardrun.formats.piece_file import Line
from shardrun.inputs.split.splitter import describe_part
from shardrun.job.sinks.checkpoint_writer import CheckpointWriter
from shardrun.job.sinks.checkpoints import Tally
from shardrun.runner.failure_log import log_failure
from shardrun.util.logs import start_thread
from shardrun.worker.messages import PartFailed, Resumed, Ticket

_TEND_EVERY = 0.1
_LOGGED_FAILURES = 1000


class PieceTracker:
    def __init__(self, writer: CheckpointWriter) -> None:
        self.done = self.failed = 0
        """The rows that this runner has computed."""
        self.news: dict[str, Tally] = {}
        """How far pieces have come, since its reader last cleared it."""
        self._writer = writer
        self._stopped = threading.Event()
        self._thread: threading.Thread | None = None

    def start(self, on_error: Callable[[BaseException], None]) -> None:
        def tend() -> None:
            while not self._stopped.wait(0 if self._writer.is_behind else _TEND_EVERY):
                self._writer.tend()
            self._writer.remove_void()

        self._thread = start_thread("checkpoints", tend, on_error)

    def stop(self) -> None:
        """Lines that are still unsaved are saved as their claims are released."""
        self._stopped.set()
        if self._thread:
            self._thread.join()

    def wait_for_room(self) -> None:
        """Hold up a worker's messages, and so the worker, while OUT is slower than it. Memory would fill otherwise."""
        while self._writer.is_behind and self._thread and self._thread.is_alive():
            time.sleep(_TEND_EVERY / 10)

    def resume(self, ticket: Ticket, message: Resumed) -> None:
        self._writer.resume(ticket.claim.output, message.plan, message.tally, message.checkpoints)
        self.news[ticket.claim.output] = message.tally

    def add(self, ticket: Ticket, records: bytes, done: int, errors: tuple[Line, ...] = ()) -> None:
        output = ticket.claim.output
        self.news[output] = self._writer.add(output, self._plan_of(ticket), records, done, errors)
        self.done += done

    def add_errors(self, ticket: Ticket, errors: list[PartFailed]) -> None:
        self.add(ticket, b"".join(error.record for error in errors), 0, tuple(error.description for error in errors))
        for error in errors:
            self._log(error.description)

    def with_unsaved_lines(self, ticket: Ticket) -> Ticket:
        assert ticket.piece
        piece = ticket.piece._replace(plan=self._plan_of(ticket))
        return replace(ticket, piece=piece, unsaved=self._writer.unsaved(ticket.claim.output))

    def _plan_of(self, ticket: Ticket) -> str:
        assert ticket.piece
        return self._writer.plan_of(ticket.claim.output) or ticket.piece.plan

    def published(self, output: str) -> None:
        self._writer.published(output)

    def _log(self, error: Line) -> None:
        self.failed += 1
        if self.failed <= _LOGGED_FAILURES:
            cause = str(error["error"]).partition("\n")[0]
            log_failure(self.failed, f"{describe_part(error)} failed: {cause}")
