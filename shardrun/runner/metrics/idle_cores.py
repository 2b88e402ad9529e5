"""How many of this runner's cores stand idle while it works, whoever keeps the others busy."""

import math
import os
import time

_EVERY = 2.0


class IdleCores:
    def __init__(self) -> None:
        self.seconds = 0.0
        """How long the runner has had work in hand."""
        self._at = time.monotonic()
        self._reading: tuple[float, float] | None = None
        self._idle = self._span = 0.0

    @property
    def cpus(self) -> float:
        return self._idle / self._span if self._span else math.inf

    def sample(self, is_at_work: bool) -> None:
        """Call this several times a second. The system's counters are read only every few seconds of work."""
        before, self._at = self._at, time.monotonic()
        if not is_at_work:
            return
        self.seconds += min(self._at - before, 1.0)
        if self.seconds < _EVERY or (self._reading and self._at - self._reading[0] < _EVERY):
            return
        earlier, self._reading = self._reading, (self._at, _idle_seconds())
        if earlier and (span := self._at - earlier[0]) < 2 * _EVERY:  # or it has waited in between
            self._idle, self._span = self._idle + self._reading[1] - earlier[1], self._span + span


def _idle_seconds() -> float:
    import psutil

    cores = psutil.cpu_times(percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(cores))
    return sum(core.idle + getattr(core, "iowait", 0.0) for at, core in enumerate(cores) if at in allowed)
