"""Save results in groups: write them all, flush them all, then publish. The disk takes a group in one go."""

import time
from collections.abc import Callable, Iterator
from typing import Any

from shardrun.worker.activity import ActivityBoard
from shardrun.worker.messages import Outcome
from shardrun.worker.work.base import Context, Entry

_QUICK_SAVE = 0.0004
_LONGEST_GROUP = 0.1
"""Of writing, and of flushing, before results move on. A signal leaves a worker one second to publish them."""
_RAISED = object()


class Saver:
    """Several threads may use it at once."""

    def __init__(
        self,
        context: Context,
        board: ActivityBoard,
        report: Callable[[list[Entry], list[Outcome]], None],
        failed: Callable[[list[Entry], str, BaseException], None],
    ) -> None:
        self.is_quick = False
        """Whether the latest results hardly waited for the storage."""
        self._context = context
        self._board = board
        self._report = report
        self._failed = failed

    def save(self, entries: list[Entry]) -> float:
        """Return the seconds that grew with their number, which on a local disk the shared wait does not."""
        started, writing, encoding = time.monotonic(), 0.0, 0.0

        def write(entry: Entry) -> None:
            nonlocal writing, encoding
            began = time.monotonic()
            encoding += entry.work.begin_saving(entry)
            writing += time.monotonic() - began

        try:
            for written in self._in_groups(entries, write):
                for flushed in self._in_groups(written, lambda entry: entry.work.flush(entry)):
                    self._finish(flushed)
        finally:
            self._board.clear()
        seconds = time.monotonic() - started
        self._context.spend("save", encoding)
        self._context.spend("storage", seconds - encoding)
        self.is_quick = seconds < _QUICK_SAVE * len(entries)
        return writing if self._context.storage.raw.parallel == 1 else seconds

    def _in_groups(self, entries: list[Entry], step: Callable[[Entry], None]) -> Iterator[list[Entry]]:
        """Yield those that pass `step`: all together, unless it is slow, or meets a fault that ends the worker."""
        passed, since = list[Entry](), time.monotonic()
        try:
            for entry in entries:
                if self._try(entry, step) is not _RAISED:
                    passed.append(entry)
                if time.monotonic() - since > _LONGEST_GROUP:
                    yield passed
                    passed, since = [], time.monotonic()
        except Exception:
            yield passed
            raise
        yield passed

    def _finish(self, entries: list[Entry]) -> None:
        finished, outcomes = list[Entry](), list[Outcome]()
        try:
            for entry in entries:
                if (outcome := self._try(entry, entry.work.finish)) is not _RAISED:
                    if self._context.measures:
                        entry.work.measure(entry, outcome)
                    entry.value = None
                    finished.append(entry)
                    outcomes += [outcome] if outcome else []
        finally:
            self._report(finished, outcomes)

    def _try(self, entry: Entry, step: Callable[[Entry], object]) -> Any:
        self._board.show(entry.work.ticket.id, -1, "save")  # for a piece, this is no part's call
        try:
            return step(entry)
        except BaseException as error:
            if entry.skip:  # no code of the handler's ran
                raise
            self._failed([entry], "save", error)
            return _RAISED
