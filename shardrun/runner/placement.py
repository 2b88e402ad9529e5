"""Where each worker goes: its device, its share of the cores, and the variables that say so to its libraries."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

from shardrun.devices import Device
from shardrun.devices.limits import user_sets_threads
from shardrun.errors import UsageError
from shardrun.models.base import Placement
from shardrun.util.logs import log

_THREAD_VARIABLES = ("MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@dataclass(frozen=True)
class Place:
    number: int
    device: Device
    placement: Placement
    by_number: bool = False
    """Some releases of vLLM crash on UUIDs."""
    has_engine: bool = False
    gpu_gib: int = 0
    """The worker's share of GPU memory, or 0 if that is unknown. It is rounded, so that like cards count as equal."""

    def __str__(self) -> str:
        return f"Worker {self.number} ({self.device.label})"

    def sharing_with(self, workers: int) -> "Place":
        """The same place, with its cores divided among so many workers."""
        return self.with_threads(-(-self.placement.threads // workers))

    def with_threads(self, threads: int) -> "Place":
        return replace(self, placement=replace(self.placement, threads=threads))

    def environment(self) -> dict[str, str]:
        """Set before the process starts, and so before any runtime is imported. The user's own values win."""
        # On a GPU, vLLM uses one thread unless it is told otherwise, and serves more slowly with more.
        is_left_alone = user_sets_threads() or (self.has_engine and self.device.is_gpu)
        threads = {} if is_left_alone else {"OMP_NUM_THREADS": str(self.placement.threads)}
        defaults = dict.fromkeys(_THREAD_VARIABLES, str(self.placement.threads)) if threads else {}
        if self.device.is_gpu:
            # Left alone, TensorFlow and JAX take the whole GPU at once.
            defaults |= {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
            if self.placement.memory_fraction:
                defaults["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{self.placement.memory_fraction:.4f}"
        own = {"CUDA_VISIBLE_DEVICES": self.device.pin, "SHARDRUN_WORKER": str(self.number)}
        if self.by_number and self.device.number:
            own |= {"CUDA_VISIBLE_DEVICES": self.device.number, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
        return {name: value for name, value in defaults.items() if name not in os.environ} | threads | own


def plan_places(devices: Sequence[Device], per_device: int, cpus: int, memory: float | int | None) -> list[Place]:
    for device in devices:
        if device.exclusive and per_device > 1:
            log.warning("%s is in exclusive mode, so it gets one worker.", device.label)
    # In turns, so that the first few workers are on different GPUs.
    order = [device for turn in range(per_device) for device in devices if not (turn and device.exclusive)]
    share, spare = divmod(cpus, len(order))
    placements = [_placement(device, max(1, share + (at < spare)), memory) for at, device in enumerate(order)]
    return [
        Place(number, device, placement, gpu_gib=_gpu_gib(device, placement, order.count(device)))
        for number, (device, placement) in enumerate(zip(order, placements, strict=True))
    ]


def _gpu_gib(device: Device, placement: Placement, workers: int) -> int:
    each = placement.memory_bytes or (device.memory or 0) / workers
    return max(1, round(each * placement.gpus / 2**30)) if each else 0


def _placement(device: Device, threads: int, memory: float | int | None) -> Placement:
    if not device.is_gpu:
        return Placement("cpu", threads)
    gpus = len(device.members) or 1
    if isinstance(memory, float):
        return Placement("cuda:0", threads, memory, int(memory * device.memory) if device.memory else None, gpus)
    if memory and device.memory and memory > device.memory:
        raise UsageError(f"--gpu-memory is more than the {device.memory / 2**30:.1f} GiB that {device.label} has.")
    return Placement("cuda:0", threads, memory / device.memory if memory and device.memory else None, memory, gpus)
