"""Measure this runner: its rate, its history, and its GPUs."""

import threading
import time
from collections.abc import Sequence
from typing import Any

from shardrun.devices import Device, sample
from shardrun.runner.metrics.rate import Rate
from shardrun.util.logs import start_thread

_POINTS = 120


class Meter:
    def __init__(self) -> None:
        self.history: list[list[float | None]] = []
        """Each point is [seconds, items done, takeovers, GPU utilisation, rows done]. Long runs keep only some."""
        self.gpus: dict[str, dict[str, Any]] = {}
        self.devices: Sequence[Device] = ()
        self.items, self.rows = Rate(), Rate()
        self._born = time.monotonic()
        self._step = 0.25
        self._utilisation = (0.0, 0)
        self._stopped = threading.Event()

    def start(self) -> None:
        start_thread("gpus", self._keep_sampling)  # a sick GPU can hang NVML

    def stop(self) -> None:
        self._stopped.set()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._born

    @property
    def utilisation(self) -> float | None:
        """The mean utilisation of this runner's GPUs since its work began."""
        return self._utilisation[0] / self._utilisation[1] if self._utilisation[1] else None

    @property
    def throttled(self) -> tuple[str, ...]:
        """Why a GPU is being slowed down, apart from the ordinary power cap."""
        reasons = {reason for figures in self.gpus.values() for reason in figures.get("throttling", ())}
        return tuple(sorted(reasons - {"power cap"}))

    def note(self, done: int, takeovers: int, rows: int | None, final: bool) -> None:
        """Add a point to the history, if it is the final one or enough time has passed."""
        seconds = round(self.seconds, 2)
        if not final and self.history and seconds - (self.history[-1][0] or 0) < self._step:
            return
        kept = self.history
        if len(kept) >= _POINTS:
            kept, self._step = kept[::2], 2 * max(self._step, seconds / _POINTS)
        self.history = [*kept, [seconds, done, takeovers, self._mean_utilisation(), rows]]

    def _mean_utilisation(self) -> float | None:
        figures = [each["utilisation"] for each in self.gpus.values() if "utilisation" in each]
        return round(sum(figures) / len(figures), 1) if figures else None

    def _keep_sampling(self) -> None:
        while not self._stopped.wait(1.0 if self.gpus else 0.2):
            if gpus := [device for device in self.devices if device.is_gpu]:
                self.gpus = {device.label: sample(device) for device in gpus}
                if self.items.began and (now := self._mean_utilisation()) is not None:
                    self._utilisation = (self._utilisation[0] + now, self._utilisation[1] + 1)
