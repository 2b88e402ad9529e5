"""The syntax of --gpus."""

import re
from dataclasses import dataclass
from typing import Literal

from shardrun.errors import UsageError, suggest

_NAME = re.compile(r"(?P<number>[0-9]{1,9})|(?P<kind>gpu|mig)-(?P<digits>[0-9a-f][0-9a-f-]*)")
_IDLE = re.compile(r"idle(?::0*([1-9][0-9]{0,8}))?")


@dataclass(frozen=True)
class GpuRequest:
    kind: Literal["all", "none", "idle", "named"]
    names: tuple[str, ...] = ()
    """Numbers as nvidia-smi shows them, and UUIDs or their beginnings."""
    count: int | None = None
    """The most idle GPUs to take."""


def parse_gpus(text: str) -> GpuRequest:
    """Read a value of --gpus, without looking at the machine."""
    lowered = text.strip().lower()
    if lowered == "all":
        return GpuRequest("all")
    if lowered == "none":
        return GpuRequest("none")
    if idle := _IDLE.fullmatch(lowered):
        return GpuRequest("idle", count=int(idle[1]) if idle[1] else None)
    names = tuple(_name(word.strip(), text) for word in lowered.split(","))
    if len(set(names)) < len(names):
        raise UsageError(f"--gpus {text} names a GPU twice.\nFor several processes on one GPU, use --workers-per-gpu.")
    return GpuRequest("named", names)


def _name(word: str, text: str) -> str:
    if match := _NAME.fullmatch(word):
        return str(int(word)) if match["number"] else f"{match['kind'].upper()}-{match['digits']}"
    hint = " Did you mean 'none'?" if word in ("cpu", "-1") else suggest(word, ("all", "idle", "none"))
    raise UsageError(
        f"--gpus cannot be {text!r}.{hint}\n"
        "Give numbers as in nvidia-smi (0,2), UUIDs (GPU-… or MIG-…), all, none, idle, or idle:N with N from 1."
    )
