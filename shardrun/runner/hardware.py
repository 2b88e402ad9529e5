"""The devices that this runner holds at the moment."""

import logging
import time

from shardrun.devices import Busy, Choice, Device, Grant, allotted_cpus, choose_devices, parse_gpus
from shardrun.runner.places import Place, plan_places
from shardrun.settings import Settings

log = logging.getLogger("shardrun")

_ASK_EVERY = 2.0
_SAY_EVERY = 600.0


class Hardware:
    def __init__(self, settings: Settings, grant: Grant) -> None:
        self.cpus = allotted_cpus(grant)
        self._request = None if settings.gpus is None else parse_gpus(settings.gpus)
        self._settings = settings
        self._grant = grant
        self._choice: Choice | None = None
        self._ask_at = self._say_at = 0.0

    @property
    def devices(self) -> list[Device]:
        return self._choice.devices if self._choice else []

    def acquire(self) -> list[Place] | None:
        """Return a place for each worker, or None for now if the GPUs that are wanted are busy."""
        settings, now = self._settings, time.monotonic()
        if now < self._ask_at:
            return None
        self.release()
        answer = choose_devices(self._request, require_gpu=settings.require_gpu, grant=self._grant)
        if isinstance(answer, Busy):
            self._ask_at = now + _ASK_EVERY
            if now >= self._say_at:
                self._say_at = now + _SAY_EVERY
                log.warning("%s", answer.message, extra={"plain": True})
            return None
        self._choice = answer
        if settings.debug:
            return plan_places(answer.devices[:1], 1, self.cpus, settings.gpu_memory)
        return plan_places(answer.devices, settings.workers_per_gpu, self.cpus, settings.gpu_memory)

    def release(self) -> None:
        if self._choice:
            self._choice.release()
            self._choice = None
