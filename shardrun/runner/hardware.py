"""The devices that this runner holds at the moment, and the places for workers on them."""

import contextlib
import threading
import time
from dataclasses import replace

from shardrun.config.settings import Settings
from shardrun.devices import Busy, Choice, Device, Grant, choose_devices, parse_gpus, sample
from shardrun.devices.limits import allotted_cpus, allotted_memory
from shardrun.errors import UsageError
from shardrun.models.spec import ModelSpec
from shardrun.runner.placement import Place, plan_places
from shardrun.runner.worker_count import Footprint, count_cpu_workers, count_workers, workers_for_cores
from shardrun.util.humanize import counted
from shardrun.util.logs import log

_ASK_EVERY = 2.0
_SAY_EVERY = 600.0
_FOR_ENGINES = 0.9
"""The part of a GPU that its engines share. Left alone, each would take that much."""


class Hardware:
    def __init__(self, settings: Settings, grant: Grant, model: ModelSpec) -> None:
        self.cpus = allotted_cpus(grant)
        self.is_for_built_in = model.is_built_in
        gpus = "none" if settings.endpoint else settings.gpus
        self._request = None if gpus is None else parse_gpus(gpus)
        self._per_worker = settings.gpus_per_worker or 1
        self._is_served = model.is_served
        engines = (settings.workers_per_gpu or 1) if model.is_served else 1
        self._memory = settings.gpu_memory or (_FOR_ENGINES / engines if engines > 1 else None)
        self._settings = settings
        self._grant = grant
        self._choice: Choice | None = None
        self._ask_at = self._say_at = 0.0
        # A cap on each worker's memory is meant as a cap on the job's, unless the number of workers is stated too.
        is_stated = settings.workers_per_gpu or settings.gpu_memory or settings.gpus_per_worker or settings.debug
        self._scales = model.is_built_in and not (model.is_served or is_stated)
        if model.is_built_in and not model.is_served and self._per_worker > 1:
            log.warning("This model uses only the first of a worker's GPUs. Leave out --gpus-per-worker to use all.")
        self._used_before: dict[Device, int | None] = {}
        """For each device whose number of workers is not settled yet, the bytes that were in use before the first."""
        self._host_memory = 0
        self._largest: int | None = None
        self._choosing = threading.RLock()

    @property
    def devices(self) -> list[Device]:
        return choice.devices if (choice := self._choice) else []

    def largest(self) -> int:
        """The highest `gpu_gib` of the latest places, or before those, of what is on offer. Any thread may ask."""
        with self._choosing, contextlib.suppress(UsageError):  # a run that needs a device will meet it again
            if self._largest is None:
                self.acquire()
                self.release()
        return self._largest or 0

    def acquire(self) -> list[Place] | None:
        """Return a place for each worker, or None for now if the GPUs that are wanted are busy."""
        with self._choosing:
            self._largest = 0
            places = self._choose()
            self._largest = max((place.gpu_gib for place in places or ()), default=0)
            return places

    def _choose(self) -> list[Place] | None:
        settings, now = self._settings, time.monotonic()
        if now < self._ask_at:
            return None
        self.release()
        size = self._per_worker
        answer = choose_devices(self._request, require_gpu=settings.require_gpu, grant=self._grant, per_worker=size)
        if isinstance(answer, Busy):
            self._ask_at = now + _ASK_EVERY
            if now >= self._say_at:
                self._say_at = now + _SAY_EVERY
                log.warning("%s", answer.message, extra={"plain": True})
            return None
        self._choice = answer
        groups = [Device.group(answer.devices[at : at + size]) for at in range(0, len(answer.devices), size)]
        groups, each = (groups[:1], 1) if settings.debug else (groups, settings.workers_per_gpu or 1)
        places = plan_places(groups, each, self.cpus, self._memory)
        by_number = self._is_served or settings.gpus_per_worker is not None
        places = [replace(one, by_number=by_number, has_engine=self._is_served) for one in places]
        # On a CPU each further worker slows the others' calls, and --timeout would blame the items for that.
        may_slow = not settings.timeout
        shareable = [
            each for each in answer.devices if self._scales and not each.exclusive and (each.is_gpu or may_slow)
        ]
        self._used_before = {each: sample(each).get("memory_used") if each.is_gpu else None for each in shareable}
        self._host_memory = allotted_memory() if shareable else 0
        return [
            place.sharing_with(workers_for_cores(place.placement.threads))
            if place.device in shareable and place.device.is_gpu
            else place
            for place in places
        ]

    def scale(self, first: Place, resident_bytes: int, unclaimed: int | None = None) -> list[Place]:
        """Once a device's `first` worker has loaded the model, return the places for all its workers, that one first.

        Return none where their number is settled already.
        """
        if (device := first.device) not in self._used_before:
            return []
        before, gpus = self._used_before.pop(device), len(self.devices)
        alone, host = plan_places(self.devices, 1, self.cpus, None)[first.number], self._host_memory // gpus
        if device.is_gpu:
            after, gpu = sample(device).get("memory_used"), None
            if before is not None and after is not None and device.memory:
                gpu = Footprint(after - before, device.memory - before)
            count, reason = count_workers(alone.placement.threads, gpu, Footprint(resident_bytes, host))
        else:
            count, reason = count_cpu_workers(self.cpus, Footprint(resident_bytes, host), unclaimed or 0)
        log.info("%s gets %s, since %s. --workers-per-gpu sets that.", device.label, counted(count, "worker"), reason)
        return [replace(alone.sharing_with(count), number=first.number + turn * gpus) for turn in range(count)]

    def release(self) -> None:
        with self._choosing:
            if self._choice:
                self._choice.release()
                self._choice = None
