"""What the stages share: the devices, the photos and models, and folders to run commands in until a deadline."""

import contextlib
import importlib.util
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shardrun.devices import Device
from tests.lab import ROOT, Lab, Run


class SkippedError(Exception):
    """The stage needs something that this machine lacks."""


def require(*modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise SkippedError(f"{module} is not installed")


class TimedLab(Lab):
    """Whatever it starts is killed at the deadline."""

    deadline: float

    def start_program(self, *words: Any, **more: Any) -> Run:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        run: Run = super().start_program(*words, **more)
        timer = threading.Timer(left, lambda: run.is_running and run.signal(signal.SIGKILL))
        timer.daemon = True
        timer.start()
        return run

    def start_module(self, module: str, *words: Any) -> Run:
        return self.start_program(sys.executable, "-m", f"benchmarks.gpu.{module}", *words)


@dataclass(frozen=True)
class Rig:
    folder: Path
    devices: list[Device]
    """Every stage but the check of pinning uses the first alone. In a rehearsal it is the CPU."""
    cores: int
    deadline: float = 0.0
    """Of the stage that has this copy."""
    shared: dict[Any, Any] = field(default_factory=dict)
    """What one stage makes and others reuse."""

    @property
    def device(self) -> Device:
        return self.devices[0]

    @property
    def is_rehearsal(self) -> bool:
        return not self.device.is_gpu

    @property
    def architecture(self) -> str:
        return "resnet10t" if self.is_rehearsal else "resnet50"

    @property
    def size(self) -> int:
        return 64 if self.is_rehearsal else 224

    @property
    def resnet(self) -> tuple[str, ...]:
        weights = f"checkpoint={self.made('resnet.pth')}"
        return "--model", f"timm:{self.architecture}", "-o", weights, "-o", f"size={self.size}"

    @property
    def photos(self) -> list[Path]:
        return sorted((self.folder / "photos").iterdir())

    def made(self, name: str) -> Path:
        """One of the files of `make_models`."""
        if (path := self.folder / "models" / name).exists():
            return path
        reason = path.with_name(f"{name}.skipped")
        raise SkippedError(reason.read_text() if reason.exists() else f"{name} was not made")

    def require_a_gpu(self) -> None:
        if self.is_rehearsal:
            raise SkippedError("only a GPU can show this")

    @contextlib.contextmanager
    def lab(self, gpus: str | None = None) -> Iterator[TimedLab]:
        with TimedLab(tempfile.mkdtemp(dir=self.folder)) as lab:
            lab.deadline = self.deadline
            lab.env = {name: None for name in os.environ if name.startswith("SHARDRUN_")}
            lab.env |= {"HF_HUB_OFFLINE": "1", "SHARDRUN_GPUS": gpus or self.device.pin or "none"}
            # The checkout need not be installed.
            lab.env["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
            yield lab
