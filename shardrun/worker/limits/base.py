"""What the limits that all workers share have in common."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable

from shardrun.job.protocol.peers import Peers
from shardrun.remote.quota import Quota

Errand = Callable[[], None]

IDLE_AFTER = 1.0
ASK_AGAIN_AFTER = 0.3


class Workers:
    """Names this worker in OUT's records, and judges the others that are named there."""

    def __init__(self, runner: str, peers: Peers, pid: int | None = None) -> None:
        self.runner, self.own = runner, f"{runner} {pid or os.getpid()}"
        self._peers = peers

    def is_gone(self, worker: str) -> bool:
        import psutil  # only now, since every async worker imports this file

        runner, _, pid = worker.partition(" ")
        return not psutil.pid_exists(int(pid)) if runner == self.runner else self._peers.is_gone(runner)


class Limit(ABC):
    """Its methods are called where the quota is used. An errand may run in another thread, one at a time."""

    def __init__(self, quota: Quota, workers: Workers) -> None:
        self._quota, self._workers = quota, workers
        self._due = self._busy_at = -math.inf

    def tend(self, now: float, is_busy: bool) -> Errand | None:
        """Return what has to be done in OUT, if anything. Call this many times a second."""
        self._busy_at = now if is_busy else self._busy_at
        return self._errand(now, now - self._busy_at > IDLE_AFTER) if now >= self._due else None

    def leave(self) -> Errand | None:
        return self._errand(math.inf, is_idle=True)

    @abstractmethod
    def _errand(self, now: float, is_idle: bool) -> Errand | None: ...
