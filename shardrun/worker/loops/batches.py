"""Run batches, keeping one in flight where the model allows it, and deal with those that fail."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from shardrun.errors import HalfPrecisionError, ItemError, UsageError
from shardrun.handler import Handler
from shardrun.models import faults
from shardrun.models.base import BuiltIn
from shardrun.models.user.folder_command import BatchError, FolderCommand
from shardrun.util.logs import log
from shardrun.worker import calls
from shardrun.worker.activity import ActivityBoard, last_parts
from shardrun.worker.batch_size import FailedBatch, Search, Sizes
from shardrun.worker.fallback_models import FallbackModels
from shardrun.worker.messages import Arithmetic
from shardrun.worker.tracebacks import summary
from shardrun.worker.work.base import Context, Entry
from shardrun.worker.work.program_file import ProgramWork

if TYPE_CHECKING:
    from shardrun.worker.auto_precision import AutoPrecision

_MOST_LONE_FAILURES = 3
"""Once so many more items have failed alone than have passed, a failed batch goes back to the runner."""
_ROOM_PAUSE = 0.5
"""Before an item that did not fit alone is tried again: a neighbour on the GPU may be about to finish a batch."""


@dataclass(slots=True, eq=False)
class _Call:
    """A batch that has been started. It has a `wait` for its results, or the `error` that starting it raised."""

    batch: list[Entry]
    search: Search
    began: float
    wait: Callable[[], list[Any]] | None = None
    error: BaseException | None = None


class Predictor:
    """For one thread. A batch is started, then concluded: its entries go to `succeeded` or `failed`, in parts or whole.

    A model that overlaps has its next batch started before the last is concluded, so the GPU does not wait for Python.
    """

    def __init__(
        self,
        context: Context,
        sizes: Sizes,
        board: ActivityBoard,
        succeeded: Callable[[list[Entry]], None],
        failed: Callable[[list[Entry], str, BaseException], None],
        make_room: Callable[[], bool],
    ) -> None:
        self.interrupted = False
        """A signal came. A program that had it too may have stopped half-way and still have reported success."""
        self.in_flight: _Call | None = None
        self._context = context
        self._sizes = sizes
        self._board = board
        self._succeeded = succeeded
        self._failed = failed
        self._make_room = make_room
        self._fallbacks = FallbackModels(context.config)
        self._auto = _auto_precision(context.handler, self._fallbacks)
        self._handler = self._auto or context.handler
        self._overlaps = isinstance(context.handler, BuiltIn) and context.handler.overlaps
        self._unfinished: list[_Call] = []
        self._has_worked = self._is_broken = False
        self._concluded_at = 0.0
        self._lone_failures = 0

    @property
    def arithmetic(self) -> Arithmetic | None:
        return self._auto.arithmetic if self._auto else None

    def use_threads(self, count: int) -> None:
        if isinstance(self._context.handler, BuiltIn):
            self._fallbacks.placement = replace(self._fallbacks.placement, threads=count)
            self._context.handler.set_threads(count)

    def run(self, batch: list[Entry]) -> float:
        """Return the seconds that it took. The batch may be left `in_flight`, until the next `run` or `finish`."""
        search = self._sizes.latest = self._sizes.of(batch[0].shape, batch[0].value)
        if isinstance(handler := self._handler, FolderCommand):
            began = time.monotonic()
            for group in handler.separate([entry.value for entry in batch]):
                self._run_program([batch[at] for at in group], search)
            search.ran(len(batch), seconds := time.monotonic() - began)
            return seconds
        if self._auto and self._auto.wants_trial:  # not within a call, since it does not count towards --timeout
            self.finish()
            self._auto.run_trial()
        call = self._start(handler, batch, search)
        self.finish()
        if self._overlaps and not call.error:
            self.in_flight = call
        else:
            self._conclude(call)
        return time.monotonic() - call.began

    def _run_program(self, batch: list[Entry], search: Search) -> None:
        """Each start is dear, so a crash is narrowed down by halves, unless nearly every item seems to cause one."""
        if self.interrupted or (error := self._wait(self._start(self._context.handler, batch, search))) is None:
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
            self._lone_failures = min(self._lone_failures + (not batch[0].attempts), 2 * _MOST_LONE_FAILURES)
            self._program_failed(batch, error)

    def _program_failed(self, batch: list[Entry], error: BaseException) -> None:
        """Before a canary's failure is taken for the machine's, see if it only lacks the other files of its case."""
        entry, work = batch[0], cast(ProgramWork, batch[0].work)
        if work.ticket.canary and entry.attempts >= self._context.settings.retries:
            call = _Call(batch, self._sizes.latest, time.monotonic())
            if others := self._in_view(call, work.passes_with, entry):
                error = UsageError(
                    f"{entry.name} passes beside {others[0]} and fails alone: {summary(error)}\n"
                    "Each file is an item, so it must work alone. Put the files of each case in a folder of their "
                    "own, and use --folders 1 with {in} and {out}."
                )
        self._failed(batch, "predict", error)

    def finish(self) -> None:
        if call := self.in_flight:
            self.in_flight = None
            self._conclude(call)

    def close(self) -> None:
        self._fallbacks.close()

    def _conclude(self, call: _Call) -> None:
        too_large = self._wait_or_recover(call)
        since, self._concluded_at = max(call.began, self._concluded_at), time.monotonic()
        if too_large is None:
            call.search.ran(len(call.batch), self._concluded_at - since)
        elif too_large > 1:  # one item that fits in no batch says nothing about the others
            call.search.too_large(too_large)
            log.debug("A batch of %d ran out of memory; going on with %d.", too_large, call.search.size)

    def _wait_or_recover(self, call: _Call, may_widen: bool = True) -> int | None:
        """Return None if all went well; else the smallest batch that ran out of memory, or 0 after another error."""
        if (error := self._wait(call)) is None:
            return None
        handler, batch, search = self._handler, call.batch, call.search
        if isinstance(error, HalfPrecisionError) and may_widen:
            del error
            return self._wait_or_recover(self._start_on(self._fallbacks.in_float32, batch, search), False) or 0
        if self._is_broken or not faults.is_out_of_memory(error, self._has_worked):
            self._fail(call, error)
            return 0
        message = summary(error)
        del error  # its traceback holds the call's tensors
        if isinstance(handler, BuiltIn):
            handler.free_memory()
        faults.free_memory()
        if len(batch) == 1 and (self._make_room() or (self._auto and self._auto.make_room())):
            return self._wait_or_recover(self._start(handler, batch, search)) or 1
        if len(batch) == 1:
            self._too_large_alone(call, message)
            return 1
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return min(self._wait_or_recover(self._start(handler, half, search)) or len(batch) for half in halves)

    def _fail(self, call: _Call, error: BaseException) -> None:
        call.search.failed(len(call.batch))
        failed_batch = FailedBatch(call.search, len(call.batch)) if len(call.batch) > 1 else None
        for entry in call.batch:
            entry.failed_batch = failed_batch
        self._failed(call.batch, "predict", error)

    def _too_large_alone(self, call: _Call, message: str) -> None:
        config, entry = self._context.config, call.batch[0]
        on_gpu = config.placement.device != "cpu"
        if entry.attempts < config.settings.retries:
            time.sleep(_ROOM_PAUSE)
        elif config.settings.cpu_fallback and on_gpu:
            log.warning("%s does not fit the GPU even alone, so it runs on the CPU.", entry.name)
            if (error := self._wait(self._start_on(self._fallbacks.on_cpu, call.batch, call.search))) is not None:
                self._fail(call, error)
            return
        fix = " --cpu-fallback would run it on the CPU." if on_gpu else ""
        self._fail(call, ItemError(f"Out of memory even in a batch of one.{fix} {message}"))

    def _start_on(self, spare: Callable[[], Handler], batch: list[Entry], search: Search) -> _Call:
        try:
            handler = spare()  # not within a call, since loading a model does not count towards --timeout
        except BaseException as error:
            return _Call(batch, search, time.monotonic(), error=error)
        return self._start(handler, batch, search)

    def _start(self, handler: Handler, batch: list[Entry], search: Search) -> _Call:
        call = _Call(batch, search, time.monotonic())
        values = [entry.value for entry in batch]
        if self._overlaps or len(batch) > 1:  # the board's row names only the first item of one call
            self._unfinished.append(call)
            self._show_unfinished()
        if self._overlaps and not self._is_broken:
            call.wait = self._in_view(call, calls.start, handler, values)
        else:
            call.wait = partial(calls.predict, self._context, handler, values)
        return call

    def _wait(self, call: _Call) -> BaseException | None:
        """Pass a call's results on, or return its error."""
        if self._is_broken:  # the worker is leaving, and has said why
            return None
        results = call.wait and self._in_view(call, call.wait)
        error, call.error, call.wait = call.error, None, None
        if error is not None:
            error = self._in_view(call, faults.true_cause, error)
            self._is_broken = faults.is_sticky_cuda_error(error)
        if call in self._unfinished and not self._is_broken:  # or else every unfinished batch stays a suspect
            self._unfinished.remove(call)
            self._show_unfinished()
        if error is None and not self.interrupted:
            self._has_worked = True
            for entry, result in zip(call.batch, results or (), strict=True):
                entry.take_result(result, call.began)
            if failed_batch := call.batch[0].failed_batch:
                call.batch[0].failed_batch = None
                failed_batch.count_a_pass()
            self._pass_on(call.batch)
        return error

    def _pass_on(self, batch: list[Entry]) -> None:
        if isinstance(self._context.handler, FolderCommand):
            skipped = [each for each in batch if isinstance(each.value, ItemError)]
            batch = [each for each in batch if each not in skipped]
            self._lone_failures = max(0, self._lone_failures - len(batch))
            for entry in skipped:
                self._program_failed([entry], entry.value)
        if batch:
            self._succeeded(batch)

    def _in_view(self, call: _Call, step: Callable[..., Any], *arguments: object) -> Any:
        """Take one step of a call where the runner can see it, and keep what it raises."""
        self._board.show(call.batch[0].work.ticket.id, call.batch[0].part, "predict")
        began = time.monotonic()
        try:
            return step(*arguments)
        except BaseException as error:
            call.error = error
            return None
        finally:
            self._board.clear()
            self._context.spend("predict", time.monotonic() - began)

    def _show_unfinished(self) -> None:
        self._board.show_batch(last_parts((e.work.ticket.id, e.part) for call in self._unfinished for e in call.batch))


def _auto_precision(handler: Handler, copies: FallbackModels) -> "AutoPrecision | None":
    if not (isinstance(handler, BuiltIn) and handler.measure and handler.half_precision is not None):
        return None
    from shardrun.worker.auto_precision import AutoPrecision  # it imports NumPy

    return AutoPrecision(handler, copies.in_half)
