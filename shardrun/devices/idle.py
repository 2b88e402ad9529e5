"""Whether a GPU is in use, and by whom."""

import os
from dataclasses import dataclass

from shardrun.devices import nvml
from shardrun.devices.device import Device
from shardrun.errors import printable

# Allow for a desktop, which keeps a few hundred MiB and wakes the GPU now and then.
_IDLE_MEMORY = 1 << 30
_IDLE_UTILISATION = 10
_PROCESSES_SHOWN = 3


@dataclass(frozen=True)
class Use:
    """Three indicators, since each can be missing: processes in a container, utilisation under MIG, memory on GB10."""

    memory: int
    utilisation: int
    processes: dict[int, int | None]

    @classmethod
    def of(cls, device: Device) -> "Use":
        figures = nvml.sample(device)
        return cls(figures.get("memory_used", 0), figures.get("utilisation", 0), nvml.processes(device))

    @property
    def is_idle(self) -> bool:
        return not self.processes and self.memory <= _IDLE_MEMORY and self.utilisation <= _IDLE_UTILISATION

    def __str__(self) -> str:
        figures = [f"{self.utilisation}% busy"] if self.utilisation else []
        figures += [f"{self.memory >> 20} MiB used"] if self.memory else []
        largest = sorted(self.processes.items(), key=lambda process: -(process[1] or 0))
        shown, rest = largest[:_PROCESSES_SHOWN], largest[_PROCESSES_SHOWN:]
        holders = [describe_process(pid) + (f" with {held >> 20} MiB" if held else "") for pid, held in shown]
        holders += [f"and {len(rest)} more"] if rest else []
        return "; ".join(filter(None, [", ".join(figures), ", ".join(holders) or "no process is listed"]))


def describe_process(pid: int) -> str:
    """Return "pid 4242 (ada: python train.py)", or as much of it as can be seen from here."""
    import psutil

    try:
        process = psutil.Process(pid)
        user, words = process.username(), process.cmdline() or [process.name()]
    except (psutil.Error, ValueError, OverflowError):
        return f"pid {pid}"
    # The program and its script only: further arguments are someone else's, and may hold a token.
    shown = words[:1] + [word for word in words[1:2] if word.endswith((".py", "shardrun"))]
    command = " ".join(os.path.basename(word.partition(" ")[0]) for word in shown)
    return printable(f"pid {pid} ({user}: {command[:60]})")
