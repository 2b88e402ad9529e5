"""What this runner's workers have finished of their pieces: counted, logged, and kept in checkpoints."""

import threading
from collections.abc import Callable
from dataclasses import replace

from shardrun.formats.piece_file import Line
from shardrun.inputs.split.splitter import describe_part
from shardrun.job.sinks.checkpoint_writer import CheckpointWriter
from shardrun.job.sinks.checkpoints import Tally
from shardrun.runner.failure_log import log_failure
from shardrun.util.logs import start_thread
from shardrun.worker.messages import PartsDone, Resumed, Ticket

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
            while not self._stopped.wait(_TEND_EVERY):
                self._writer.tend()
            self._writer.remove_void()

        self._thread = start_thread("checkpoints", tend, on_error)

    def stop(self) -> None:
        """What is unsaved now is saved as its claim is released."""
        self._stopped.set()
        if self._thread:
            self._thread.join()

    def on_message(self, ticket: Ticket, message: PartsDone | Resumed) -> None:
        output = ticket.claim.output
        if isinstance(message, Resumed):
            self._writer.resume(output, message.plan, message.tally, message.checkpoints)
            self.news[output] = message.tally
            return
        plan = self._writer.plan_of(output) or ticket.piece.plan
        self.news[output] = self._writer.add(output, plan, message.records, message.done, message.errors)
        self.done += message.done
        for error in message.errors:
            self._log(error)

    def with_unsaved_lines(self, ticket: Ticket) -> Ticket:
        piece = ticket.piece._replace(plan=self._writer.plan_of(ticket.claim.output) or ticket.piece.plan)
        return replace(ticket, piece=piece, unsaved=self._writer.unsaved(ticket.claim.output))

    def published(self, output: str) -> None:
        self._writer.published(output)

    def _log(self, error: Line) -> None:
        self.failed += 1
        if self.failed <= _LOGGED_FAILURES:
            cause = str(error["error"]).partition("\n")[0]
            log_failure(self.failed, f"{describe_part(error)} failed: {cause}")
