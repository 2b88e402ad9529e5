"""The predict loop for `async def predict`: many calls in flight, of one item each, across tickets and pieces."""

import asyncio
import contextlib
import math
import resource
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from time import monotonic, thread_time

from shardrun.config.settings import DEFAULT_CONCURRENCY, LONGEST_DRAIN, MOST_CONCURRENCY
from shardrun.errors import ItemError, ServerError, UnavailableError, UnfinishedError, UsageError
from shardrun.job.protocol.failures import Failure
from shardrun.models.base import ServedModel
from shardrun.remote.caller import Caller
from shardrun.remote.gate import Call, Gate
from shardrun.remote.quota import metering
from shardrun.util import event_loop
from shardrun.util.humanize import counted, duration
from shardrun.util.logs import log
from shardrun.util.nbytes import bytes_in
from shardrun.worker import calls
from shardrun.worker.activity import last_parts
from shardrun.worker.limits.metering import Limits
from shardrun.worker.loops.base import Loop, Stages
from shardrun.worker.loops.demand import Demand
from shardrun.worker.messages import EngineDeath, Outcome, Ready
from shardrun.worker.tracebacks import summary
from shardrun.worker.work.base import Context, Entry, Work

_TICK = 0.05
_MOST_BYTES_IN_FLIGHT, _MOST_BYTES_AHEAD = 512 << 20, 64 << 20
_MOST_AHEAD = 256
_WARN_EVERY = 60.0


class AsyncLoop(Loop):
    """Runs each call as a task on one event loop, when the gate lets it. One that fails for good goes to `failed`."""

    batch_size = 1

    def __init__(self, context: Context, stages: Stages) -> None:
        super().__init__(context, stages)
        self._demand = Demand(context.parts_per_ticket)
        self._model = model = context.handler if isinstance(context.handler, ServedModel) else None
        fixed = context.settings.concurrency or (None if model else DEFAULT_CONCURRENCY)
        first, most = (model.first_concurrency, model.most_concurrency) if model and not fixed else (fixed, fixed)
        self._retries = max(1, context.settings.retries)
        self._limits = Limits(context)
        quota = self._limits.quota if self._limits.apply else None
        self._gate = Gate(first or 1, most or MOST_CONCURRENCY, proofs=self._retries + 1, quota=quota)
        self._caller = Caller(self._predict, self._probe, self._warn)
        self._timeout = context.settings.timeout or (model.deadline if model else math.inf)
        self._unfinished: dict[Entry, asyncio.Task[None]] = {}
        self._deadlines: dict[asyncio.Timeout, float] = {}
        self._clock = 0.0
        """The time by which deadlines are measured. It stands still while the process is suspended or blocked."""
        self._bytes = self._finished = 0
        self._per_second = 0.0
        self._warned_at, self._drain_until = -math.inf, math.inf
        self._fatal: BaseException | None = None
        self._has_answered = False

    @property
    def in_flight(self) -> int:
        return len(self._gate.running)

    @property
    def demand(self) -> int:
        """The tickets needed for the calls that could start now and in the next second."""
        at_once = min(self._gate.limit.calls, len(self._unfinished) + self._limits.quota.bucket.per_second + 1)
        calls = 1.125 * at_once - len(self._unfinished) + self._per_second
        return self._demand.tickets(calls - self._queues.loaded_count)

    def least_seconds(self, seconds: float) -> float:
        return max(seconds / self._gate.limit.calls, 1 / (self._limits.quota.bucket.per_second or math.inf))

    def describe(self, ready: Ready) -> Ready:
        at_once = counted(self._gate.limit.calls, "request" if self._model else "call")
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
        self._loop = asyncio.get_running_loop()
        self._wake = partial(self._loop.call_soon_threadsafe, self._fill)
        before, cpu = monotonic(), thread_time()
        try:
            while self._goes_on():
                if self._model and not self._queues.stopping and (death := self._model.engine_death()):
                    return self._death(*death)
                self._limits.tend(is_busy=bool(self._unfinished or self._queues.backlog))
                self.out_of_budget = self._limits.used_up
                if monotonic() >= self._gate.paused_until:  # the quota fills without an event
                    self._caller.admit(self._gate)
                self._fill()
                lack = self._limit_awaited()
                pause = self._limits.quota.bucket.wait(monotonic()) if lack == "wait_rate" else _TICK
                await asyncio.sleep(min(_TICK, max(_TICK / 10, pause)))
                after, cpu_after = monotonic(), thread_time()
                self._tick(min(after - before, 10 * _TICK), lack)
                self._context.spend("loop_cpu", cpu_after - cpu)
                before, cpu = after, cpu_after
            if isinstance(self._fatal, UnavailableError):
                if self._model and self._model.has_own_engine:
                    return self._death(str(self._fatal), "")
                raise UnavailableError(summary(self._fatal))  # a user's message may quote a secret
            if isinstance(self._fatal, UsageError) and self._model and self._has_answered:
                advice = "Nothing was blamed. Once that is fixed, the same command continues the job."
                raise UnfinishedError(f"{self._fatal}\n{advice}")
            if self._fatal:
                raise self._fatal
            return None
        finally:
            self.interrupted, self._gate.paused_until = True, math.inf
            if tasks := list(self._unfinished.values()):
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks, timeout=4 * _TICK)
            self._limits.leave()

    def _goes_on(self) -> bool:
        """Under a budget, a request that is cancelled costs its worst case, so a stop waits for those in flight."""
        if not self._queues.stopping:
            return not self._fatal or self._awaits_answers()
        if not (self._context.settings.budget and self._awaits_answers()):
            return False
        if self._drain_until == math.inf:
            self._drain_until, self._gate.paused_until = monotonic() + LONGEST_DRAIN, math.inf
            log.info("Waiting up to %s for the requests in flight.", duration(LONGEST_DRAIN), extra={"once": True})
        return monotonic() < self._drain_until

    def _awaits_answers(self) -> bool:
        """Whether to wait for the requests in flight before the run ends, since an engine charges for them."""
        are_sent = len(self._gate.running) > len(self._limits.quota.waiting)
        return bool(self._model) and are_sent and monotonic() - self._gate.silent_since < self._gate.patience

    def _death(self, cause: str, last_lines: str) -> EngineDeath:
        parts = [(entry.work.ticket.id, entry.part) for entry in self._unfinished]
        return EngineDeath(Failure("", cause, "predict", last_lines), min(parts, default=(0, -1))[1], last_parts(parts))

    def _tick(self, seconds: float, lack: str | None) -> None:
        self._clock += seconds
        for timeout in [timeout for timeout, due in self._deadlines.items() if due <= self._clock]:
            del self._deadlines[timeout]
            timeout.reschedule(0)
        self._per_second += self._finished - self._per_second * seconds  # a moving average, over about a second
        self._finished = 0
        # The places that stand empty are time spent waiting, for whatever should have filled them.
        is_held_back = self._bytes >= _MOST_BYTES_IN_FLIGHT or len(self._unfinished) > self.in_flight
        cause = lack or (None if is_held_back else self._queues.awaited)
        empty = max(0.0, 1 - self.in_flight / self._gate.limit.calls) if cause else 0.0
        if cause:
            self._context.spend(cause, empty * seconds)
        if self._unfinished:
            self._context.spend("predict", (1 - empty) * seconds)
        each = self._bytes // max(1, len(self._unfinished))
        self._queues.ahead = min(self._gate.limit.calls, _MOST_AHEAD, _MOST_BYTES_AHEAD // max(1, each))

    def _limit_awaited(self) -> str | None:
        """Name the limit that keeps a call from starting, as in `job.ops.bottleneck`."""
        if not (self._gate.waiting or self._queues.loaded_count or len(self._unfinished) > self.in_flight):
            return None
        lack = "server" if monotonic() < self._gate.paused_until else self._limits.quota.lacks(monotonic())
        return f"wait_{lack}" if lack in ("server", "rate", "budget") else None

    def _fill(self) -> None:
        while not self.interrupted and self._bytes < _MOST_BYTES_IN_FLIGHT and self._gate.has_room(at := monotonic()):
            if not (entry := self._queues.take(self._wake)):
                return
            self._gate.start(call := Call(entry), at)
            self._bytes += (nbytes := bytes_in(entry.value) + entry.nbytes)
            self._unfinished[entry] = self._loop.create_task(self._run(call, entry, nbytes))

    async def _run(self, call: Call, entry: Entry, nbytes: int) -> None:
        result = error = None
        try:
            result = await self._caller.insist(self._gate, call)
        except BaseException as raised:
            error = raised
        if self.interrupted and (error or not self._context.settings.budget):
            return
        try:
            if isinstance(error, UnavailableError):
                raise error
            del self._unfinished[entry]
            self._bytes, self._finished = self._bytes - nbytes, self._finished + 1
            if error is None:
                self._has_answered = True
                entry.take_result(result, call.began)
                self._succeeded([entry])
            else:
                if isinstance(error, ServerError):  # the gate has used up its retries
                    entry.attempts += self._retries
                self._failed([entry], "predict", error)
            self._fill()
        except BaseException as fatal:
            if not self._fatal and self._awaits_answers():
                cause = str(fatal).partition("\n")[0]
                log.warning("%s The run ends once the requests in flight are answered.", cause, extra={"once": True})
            self._fatal, self._gate.paused_until = self._fatal or fatal, math.inf

    def _predict(self, entry: Entry) -> Awaitable[object]:
        return self._in_view(entry, partial(calls.predict_one, self._context, entry.value))

    def _probe(self, _: Gate, entry: Entry) -> Awaitable[object]:
        assert self._model
        return self._in_view(entry, self._model.check_health)

    def _warn(self, call: Call) -> None:
        if call.error and not self._fatal and monotonic() - self._warned_at >= _WARN_EVERY:
            self._warned_at = monotonic()
            log.warning("%s. Waiting, and going on with fewer requests at once.", summary(call.error).rstrip("."))

    async def _in_view(self, entry: Entry, step: Callable[[], Awaitable[object]]) -> object:
        """Await a step where the runner can see it, and cancel it at the deadline."""
        row, timeout = self._board.show_call(entry.work.ticket.id, entry.part), asyncio.timeout(None)

        def start_anew() -> None:
            """Waiting for a limit is no part of the call's time."""
            nonlocal row
            if timeout in self._deadlines:
                self._board.clear_call(row)
                row = self._board.show_call(entry.work.ticket.id, entry.part)
                self._deadlines[timeout] = self._clock + self._timeout + _TICK

        if self._limits.apply:
            metering.set(partial(self._limits.request, entry, start_anew))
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
        if not timeout.expired():  # a handler may catch its cancellation, and return half an answer
            return result
        message = f"Timed out: predict took longer than --timeout {duration(self._timeout)}"
        if not self._model:
            raise ItemError(message)
        self._gate.limit.on_timeout(monotonic())
        raise ServerError(message)
