"""Check that torch and ONNX Runtime compute on the devices, each in a subprocess, since it may crash or hang."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from shardrun.devices import CPU, Device
from shardrun.devices.idle import Use
from shardrun.doctor.finding import Finding
from shardrun.util.humanize import duration

TIMEOUT = 120.0
"""A first import of torch from a network filesystem can take a minute."""

_START = "import sys; sys.path.append(sys.argv[1]); from shardrun.doctor.probe import main; main(*sys.argv[2:])"
_HOME = str(Path(__file__).parents[2])


def examine(devices: list[Device]) -> Iterator[Finding]:
    # What a build can use depends on the kind of card, so only the emptiest of each kind is tested.
    fullest_first = sorted(devices, key=lambda device: Use.of(device).memory, reverse=True)
    kinds = list({device.name: device for device in fullest_first}.values()) or [CPU]
    yield from (ask("torch", device) for device in kinds)
    if importlib.util.find_spec("onnxruntime"):
        yield from (ask("onnxruntime", device) for device in kinds)
    else:
        extra = "onnx" if sys.platform == "darwin" else "onnx-gpu"
        yield Finding("note", "onnxruntime", "is not installed", f"For .onnx models: pip install 'shardrun[{extra}]'")


def ask(runtime: str, device: Device, timeout: float = TIMEOUT) -> Finding:
    where = device.label if device.is_gpu else "the CPU"
    with tempfile.TemporaryDirectory(prefix="shardrun-doctor-", ignore_cleanup_errors=True) as folder:
        status = _run_probe(runtime, device, where, Path(folder), timeout)
        if (answer := Path(folder, "answer")).exists():
            return Finding(**json.loads(answer.read_text()))
        exit_cause = Path(folder, "output").read_text(errors="replace").strip().rpartition("\n")[2][:300]
    if status is None:
        fix = "See whether nvidia-smi answers, and whether the filesystem that holds Python's packages does."
        return Finding("problem", runtime, f"gave no answer on {where} within {duration(timeout)}", fix)
    cause = signal.strsignal(-status) if status < 0 else exit_cause or f"exit {status}"
    return Finding("problem", runtime, f"failed on {where}: {cause}", f"Reinstall {runtime} in a new environment.")


def _run_probe(runtime: str, device: Device, where: str, folder: Path, timeout: float) -> int | None:
    """Return the exit status, or None if the time ran out."""
    arguments = [runtime, "cuda:0" if device.is_gpu else "cpu", where, str(folder)]
    with (folder / "output").open("wb") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START, _HOME, *arguments],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": device.pin, "TMPDIR": str(folder)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in a driver outlives SIGKILL
            process.wait(2)
