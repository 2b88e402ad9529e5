"""A worker's process: its link to the runner, its signals, and its exit."""

import atexit
import contextlib
import faulthandler
import logging
import os
import signal
import sys
import threading
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from shardrun.errors import DeviceError, ShardrunError, UnfinishedError, UsageError
from shardrun.job.protocol.failures import Failure
from shardrun.util.logs import SHARED, log, start_thread
from shardrun.util.processes import STOP_SIGNALS
from shardrun.worker import calls, messages, tracebacks
from shardrun.worker.activity import ActivityBoard
from shardrun.worker.journal import JournalWriter
from shardrun.worker.messages import Cause, Fatal, Outcome, WorkerConfig
from shardrun.worker.pipeline import Pipeline
from shardrun.worker.setup import describe, set_up, work_for
from shardrun.worker.streams import outlive_readers
from shardrun.worker.work.base import Context

_TICK = 0.1
_LONGEST_GATHER = 0.05


def serve(link: int, board: int, journal: int) -> NoReturn:
    for fd in (link, board, journal):
        os.set_inheritable(fd, False)
    faulthandler.enable()
    sys.argv = ["shardrun"]
    outlive_readers()
    WorkerMain(Connection(link), ActivityBoard(board), JournalWriter(journal)).serve()


class WorkerMain(logging.Handler):
    def __init__(self, link: Connection, board: ActivityBoard, journal: JournalWriter) -> None:
        super().__init__()
        self._link = link
        self._board = board
        self._journal = journal
        self._pid = os.getpid()
        self._sending = threading.RLock()
        self._pending: list[Outcome] = []
        self._news = threading.Event()
        self._reported: dict[str, float] = {}
        self._counted: dict[str, int] = {}
        self._demand: int | None = None
        self._signal = 0
        self._running: tuple[Context, Pipeline] | None = None

    def serve(self) -> NoReturn:
        SHARED.addHandler(self)
        SHARED.setLevel(logging.DEBUG)
        SHARED.propagate = False
        self._take_signals()
        config: WorkerConfig = self._link.recv()
        start_thread("listen", self._listen, self.abort)
        try:
            context, suffix = set_up(config, self._journal.send, self._board)
        except BaseException as error:
            self._send(_failed_to_load(error))
            self._exit(1)
        pipeline = Pipeline(context, self._board, self)
        self._running, self._reported = (context, pipeline), {"cpu": _cpu_seconds()}
        ready = describe(context, suffix, pipeline.sizes.latest.size, pipeline.prefetch)
        self._send(pipeline.loop.describe(ready))
        start_thread("report", self._keep_reporting, self.abort)
        try:
            cause: Cause | BaseException | None = pipeline.run()
        except BaseException as error:
            cause = error
        if cause is not None:
            self.abort(cause)
            self._leave()
        self._report()
        self._close(context)

    def outcomes(self, outcomes: list[Outcome]) -> None:
        if outcomes:
            self._pending.extend(outcomes)
            self._news.set()

    def crowded(self) -> None:
        self._send(messages.Crowded())

    def abort(self, cause: Cause | BaseException) -> None:
        if isinstance(cause, ShardrunError):
            self._send(_fatal(cause))
        elif isinstance(cause, Cause):
            self._send(cause)
        else:  # an item's odd value may be behind it, so it counts as a crash, and does not end the run
            error = f"The worker could not go on: {tracebacks.summary(cause)}"
            self._send(Cause(Failure("", error, traceback="".join(traceback.format_tb(cause.__traceback__)))))
        start_thread("leave", self._leave)

    def emit(self, record: logging.LogRecord) -> None:
        once = str(record.msg) if getattr(record, "once", False) else None
        self._send(messages.Notice(record.levelno, record.getMessage(), once))

    def _take_signals(self) -> None:
        """A scheduler or a terminal signals the whole group. Stop as if told to, so as to publish what is computed."""
        wake_up, write_end = os.pipe()
        os.set_blocking(write_end, False)
        numbers = [each for each in STOP_SIGNALS if signal.getsignal(each) != signal.SIG_IGN]  # mind nohup

        def wait() -> None:  # a Python handler would have to wait for the main thread to come out of predict
            while (number := os.read(wake_up, 1)[0]) not in numbers:
                pass
            self._signal = number
            self._stop()

        def note(*_: object) -> None:
            if self._running:
                self._running[1].loop.interrupted = True

        def in_a_child() -> None:  # the handler's own processes must stay easy to terminate
            signal.set_wakeup_fd(-1)
            for number in numbers:
                signal.signal(number, signal.SIG_DFL)

        for number in numbers:
            signal.signal(number, note)
        signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)
        os.register_at_fork(after_in_child=in_a_child)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        start_thread("signals", wait)

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while (message := self._link.recv()) != messages.STOP and self._running:
                context, pipeline = self._running
                if isinstance(message, messages.Share):
                    pipeline.set_share(message)
                elif isinstance(message, messages.Recall):
                    pipeline.recall(message.keep)
                else:
                    pipeline.add([work_for(context, ticket) for ticket in messages.unpack_tickets(message)])
        self._stop()

    def _stop(self) -> None:
        """Once what is computed is saved, leave at once, unless the main thread is free to close the handler."""
        if self._running is None:
            self._exit(0)
        queues = self._running[1].queues
        queues.stop()
        if queues.predicting_since is not None:
            self._leave()

    def _leave(self) -> NoReturn:
        if self._running:
            self._running[1].queues.stop()
            self._report()
        self._exit(1)

    def _keep_reporting(self) -> None:
        assert self._running
        pipeline = self._running[1]
        tended = reported = time.monotonic()
        per_item = 0.0
        while True:
            if self._news.wait(_TICK):  # gather outcomes into one report, for a small part of the work in hand
                spare = pipeline.queues.backlog - 2 * pipeline.sizes.latest.size
                time.sleep(max(0.0, min(_LONGEST_GATHER, spare * per_item / 8)))
            self._news.clear()
            if (now := time.monotonic()) - tended >= _TICK:
                tended = now
                pipeline.tend()
            if self._pending or now - reported >= 0.5 or pipeline.loop.demand != self._demand:
                per_item, reported = (now - reported) / max(1, len(self._pending)), now
                self._report()

    def _report(self) -> None:
        assert self._running
        context, pipeline = self._running
        loop = pipeline.loop
        with self._sending:
            outcomes = self._pending[:]
            del self._pending[: len(outcomes)]
            before, self._reported = self._reported, context.seconds | {"cpu": _cpu_seconds()}
            spent = {name: seconds - before.get(name, 0.0) for name, seconds in self._reported.items()}
            counted, self._counted, self._demand = self._counted, dict(context.traits.counts), loop.demand
            counts = {name: count - counted.get(name, 0) for name, count in self._counted.items()}
            size, loaders = pipeline.sizes.latest.size, pipeline.queues.loaders
            of_loop = self._demand, loop.arithmetic, loop.threads, loop.out_of_budget
            self._send(messages.Report(outcomes, size, loaders, spent, counts, *of_loop, context.measured()))

    def _send(self, message: Any) -> None:
        if os.getpid() == self._pid:  # not from a process that the handler forked
            with self._sending, contextlib.suppress(OSError):
                self._link.send(message)

    def _close(self, context: Context) -> NoReturn:
        try:
            calls.close(context.handler)
        except BaseException as error:
            log.warning("The handler's close() failed: %s", tracebacks.frames(error) or tracebacks.summary(error))
        if not context.config.model.is_built_in:
            # What the interpreter would run: thread and process pools stop first, or waiting for them would hang.
            for hook in (*reversed(getattr(threading, "_threading_atexits", ())), atexit._run_exitfuncs):
                with contextlib.suppress(Exception):
                    hook()
        self._exit(0)

    def _exit(self, code: int) -> NoReturn:
        """Leave without the interpreter's clean-up, which takes seconds with torch and can hang on threads."""
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        with self._sending:  # never in the middle of a message
            os._exit(128 + self._signal if self._signal else code)


def _cpu_seconds() -> float:
    return sum(os.times()[:4])


def _fatal(error: ShardrunError) -> Fatal:
    """The runner must not have to import a handler's own subclass in order to read it."""
    kind = UnfinishedError if isinstance(error, UnfinishedError) else UsageError
    return Fatal(kind(str(error)), ends_the_run=not isinstance(error, DeviceError))


def _failed_to_load(error: BaseException) -> Fatal:
    if isinstance(error, ShardrunError):
        return _fatal(error)
    frames = tracebacks.frames(error)
    return Fatal(
        UsageError(f"The model did not load: {tracebacks.summary(error)}" + (f"\n{frames}" if frames else "")), False
    )
