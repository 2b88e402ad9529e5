"""The device that a worker runs on, and the resources that a scheduler allocated."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    label: str
    """For logs: "cpu", "gpu 0", "gpu 0 MIG-1a2b3c4d", or "cuda 1" when only CUDA knows which GPU that is."""
    pin: str
    """The worker's CUDA_VISIBLE_DEVICES."""
    name: str
    memory: int | None = None
    """Total bytes."""
    exclusive: bool = False
    """Only one process may use it."""
    number: str | None = None
    """Its `pin` as CUDA's numbers under CUDA_DEVICE_ORDER=PCI_BUS_ID, where those are certain."""
    members: tuple["Device", ...] = ()
    """For `--gpus-per-worker`, the GPUs that it stands for. Its `memory` is that of the smallest."""

    @classmethod
    def group(cls, gpus: Sequence["Device"]) -> "Device":
        if len(gpus) == 1:
            return gpus[0]
        numbers = [each.number for each in gpus if each.number]
        return cls(
            ", ".join(each.label for each in gpus),
            ",".join(each.pin for each in gpus),
            " and ".join(dict.fromkeys(each.name for each in gpus)),
            min(each.memory or 0 for each in gpus) or None,
            any(each.exclusive for each in gpus),
            ",".join(numbers) if len(numbers) == len(gpus) else None,
            tuple(gpus),
        )

    @property
    def units(self) -> tuple["Device", ...]:
        return self.members or (self,)

    @property
    def is_gpu(self) -> bool:
        return bool(self.pin)


CPU = Device(label="cpu", pin="", name="CPU")


@dataclass(frozen=True)
class Grant:
    """What a scheduler gave this job on this machine. `Grant()` stands for no scheduler."""

    scheduler: str | None = None
    gpus: tuple[str, ...] | None = None
    """Numbers or UUIDs that the scheduler names somewhere other than in CUDA_VISIBLE_DEVICES."""
    cpus: int | None = None
    isolated: bool = False
    """The job is shown its own GPUs only, so the scheduler need not name them."""
