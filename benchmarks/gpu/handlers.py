"""Handlers that do to a real GPU what the tests can only simulate. In a rehearsal they raise CUDA's errors instead."""

import json
import os
import time
from pathlib import Path
from typing import Any

import torch

import shardrun

_IS_REHEARSAL = not os.environ["CUDA_VISIBLE_DEVICES"]


class Whereabouts(shardrun.Handler):
    """Each worker notes the GPU that CUDA gives it, and none finishes an item before all have."""

    def __init__(self, workers: int) -> None:
        self.workers, self.notes = workers, Path("workers")
        torch.ones(1, device=self.device).item()
        uuid = "" if _IS_REHEARSAL else str(torch.cuda.get_device_properties(self.device).uuid)
        seen = {"pin": os.environ["CUDA_VISIBLE_DEVICES"], "visible": torch.cuda.device_count(), "uuid": uuid}
        self.notes.mkdir(exist_ok=True)
        (self.notes / str(os.getpid())).write_text(json.dumps(seen))

    def predict(self, batch: list[Any]) -> list[Any]:
        deadline = time.monotonic() + 60
        while len(os.listdir(self.notes)) < self.workers and time.monotonic() < deadline:
            time.sleep(0.05)
        return [{} for _ in batch]


class Allocate(shardrun.Handler):
    """An item holds the bytes that it needs on the GPU, or (with a point) its share of what was free at the start."""

    def __init__(self) -> None:
        self.refusals = 0
        self.free = 2**20 if self.device == "cpu" else torch.cuda.mem_get_info(self.device)[0]

    def load(self, item: shardrun.Item) -> int:
        text = item.path.read_text()
        return int(float(text) * self.free) if "." in text else int(text)

    def predict(self, batch: list[int]) -> list[Any]:
        try:
            if _IS_REHEARSAL and sum(batch) > self.free:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            torch.empty(sum(batch), dtype=torch.uint8, device=self.device)[-1:].zero_().sum().item()
        except RuntimeError:  # under MIG it is not always an OutOfMemoryError
            self.refusals += 1
            raise
        time.sleep(0.05)  # so that whole batches are waiting
        return [{"batch": len(batch), "refusals": self.refusals, "device": self.device} for _ in batch]


class LookUp(shardrun.Handler):
    """An item holds an index into 100 numbers. One beyond them trips an assert in the kernel."""

    batch_size = 8

    def __init__(self) -> None:
        self.doubles = 2 * torch.arange(100, device=self.device)

    def load(self, item: shardrun.Item) -> int:
        return int(item.path.read_text())

    def predict(self, batch: list[int]) -> torch.Tensor:
        if _IS_REHEARSAL and max(batch) >= 100:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return self.doubles[torch.tensor(batch, device=self.device)]  # the fault is still to surface
