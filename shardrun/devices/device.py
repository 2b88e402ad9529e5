"""The device that a worker runs on, and the resources that a scheduler allocated."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    """The CPU, a GPU, a MIG instance of one, or a group of GPUs for one worker."""

    label: str
    """For logs: "cpu", "gpu 0", "gpu 0 MIG-1a2b3c4d", or "cuda 1" when only CUDA knows which GPU that is."""
    pin: str
    """The worker's CUDA_VISIBLE_DEVICES. For a GPU that NVML lists, it is the UUID, or "" if the GPU is lost."""
    name: str
    memory: int | None = None
    """Total bytes. A group has those of its smallest member."""
    exclusive: bool = False
    """Only one process may use it."""
    number: str | None = None
    """Its `pin` as CUDA's numbers under CUDA_DEVICE_ORDER=PCI_BUS_ID, where those are certain."""
    members: tuple["Device", ...] = ()
    """The GPUs of a group, or the MIG instances of a GPU."""
    index: int | None = None
    """The number that nvidia-smi shows; an instance has its GPU's. It is None if only CUDA knows which GPU this is."""
    capability: tuple[int, int] | None = None
    problem: str | None = None
    """Why nothing can run on it, as a phrase that follows its label."""

    @classmethod
    def group(cls, gpus: Sequence["Device"]) -> "Device":
        if len(gpus) == 1:
            return gpus[0]
        numbers = [each.number for each in gpus if each.number]
        return cls(
            label=", ".join(each.label for each in gpus),
            pin=",".join(each.pin for each in gpus),
            name=" and ".join(dict.fromkeys(each.name for each in gpus)),
            memory=min(each.memory or 0 for each in gpus) or None,
            exclusive=any(each.exclusive for each in gpus),
            number=",".join(numbers) if len(numbers) == len(gpus) else None,
            members=tuple(gpus),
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
