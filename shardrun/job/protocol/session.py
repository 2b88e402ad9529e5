"""One runner's session in a job: its lock, its heartbeat and its claims."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable

from shardrun.errors import ShardrunError, UnfinishedError
from shardrun.job.protocol import layout, local_lock
from shardrun.job.protocol.claims import Claims
from shardrun.job.protocol.heartbeat import Beat, Heartbeat
from shardrun.job.protocol.log_file import LogFile
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.registration import Registration
from shardrun.storage import RetryingStorage
from shardrun.util.logs import start_thread


class Session:
    """Nothing is written to OUT before `start_heartbeat`, so a run that has nothing to do leaves no trace."""

    def __init__(
        self,
        storage: RetryingStorage,
        runner: str,
        stale_after: float,
        accept_change: bool,
        on_error: Callable[[BaseException], None],
        has_output: Callable[[Manifest], bool] = lambda manifest: True,
        recompute: bool = False,
    ) -> None:
        self.id = runner
        self.storage = storage
        self.beat = Beat(runner, stale_after, host=socket.gethostname(), pid=os.getpid(), started=time.time())
        self.log = LogFile(storage, runner)
        self._heartbeat = Heartbeat(storage, self.beat)
        self.peers = Peers(storage, runner, stale_after, self._heartbeat.stopwatch)
        self.registration = Registration(storage, self.peers, runner, accept_change, has_output, recompute)
        self.manifest: Manifest | None = None
        """This run's manifest, once its model has loaded."""
        self.assumed: Manifest | None = None
        """What stands in for it until then, if a job's manifest says what loading would tell."""
        self.joined: Manifest | None = None
        """The manifest in OUT after the latest join. Before that it is the recorded one, if this run agrees with it."""
        self.has_heartbeat = False
        self.left = threading.Event()
        self._on_error = on_error
        self._claims: list[Claims] = []
        self._lock = contextlib.ExitStack()
        self._writing = threading.Lock()
        self._registering = threading.Lock()
        self._registered: Manifest | None = None

    def claims_on(self, outputs: Outputs) -> Claims:
        self._claims.append(claims := Claims(self.storage, outputs, self.peers, self.id))
        return claims

    def start_heartbeat(self) -> None:
        """Start beating, which must come before any claim and before judging anyone."""
        if self.has_heartbeat:
            return
        with self._writing:
            if self.left.is_set():
                raise UnfinishedError("The run has stopped.")
            if self.has_heartbeat:
                return
            self.storage.verify(layout.draft(self.id, "probe"))
            with contextlib.ExitStack() as lock:
                lock.enter_context(local_lock.hold(self.id))
                self._heartbeat.beat()
                self._lock = lock.pop_all()
            self.has_heartbeat = True
            self.beat.first_beat_at = info.modified if (info := self.storage.info(layout.heartbeat(self.id))) else 0.0
        start_thread("heartbeat", self._keep_beating, self._on_error)

    def register(self) -> None:
        """Start the heartbeat, and check or write the manifest. This must precede any result."""
        with self._registering:
            if (own := self.manifest or self.assumed) and own is not self._registered:
                self.beat.model = (self.joined or own).digest
                if self.has_heartbeat:
                    self._beat()
                self.start_heartbeat()
                self.joined, self._registered = self.registration.join(own, self._beat), own
                self.beat.model = self.joined.digest
            self.start_heartbeat()

    def release(self) -> None:
        """Release all claims. Workers must be gone by now. What cannot be removed turns stale when we leave."""
        for claims in self._claims:
            with contextlib.suppress(ShardrunError, OSError):
                claims.release_all()

    def leave(self) -> None:
        with self._writing, self._lock:
            self.left.set()
            with contextlib.suppress(OSError):
                self.storage.raw.discard_draft(f"{layout.DRAFTS}/{self.id}")
            if self.has_heartbeat:
                self.beat.state, self.beat.held = "ended", 0
                self.beat.items_per_second = self.beat.rows_per_second = 0.0
                with contextlib.suppress(ShardrunError):
                    self._heartbeat.beat()
                self.log.write()

    def _beat(self) -> None:
        with self._writing:
            if not self.left.is_set():
                self._heartbeat.beat()
                self.log.write()

    def _keep_beating(self) -> None:
        while not self.left.wait(self._heartbeat.interval):
            self._beat()
