"""The predict loop for a program that takes a folder. Each start is dear, so a crash is narrowed down by halves."""

import math
import time
from dataclasses import replace
from typing import cast

from shardrun.errors import ItemError, UsageError
from shardrun.models.user.folder_command import BatchError, FolderCommand
from shardrun.util.logs import log
from shardrun.worker.batch_size import Search
from shardrun.worker.loops.batches import BatchCall, BatchLoop
from shardrun.worker.messages import Ready
from shardrun.worker.tracebacks import lacked_gpu_memory, summary
from shardrun.worker.work.base import Entry
from shardrun.worker.work.program_file import ProgramWork

_MOST_LONE_FAILURES = 3
"""Once so many more items have failed alone than have passed, a failed batch goes back to the runner."""


class ProgramLoop(BatchLoop):
    linger = math.inf
    _lone_failures = 0

    def describe(self, ready: Ready) -> Ready:
        return replace(ready, fills_batches=True)

    def _run(self, batch: list[Entry], search: Search) -> float:
        began = time.monotonic()
        for group in cast(FolderCommand, self._handler).separate([entry.value for entry in batch]):
            self._run_program([batch[at] for at in group], search)
        search.ran(len(batch), seconds := time.monotonic() - began)
        return seconds

    def _run_program(self, batch: list[Entry], search: Search) -> None:
        if self.interrupted or (error := self._wait(self._start(self._handler, batch, search))) is None:
            return
        if isinstance(error, BatchError) and len(batch) > 1:
            log.info("A batch failed, so it is run again in halves: %s", summary(error), extra={"once": True})
            for half in batch[: len(batch) // 2], batch[len(batch) // 2 :]:
                if self._lone_failures < _MOST_LONE_FAILURES:
                    self._run_program(half, search)
                    continue
                for entry in half:
                    cast(ProgramWork, entry.work).hand_back(entry)
                self._succeeded(half)
        elif not self.interrupted:
            counts = not (batch[0].attempts or (batch[0].work.ticket.may_wait and lacked_gpu_memory(error)))
            self._lone_failures = min(self._lone_failures + counts, 2 * _MOST_LONE_FAILURES)
            self._program_failed(batch, error)

    def _pass_on(self, batch: list[Entry]) -> None:
        """Pass on the results that the program wrote, and fail the other items."""
        passed = [entry for entry in batch if not isinstance(entry.value, ItemError)]
        self._lone_failures = max(0, self._lone_failures - len(passed))
        for entry in [entry for entry in batch if entry not in passed]:
            self._program_failed([entry], entry.value)
        if passed:
            self._succeeded(passed)

    def _program_failed(self, batch: list[Entry], error: BaseException) -> None:
        """Before a canary's failure is taken for the machine's, see if it only lacks the other files of its case."""
        entry, work = batch[0], cast(ProgramWork, batch[0].work)
        if work.ticket.canary and entry.attempts >= self._context.settings.retries:
            call = BatchCall(batch, self._sizes.latest, time.monotonic())
            if others := self._in_view(call, work.passes_with, entry):
                error = UsageError(
                    f"{entry.name} passes beside {others[0]} and fails alone: {summary(error)}\n"
                    "Each file is an item, so it must work alone. Put the files of each case in a folder of their "
                    "own, and use --folders 1 with {in} and {out}."
                )
        self._failed(batch, "predict", error)
