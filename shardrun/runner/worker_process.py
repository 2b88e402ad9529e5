"""A worker process, as its runner sees it."""

import contextlib
import os
import queue
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol

import shardrun
from shardrun.util.logs import start_thread
from shardrun.util.processes import STOP_SIGNALS
from shardrun.worker import activity
from shardrun.worker.journal import JournalReader
from shardrun.worker.messages import STOP, Exited, FromWorker, Recall, Share, Ticket, WorkerConfig, pack_tickets

# Started afresh, never by fork: a copy of the runner would keep its lock, and inherit its threads' state.
_START = "import sys; sys.path.append(sys.argv[1]); from shardrun.worker.reaper import main; main()"
_HOME = os.path.dirname(os.path.dirname(shardrun.__file__))
_GATHER = 0.01


class Worker(Protocol):
    board: activity.ActivityBoard

    def give(self, tickets: list[Ticket]) -> None: ...

    def send(self, message: Share | Recall) -> None: ...

    def stop(self) -> None:
        """Ask it to publish what is computed and leave."""

    def kill(self) -> None:
        """End it and its descendants now. Calling this again also ends a reaper that does not respond."""


Post = Callable[[FromWorker], None]


class WorkerProcess:
    """Sending and receiving each have a thread, so that a hung worker can never block its runner."""

    def __init__(self, config: WorkerConfig, environment: Mapping[str, str], post: Post) -> None:
        ours, theirs = socket.socketpair()
        lifeline, held = os.pipe()
        self._lifeline: int | None = held
        self._cutting = threading.Lock()
        self._lets_gather = False
        self._journal = JournalReader()
        with theirs, _shared_memory() as memory:
            self.board = activity.ActivityBoard(memory.fileno())
            fds = (lifeline, theirs.fileno(), memory.fileno(), self._journal.write_end)
            # The child inherits the mask, so a Ctrl-C cannot land in it before it has its handlers.
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
            try:
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _START, _HOME, *map(str, fds)],
                    stdin=subprocess.DEVNULL,
                    env={**os.environ, **environment},
                    pass_fds=fds,
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                os.close(lifeline)
                os.close(self._journal.write_end)
        self._link = Connection(ours.detach())
        self._outbox: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._outbox.put(config)
        self._sender = start_thread("send", self._send)
        start_thread("receive", lambda: self._receive(post))

    def give(self, tickets: list[Ticket]) -> None:
        self._outbox.put(pack_tickets(tickets))

    def send(self, message: Share | Recall) -> None:
        self._outbox.put(message)

    def stop(self) -> None:
        self._outbox.put(STOP)

    def kill(self) -> None:
        if not self._cut_lifeline():
            self._process.kill()

    def _cut_lifeline(self) -> bool:
        with self._cutting:
            if self._lifeline is None:
                return False
            os.close(self._lifeline)
            self._lifeline = None
            return True

    def _send(self) -> None:
        with contextlib.suppress(OSError):
            while (message := self._outbox.get()) is not None:
                self._link.send(message)

    def _receive(self, post: Post) -> None:
        try:
            while True:
                message = self._link.recv() if self._wait_for_news() else None
                self._pass_on_journal(post)  # first, since it was written first
                if message is not None:
                    post(message)
        except (EOFError, OSError):
            pass
        except Exception:  # a message that cannot be read: the worker is of no more use
            self._cut_lifeline()
        status = self._process.wait()
        self._pass_on_journal(post)
        self._journal.close()
        self._cut_lifeline()
        self._outbox.put(None)
        self._sender.join(1)
        self._link.close()
        post(Exited(status))

    def _wait_for_news(self) -> bool:
        """Return whether to read the link. Quick rows are left to gather, or each would wake this thread."""
        if self._journal.has_ended or (self._lets_gather and self._link.poll(_GATHER)):
            return True
        return self._link in wait([self._link, self._journal.fileno()])

    def _pass_on_journal(self, post: Post) -> None:
        messages = self._journal.read()
        self._lets_gather = bool(messages) and not self._journal.is_busy
        for message in messages:
            post(message)


def _shared_memory() -> Any:
    """A file that takes no room on a disk, which may be full. macOS and conda's builds of Python lack those."""
    file = open(os.memfd_create("shardrun"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(activity.SIZE)
    return file
