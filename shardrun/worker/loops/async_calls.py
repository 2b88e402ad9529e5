"""The predict loop for `async def predict`: many calls in flight, of one item each, across tickets and pieces."""

import asyncio
import contextlib
import math
import resource
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

from shardrun.config.settings import DEFAULT_CONCURRENCY, MOST_CONCURRENCY
from shardrun.errors import DroppedError, ItemError, ServerError, UnavailableError, UnfinishedError, UsageError
from shardrun.job.protocol.failures import Failure
from shardrun.models.base import ServedModel
from shardrun.remote.concurrency_limit import ConcurrencyLimit
from shardrun.util import event_loop
from shardrun.util.http import backoff
from shardrun.util.humanize import counted, duration
from shardrun.util.logs import log
from shardrun.util.nbytes import bytes_in
from shardrun.worker import calls
from shardrun.worker.activity import last_parts
from shardrun.worker.loops.base import Loop, Stages
from shardrun.worker.loops.demand import Demand
from shardrun.worker.messages import EngineDeath, Outcome, Ready
from shardrun.worker.work.base import Context, Entry, Work

T = TypeVar("T")

_TICK = 0.05
_TRIES_AMONG_OTHERS = 3
_MOST_BYTES_IN_FLIGHT, _MOST_BYTES_AHEAD = 512 << 20, 64 << 20
_MOST_AHEAD = 256
_WARN_EVERY = 60.0


@dataclass(slots=True, eq=False)
class _Call:
    """One loaded entry, from its first try until it has a result or has failed."""

    entry: Entry
    nbytes: int
    refusals: int = 0
    faults: int = 0
    began: float = 0.0


class _TimedOutError(ServerError):
    pass


class AsyncLoop(Loop):
    """For one thread, on whose event loop each call is a task. A call that raises goes to `failed`, as a batch does.

    A `ServedModel` may also raise what is not the item's fault. After an `UnavailableError` the call is put off, and
    fewer are started. After a `ServerError` or a timeout it is put off too, and at last runs with no other beside it.
    """

    batch_size = 1

    def __init__(self, context: Context, stages: Stages) -> None:
        super().__init__(context, stages)
        self._demand = Demand(context.parts_per_ticket)
        self._model = model = context.handler if isinstance(context.handler, ServedModel) else None
        fixed = context.settings.concurrency or (None if model else DEFAULT_CONCURRENCY)
        first, most = (model.first_concurrency, model.most_concurrency) if model and not fixed else (fixed, fixed)
        self.limit = ConcurrencyLimit(first or 1, most or MOST_CONCURRENCY)
        self._timeout = context.settings.timeout or (model.deadline if model else math.inf)
        self._unfinished: set[_Call] = set()
        self._running: dict[_Call, asyncio.Task[None]] = {}
        self._put_off: deque[_Call] = deque()
        self._to_run_alone: deque[_Call] = deque()
        self._is_running_one_alone = False
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._clock = 0.0
        """For deadlines. It stands still while the process is suspended, or a call blocks the loop."""
        self._bytes = self._finished = 0
        self._per_second = 0.0
        self._warned_at = -math.inf
        self._fatal: BaseException | None = None
        self._has_answered = False

    @property
    def in_flight(self) -> int:
        return len(self._running)

    @property
    def demand(self) -> int:
        """Enough for the calls that could start now and in the next second."""
        calls = 1.125 * self.limit.calls - len(self._unfinished) + self._per_second
        return self._demand.tickets(calls - self._queues.loaded_count)

    def describe(self, ready: Ready) -> Ready:
        at_once = counted(self.limit.calls, "request" if self._model else "call")
        return replace(ready, runtime=f"{ready.runtime}, {at_once} at once", demand=self.demand)

    def on_added(self, works: list[Work]) -> None:
        self._demand.add(works)

    def on_settled(self, outcomes: list[Outcome]) -> None:
        self._demand.settle(outcomes)

    def run(self) -> EngineDeath | None:
        """Predict until stopped, or until the model's engine dies."""
        with contextlib.suppress(OSError, ValueError):  # each call is likely to hold a socket
            hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        return event_loop.run(self._main())

    async def _main(self) -> EngineDeath | None:
        self._wake = partial(asyncio.get_running_loop().call_soon_threadsafe, self._fill)
        before, cpu = time.monotonic(), time.thread_time()
        try:
            while not self._queues.stopping and (not self._fatal or self._awaits_answers()):
                if self._model and (death := self._model.engine_death()):
                    return self._death(*death)
                self._fill()
                await asyncio.sleep(_TICK)
                now, cpu_now = time.monotonic(), time.thread_time()
                self._tick(min(now - before, 10 * _TICK))
                self._context.spend("loop_cpu", cpu_now - cpu)
                before, cpu = now, cpu_now
            if isinstance(self._fatal, UnavailableError) and self._model and self._model.has_own_engine:
                return self._death(str(self._fatal), "")
            if isinstance(self._fatal, UsageError) and self._model and self._has_answered:
                advice = "Nothing was blamed. Once that is fixed, the same command continues the job."
                raise UnfinishedError(f"{self._fatal}\n{advice}")
            if self._fatal:
                raise self._fatal
            return None
        finally:
            self.interrupted = True
            if tasks := list(self._running.values()):
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=4 * _TICK)

    def _awaits_answers(self) -> bool:
        """When an engine ends the run, the requests that it has accepted are paid for, unless it has fallen silent."""
        if not (self._model and self._running):
            return False
        now = time.monotonic()
        return now - (self.limit.unavailable_since or now) < self._model.patience

    def _death(self, cause: str, last_lines: str) -> EngineDeath:
        parts = [(call.entry.work.ticket.id, call.entry.part) for call in self._unfinished]
        return EngineDeath(Failure("", cause, "predict", last_lines), min(parts, default=(0, -1))[1], last_parts(parts))

    def _tick(self, seconds: float) -> None:
        self._clock += seconds
        for timeout in [timeout for timeout, due in self._deadlines.items() if due <= self._clock]:
            del self._deadlines[timeout]
            timeout.reschedule(0)
        self._per_second += self._finished - self._per_second * seconds  # a moving average, over about a second
        self._finished = 0
        # The places that stand empty are time spent waiting, for whatever should have filled them.
        is_held_back = self._bytes >= _MOST_BYTES_IN_FLIGHT or len(self._unfinished) > len(self._running)
        cause = None if is_held_back else self._queues.awaited
        empty = max(0.0, 1 - len(self._running) / self.limit.calls) if cause else 0.0
        if cause:
            self._context.spend(cause, empty * seconds)
        if self._unfinished:
            self._context.spend("predict", (1 - empty) * seconds)
        each = self._bytes // max(1, len(self._running))
        self._queues.ahead = min(self.limit.calls, _MOST_AHEAD, _MOST_BYTES_AHEAD // max(1, each))

    def _fill(self) -> None:
        if self._is_running_one_alone or self.interrupted or self._fatal or time.monotonic() < self.limit.paused_until:
            return
        if self._to_run_alone:
            if not self._running:
                self._is_running_one_alone = True
                self._start(self._to_run_alone.popleft())
            return
        while len(self._running) < self.limit.calls and self._bytes < _MOST_BYTES_IN_FLIGHT:
            if self._put_off:
                self._start(self._put_off.popleft())
            elif entry := self._queues.take(self._wake):
                self._unfinished.add(call := _Call(entry, bytes_in(entry.value) + entry.nbytes))
                self._start(call)
            else:
                return

    def _start(self, call: _Call) -> None:
        self._bytes += call.nbytes
        self._running[call] = asyncio.create_task(self._run(call, len(self._running)))

    async def _run(self, call: _Call, beside: int) -> None:
        is_alone, error = self._is_running_one_alone, None
        try:
            result = await (self._try_alone(call) if is_alone else self._try(call))
        except BaseException as raised:
            error = raised
        del self._running[call]
        self._bytes, self._is_running_one_alone = self._bytes - call.nbytes, False
        if self.interrupted:
            return
        try:
            if error is None:
                self._on_result(call, result, beside)
            else:
                self._on_error(call, error, is_alone)
            self._fill()
        except BaseException as fatal:
            if not self._fatal and self._awaits_answers():
                cause = str(fatal).partition("\n")[0]
                log.warning("%s The run ends once the requests in flight are answered.", cause, extra={"once": True})
            self._fatal = self._fatal or fatal

    def _try(self, call: _Call) -> Awaitable[object]:
        call.began = time.monotonic()
        return self._in_view(call, partial(calls.predict_one, self._context, call.entry.value))

    async def _try_alone(self, call: _Call) -> object:
        """Raise a `ServerError` only for a try before and after which the server was seen to be well."""
        for _ in range(retries := max(1, self._context.settings.retries)):
            with contextlib.suppress(ServerError):
                return await self._try(call)
            await self._check_health(call)
        try:
            return await self._try(call)
        except ServerError:
            await self._check_health(call)
            call.entry.attempts += retries
            raise

    async def _check_health(self, call: _Call) -> None:
        assert self._model
        try:
            await self._in_view(call, self._model.check_health)
        except ServerError as error:  # so what the others have met says nothing about them either
            for each in self._unfinished:
                each.faults = 0
            self._put_off += self._to_run_alone
            self._to_run_alone.clear()
            raise UnavailableError(f"{str(error).rstrip('.')}. So it is with every request.") from None

    async def _in_view(self, call: _Call, step: Callable[[], Awaitable[T]]) -> T:
        """Await it where the runner can see it, and cancel it at the deadline."""
        row, timeout = self._board.show_call(call.entry.work.ticket.id, call.entry.part), asyncio.timeout(None)
        try:
            async with timeout:
                self._deadlines[timeout] = self._clock + self._timeout + _TICK
                result = await step()
        except Exception:
            if not timeout.expired():
                raise
        finally:
            self._deadlines.pop(timeout, None)
            self._board.clear_call(row)
        if timeout.expired():  # even if the handler caught its cancellation, and returned what it had
            message = f"Timed out: predict took longer than --timeout {duration(self._timeout)}"
            raise (_TimedOutError if self._model else ItemError)(message)
        return result

    def _on_result(self, call: _Call, result: object, beside: int) -> None:
        self._forget(call)
        self._has_answered = True
        self.limit.on_answer(time.monotonic(), call.began, beside)
        call.entry.take_result(result, call.began)
        self._succeeded([call.entry])

    def _on_error(self, call: _Call, error: BaseException, is_alone: bool) -> None:
        if isinstance(error, UnavailableError) and not (is_alone and isinstance(error, DroppedError)):
            self._on_refusal(call, error)
        elif isinstance(error, ServerError) and not is_alone:
            call.faults += 1
            if isinstance(error, _TimedOutError):
                self.limit.on_timeout(time.monotonic())
            if call.faults >= _TRIES_AMONG_OTHERS or self.limit.unavailable_since is not None:
                self._to_run_alone.append(call)
            else:
                self._rest(call, backoff(call.faults))
        else:
            self._forget(call)
            self.limit.on_reply()
            self._failed([call.entry], "predict", error)

    def _on_refusal(self, call: _Call, error: UnavailableError) -> None:
        assert self._model
        now, limit, patience = time.monotonic(), self.limit, self._model.patience
        limit.on_refusal(now, len(self._running), error.retry_after)
        if limit.paused_until - (limit.unavailable_since or now) > patience:
            asked = (error.retry_after or 0) > patience / 2
            long = f"It asks to wait {duration(error.retry_after or 0)}" if asked else f"Waited {duration(patience)}"
            raise UnavailableError(f"{error}\n{long}. Nothing was blamed, and the same command continues the job.")
        if now - self._warned_at >= _WARN_EVERY:
            self._warned_at = now
            log.warning("%s Waiting, and going on with fewer requests at once.", error)
        call.refusals += 1
        call.faults += isinstance(error, DroppedError)
        if call.faults >= _TRIES_AMONG_OTHERS and isinstance(error, DroppedError):
            self._to_run_alone.append(call)
        else:
            self._rest(call, backoff(call.refusals))  # so that one which is always refused lets the others pass

    def _rest(self, call: _Call, seconds: float) -> None:
        asyncio.get_running_loop().call_later(seconds, self._put_off.append, call)

    def _forget(self, call: _Call) -> None:
        self._unfinished.remove(call)
        self._finished += 1
