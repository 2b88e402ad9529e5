"""The place where benchmarks run, and the timing of one whole command."""

import compileall
import itertools
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from benchmarks import inputs
from shardrun.devices import Grant, allotted_cpus, choose_devices
from shardrun.devices.choose import Choice

ROOT = Path(__file__).parent.parent
SHARDRUN = (sys.executable, "-m", "shardrun")

Words = Sequence[str | int | Path]


@dataclass
class Bench:
    folder: Path
    repeats: int
    scale: float
    given_photos: Path | None
    baseline: str
    """A git revision to compare with."""
    _names: "itertools.count[int]" = field(default_factory=itertools.count)

    @cached_property
    def cores(self) -> int:
        return allotted_cpus(Grant())

    @cached_property
    def gpus(self) -> list[str]:
        choice = choose_devices(None, require_gpu=False, grant=Grant())
        assert isinstance(choice, Choice)
        choice.release()
        return [device.pin for device in choice.devices if device.is_gpu]

    @cached_property
    def photos(self) -> list[Path]:
        return inputs.web_photos(self.fresh(), self.given_photos)

    def count(self, full: int) -> int:
        return max(1, round(full * self.scale))

    def fresh(self, extension: str = "") -> Path:
        return self.folder / f"{next(self._names)}{extension}"

    def checkout(self, revision: str) -> Path:
        """Return a folder with the shardrun of a git revision."""
        (folder := self.fresh()).mkdir()
        archive = subprocess.run(["git", "archive", revision, "shardrun"], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "x", "-C", folder], input=archive.stdout, check=True)
        compileall.compile_dir(folder, quiet=1)
        return folder

    def start(self, words: Words, **variables: str) -> "subprocess.Popen[bytes]":
        cache = os.environ.get("HF_HOME") or os.path.join(
            os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface"
        )
        environment = {name: value for name, value in os.environ.items() if not name.startswith("SHARDRUN_")}
        environment |= {
            "PYTHONPATH": str(ROOT),
            "HF_HOME": cache,
            "HF_HUB_OFFLINE": "1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        with (self.folder / "log").open("ab") as log:
            return subprocess.Popen(
                list(map(str, words)), cwd=self.folder, env=environment | variables, stdout=log, stderr=log
            )

    def finish(self, process: "subprocess.Popen[bytes]") -> None:
        if process.wait():
            raise SystemExit(f"{process.args!r} failed:\n{(self.folder / 'log').read_text()[-3000:]}")

    def time(self, words: Words, **variables: str) -> float:
        os.sync()  # or this command would pay for writing out the last one's files
        started = time.perf_counter()
        self.finish(self.start(words, **variables))
        return time.perf_counter() - started
