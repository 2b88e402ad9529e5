"""The predict loop for batches. It keeps one in flight where the model allows that, and retries those that fail."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from shardrun.errors import HalfPrecisionError, ItemError
from shardrun.handler import Handler
from shardrun.models import faults
from shardrun.models.base import BuiltIn
from shardrun.util.logs import log
from shardrun.worker import calls
from shardrun.worker.activity import last_parts
from shardrun.worker.batch_size import FailedBatch, Search
from shardrun.worker.fallback_models import FallbackModels
from shardrun.worker.loops.base import Loop, Stages
from shardrun.worker.messages import Arithmetic, Share
from shardrun.worker.queues import BRIEF_CALL
from shardrun.worker.tracebacks import summary
from shardrun.worker.work.base import Context, Entry

if TYPE_CHECKING:
    from shardrun.worker.auto_precision import AutoPrecision

_ROOM_PAUSE = 0.5
"""Before an item that did not fit alone is tried again: a neighbour on the GPU may be about to finish a batch."""


@dataclass(slots=True, eq=False)
class BatchCall:
    """A batch that has been started. It has a `wait` for its results, or the `error` that starting it raised."""

    batch: list[Entry]
    search: Search
    began: float
    wait: Callable[[], list[Any]] | None = None
    error: BaseException | None = None


class BatchLoop(Loop):
    """A batch is started, then concluded: its entries go to `succeeded` or `failed`, in parts or whole.

    A model that overlaps has its next batch started before the last is concluded, so the GPU does not wait for Python.
    """

    def __init__(self, context: Context, stages: Stages) -> None:
        super().__init__(context, stages)
        self._sizes, self._take_turn, self._crowded = stages.sizes, stages.take_turn, stages.crowded
        self._fallbacks = FallbackModels(context.config, context.handler.suffix)
        self._auto = _auto_precision(context.handler, self._fallbacks)
        self._handler = self._auto or context.handler
        self._overlaps = context.traits.runtime.overlaps
        self._share = Share(self.threads, is_shared=False)
        self._started: BatchCall | None = None
        self._unfinished: list[BatchCall] = []
        self._has_worked = self._is_broken = False
        self._concluded_at = 0.0
        context.traits.runtime.between_steps = self._follow_share

    @property
    def arithmetic(self) -> Arithmetic | None:
        return self._auto.arithmetic if self._auto else None

    def on_share(self, share: Share) -> None:
        self._share = share

    def run(self) -> None:
        seconds = math.inf
        while batch := self._queues.next_batch():
            with self._take_turn(seconds):
                while batch:
                    self._follow_share()
                    search = self._sizes.latest = self._sizes.of(batch[0].shape, batch[0].value)
                    seconds = self._run(batch, search)
                    self.seconds_each = seconds / len(batch)
                    goes_on = seconds < BRIEF_CALL or self._started
                    batch = self._queues.next_batch(wait=False) if goes_on else []
            self._conclude_started()
        self._queues.stop()
        self._fallbacks.close()

    def _run(self, batch: list[Entry], search: Search) -> float:
        """Return the seconds that it took. The batch may be left running until the next has started."""
        if self._auto and self._auto.wants_trial:  # not within a call, since it does not count towards --timeout
            self._conclude_started()
            self._auto.run_trial()
        call = self._start(self._handler, batch, search)
        self._conclude_started()
        if self._overlaps and not call.error:
            self._started = call
        else:
            self._conclude(call)
        return time.monotonic() - call.began

    def _follow_share(self) -> None:
        if self.threads != self._share.threads:
            self.threads = self._share.threads
            self._fallbacks.placement = replace(self._fallbacks.placement, threads=self.threads)
            self._context.traits.runtime.set_threads(self.threads)

    def _make_room(self) -> bool:
        """If the runner has put other workers on this device unasked, wait for them to leave, and return True."""
        if not self._share.is_shared:
            return False
        self._crowded()
        while self._share.is_shared and not self._queues.stopping:
            time.sleep(0.02)
        return not self._queues.stopping

    def _conclude_started(self) -> None:
        if call := self._started:
            self._started = None
            self._conclude(call)

    def _conclude(self, call: BatchCall) -> None:
        too_large = self._wait_or_recover(call)
        since, self._concluded_at = max(call.began, self._concluded_at), time.monotonic()
        if too_large is None:
            call.search.ran(len(call.batch), self._concluded_at - since)
        elif too_large > 1:  # one item that fits in no batch says nothing about the others
            call.search.too_large(too_large)
            log.debug("A batch of %d ran out of memory; going on with %d.", too_large, call.search.size)

    def _wait_or_recover(self, call: BatchCall, may_widen: bool = True) -> int | None:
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
        message, gib = summary(error), 0 if faults.is_about_host(error) else self._context.config.gpu_gib
        del error  # its traceback holds the call's tensors
        if isinstance(handler, BuiltIn):
            handler.free_memory()
        faults.free_memory()
        if len(batch) == 1 and (self._make_room() or (self._auto and self._auto.make_room())):
            return self._wait_or_recover(self._start(handler, batch, search)) or 1
        if len(batch) == 1:
            self._too_large_alone(call, message, gib)
            return 1
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return min(self._wait_or_recover(self._start(handler, half, search)) or len(batch) for half in halves)

    def _fail(self, call: BatchCall, error: BaseException) -> None:
        call.search.failed(len(call.batch))
        failed_batch = FailedBatch(call.search, len(call.batch)) if len(call.batch) > 1 else None
        for entry in call.batch:
            entry.failed_batch = failed_batch
        self._failed(call.batch, "predict", error)

    def _too_large_alone(self, call: BatchCall, message: str, gib: int) -> None:
        config, entry = self._context.config, call.batch[0]
        on_gpu, waits = config.placement.device != "cpu", gib and entry.work.ticket.may_wait
        if entry.attempts < config.settings.retries and not waits:
            time.sleep(_ROOM_PAUSE)
        elif config.settings.cpu_fallback and on_gpu and not waits:
            log.warning("%s does not fit the GPU even alone, so it runs on the CPU.", entry.name)
            if (error := self._wait(self._start_on(self._fallbacks.on_cpu, call.batch, call.search))) is not None:
                self._fail(call, error)
            return
        fix = " --cpu-fallback would run it on the CPU." if on_gpu else ""
        kind, size = (faults.DoesNotFitError, f", with {gib} GiB") if gib else (ItemError, "")
        self._fail(call, kind(f"Out of memory even in a batch of one{size}.{fix} {message}"))

    def _start_on(self, spare: Callable[[], Handler], batch: list[Entry], search: Search) -> BatchCall:
        try:
            handler = spare()  # not within a call, since loading a model does not count towards --timeout
        except BaseException as error:
            return BatchCall(batch, search, time.monotonic(), error=error)
        return self._start(handler, batch, search)

    def _start(self, handler: Handler, batch: list[Entry], search: Search) -> BatchCall:
        call = BatchCall(batch, search, time.monotonic())
        values = [entry.value for entry in batch]
        if self._overlaps or len(batch) > 1:  # the board's row names only the first item of one call
            self._unfinished.append(call)
            self._show_unfinished()
        if self._overlaps and not self._is_broken:
            call.wait = self._in_view(call, calls.start, handler, values)
        else:
            call.wait = partial(calls.predict, self._context, handler, values)
        return call

    def _wait(self, call: BatchCall) -> BaseException | None:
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
        self._succeeded(batch)

    def _in_view(self, call: BatchCall, step: Callable[..., Any], *arguments: object) -> Any:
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
