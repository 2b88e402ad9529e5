"""A worker's threads: loaders and savers on either side of `predict`, and what they do when an item raises."""

import contextlib
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from shardrun.errors import StorageError, UnavailableError, UsageError
from shardrun.models import faults
from shardrun.util.logs import log, start_thread
from shardrun.worker.activity import ActivityBoard, last_parts
from shardrun.worker.batch_size import Sizes, shape_of
from shardrun.worker.loops.base import Loop, Stages
from shardrun.worker.loops.batches import BatchLoop
from shardrun.worker.loops.program import ProgramLoop
from shardrun.worker.messages import Cause, DeviceFault, Outcome, Returned, Share
from shardrun.worker.queues import BRIEF_CALL, MOST_AT_ONCE, Queues
from shardrun.worker.saver import Saver
from shardrun.worker.thread_limits import ThreadLimits
from shardrun.worker.tracebacks import failure_of, lacked_gpu_memory, summary
from shardrun.worker.work.base import Context, Entry, Work

MOST_LOADERS = 128
_MOST_WAITING_LOADERS = 64
_QUICK = 0.01
"""A thread takes as many entries at once as it gets through in this time, since each hand-over has a cost."""
_MOMENT = 0.002
_CPU_COUNT_EVERY = 0.04
_LONGEST_WAIT_FOR_TURN = 0.02

T = TypeVar("T")


class Listener(Protocol):
    def outcomes(self, outcomes: list[Outcome]) -> None: ...

    def crowded(self) -> None: ...

    def abort(self, cause: Cause | BaseException) -> None:
        """The worker cannot go on."""


class Pipeline:
    def __init__(self, context: Context, board: ActivityBoard, listener: Listener) -> None:
        config, traits, loop = context.config, context.traits, _loop_for(context)
        fixed = loop.batch_size or config.settings.batch_size or context.handler.batch_size
        job = context.cutting and context.cutting.job
        reads = (traits.has_own_load and not config.model.command) or bool(job and job.cutters)
        light = not reads and not context.root.storage.whole_files
        self.prefetch = not light or fixed != 1
        self._threads = config.placement.threads
        size = fixed if isinstance(fixed, int) else None
        self.sizes = Sizes(size, config.settings.timeout, first=traits.first_batch, sure=traits.sure_batch)
        self._loads_only_paths = light and not job
        self._parts_are_light = bool(job and job.gives_rows) and not reads
        self.queues = Queues(self.sizes, self._loads_only_paths, context.spend, loop.linger)
        self._turn = threading.Lock()
        self._context = context
        self._board = board
        self._listener = listener
        stages = Stages(
            self.queues, self.sizes, board, self._predicted, self._failed, self._take_turn, listener.crowded
        )
        self.loop = loop(context, stages)
        self._saver = Saver(context, board, self._saved, self._failed)
        self._savers = 0
        self._adding_a_saver = threading.Lock()
        self._limits = ThreadLimits(context)
        least = 8 if context.traits.has_own_save else 2
        self._most_savers = min(32, max(least, context.storage.raw.parallel, 2 * config.placement.threads))
        self._before: dict[str, float] = {}
        self._light = light
        self._own = threading.local()
        self._add_loaders(config.settings.loaders or self._loaders_for_the_cores())

    def add(self, works: list[Work]) -> None:
        self.loop.on_added(works)
        self.queues.add(works)

    def run(self) -> Cause | None:
        """Predict, in the calling thread, until stopped. Return a cause if the worker is to be replaced."""
        cause = self.loop.run()
        self.queues.stop()
        return cause

    def set_share(self, share: Share) -> None:
        self._threads = share.threads
        self.loop.on_share(share)

    def tend(self) -> None:
        """Called a few times a second."""
        if self._context.settings.loaders is None:
            self._add_loaders(self._loaders_for_the_cores() - self.queues.loaders)
            if self._loaders_only_wait():
                self._add_loaders(min(self.queues.loaders, _MOST_WAITING_LOADERS - self.queues.loaders))
        self.queues.wake_savers()
        # Savers that never wait for the storage would only queue for the GIL.
        if self.queues.savers_are_behind and not self._saver.is_quick:
            self._add_saver(self._limits.savers(self._most_savers))
        self._limits.watch(self.queues.loaders, self._savers)

    def recall(self, keep: int) -> None:
        self._settle([Returned(work.ticket.id) for work in self.queues.recall(keep - self.loop.in_flight)])

    def _settle(self, outcomes: list[Outcome]) -> None:
        self.loop.on_settled(outcomes)
        self._listener.outcomes(outcomes)

    def _loaders_for_the_cores(self) -> int:
        return 1 if self._light else min(16, self._threads)

    def _loaders_only_wait(self) -> bool:
        """Whether `predict` has been starved by loads that use little CPU, so that more of them would help."""
        now = self._context.seconds | {"clock": time.monotonic(), "cpu": time.process_time()}
        spent = {name: seconds - self._before.get(name, 0.0) for name, seconds in now.items()}
        self._before = now
        starved = spent.get("wait_load", 0.0) > 0.02 * spent["clock"] and self.queues.loaders_are_behind
        # Threads that queue for the GIL or for a core also seem to wait, but then the process is busy.
        spare_cpu = spent["cpu"] - spent.get("predict", 0.0) < 0.4 * spent["clock"]
        return starved and spare_cpu and spent.get("load_cpu", 0.0) <= 0.3 * spent.get("load", 0.0)

    def _add_loaders(self, count: int) -> None:
        for _ in range(min(count, self._limits.loaders(MOST_LOADERS) - self.queues.loaders)):
            self.queues.loaders += 1
            self._start("load", self.queues.next_to_load, self._load_some)

    def _add_saver(self, most: int) -> None:
        with self._adding_a_saver:
            if self._savers < most:
                self._savers += 1
                self._start("save", self.queues.next_to_save, self._save_some)

    def _start(self, name: str, wait_for: Callable[[int], list[T]], process: Callable[[list[T]], float]) -> None:
        """`process` returns the seconds that grow with the number of tasks."""

        def loop() -> None:
            most, each = 1, math.inf
            while tasks := wait_for(most):
                with self._take_turn(each):
                    each = max(process(tasks), 1e-6) / len(tasks)
                most = max(1, min(2 * most, MOST_AT_ONCE, int(_QUICK / each)))

        start_thread(name, loop, self._listener.abort)

    @contextlib.contextmanager
    def _take_turn(self, seconds_each: float) -> Iterator[None]:
        """Threads with brief calls run one at a time, or the GIL would change hands at every system call.

        It guards nothing: a thread whose turn does not come soon, since another's call hangs, goes on without it.
        """
        is_brief = self._loads_only_paths and seconds_each < BRIEF_CALL
        held = is_brief and self._turn.acquire(timeout=_LONGEST_WAIT_FOR_TURN)
        try:
            yield
        finally:
            if held:
                self._turn.release()

    def _load_some(self, tasks: list[Work | Entry]) -> float:
        started = time.monotonic()
        try:
            entries = [entry for task in tasks for entry in self._entries_of(task) if self._load(entry)]
        except BaseException:
            self.queues.loaded(len(tasks), [])
            raise
        finally:
            self._board.clear()
        self.queues.loaded(len(tasks), entries)
        self._context.spend("load", seconds := time.monotonic() - started)
        self._count_cpu(started + seconds)
        return seconds

    def _count_cpu(self, now: float) -> None:
        """Seldom, since asking is a system call that keeps the GIL, and at which the kernel likes to switch threads."""
        counted, at = getattr(self._own, "cpu", (0.0, 0.0))
        if now - at > _CPU_COUNT_EVERY:
            self._own.cpu = cpu, _ = time.thread_time(), now
            self._context.spend("load_cpu", cpu - counted)

    def _entries_of(self, task: Work | Entry) -> list[Entry]:
        """Where rows take less to load and predict than to hand on, a piece gives all that it can in a moment."""
        if isinstance(task, Entry):
            return [task]
        are_brief = self._parts_are_light and self.loop.seconds_each < BRIEF_CALL
        task.has_begun, entries, until = True, list[Entry](), time.monotonic() + _MOMENT * are_brief
        self._board.show(task.ticket.id, -1, "load")
        while True:
            if not task.is_prepared:
                self._board.clear()
                task.prepare()
                self._board.show(task.ticket.id, -1, "load")
            entries.append(entry := task.next())
            if task.exhausted or entry.blocks_next:
                return entries
            if time.monotonic() >= until:
                self.queues.add([task], first=True)
                return entries

    def _load(self, entry: Entry) -> bool:
        try:
            if entry.skip:
                self._to_savers([entry])
                return False
            self._board.show(entry.work.ticket.id, entry.part, "load")
            entry.value = entry.work.load(entry)
            entry.shape, entry.queued_at = shape_of(entry.value), time.monotonic()
            return True
        except BaseException as error:
            self._failed([entry], "load", error)
            return False

    def _predicted(self, entries: list[Entry]) -> None:
        for entry in entries if self._context.measures else ():
            seconds = self.loop.least_seconds(time.monotonic() - entry.began) / len(entries)
            self._context.measure(entry.name, seconds=seconds)
        if self._context.cutting:
            for work, some in itertools.groupby(entries, lambda entry: entry.work):
                work.keep(list(some))
        self._to_savers(entries)

    def _to_savers(self, entries: list[Entry]) -> None:
        self.queues.predicted(entries)
        if not self._savers:
            self._add_saver(1)

    def _save_some(self, entries: list[Entry]) -> float:
        try:
            return self._saver.save(entries)
        finally:
            self.queues.saved(len(entries))

    def _saved(self, entries: list[Entry], outcomes: list[Outcome]) -> None:
        if goes_on := [entry.work for entry in entries if entry.blocks_next]:
            self.queues.add(goes_on)
        if followers := [follower for entry in entries for follower in entry.followers]:
            self._to_savers(followers)
        self._settle(outcomes)

    def _failed(self, entries: list[Entry], stage: str, error: BaseException) -> None:
        """Try again, or give up. A batch's entries are loaded afresh, since `predict` may have changed them."""
        if isinstance(error, StorageError | UnavailableError | UsageError):
            raise error
        if faults.is_sticky_cuda_error(error):
            self.queues.stopping = True
            parts = last_parts([*self._board.in_calls().items(), *((e.work.ticket.id, e.part) for e in entries)])
            self._listener.abort(DeviceFault(failure_of(error, entries[0].name, stage), entries[0].part, parts))
            return
        if len(entries) > 1:
            template = "A batch failed, so its items run one at a time: %s"
            log.info(template, summary(error).partition("\n")[0], extra={"once": True})
        gib = self._context.config.gpu_gib if lacked_gpu_memory(error) else 0
        for entry in entries:
            entry.value, entry.unbatched = None, True
            if entry.work.undo(entry, error) and len(entries) == 1:
                entry.attempts += 1
                entry.failed_at = entry.failed_at or (entry.began if stage == "save" else time.monotonic())
                if entry.attempts > self._context.settings.retries or (gib and entry.work.ticket.may_wait):
                    entry.work.give_up(entry, failure_of(error, entry.name, stage, entry.attempts, gib))
        self.queues.add(entries, first=True)


def _loop_for(context: Context) -> type[Loop]:
    if context.traits.loop == "async":
        from shardrun.worker.loops.async_calls import AsyncLoop  # asyncio is slow to import

        return AsyncLoop
    return ProgramLoop if context.traits.loop == "program" else BatchLoop
