"""Checks the scheduler, the CPUs, the driver and the GPUs."""

import os
import platform
from collections.abc import Generator, Iterator

from shardrun._version import __version__
from shardrun.devices import Device, Grant, Machine, allotted_cpus, sample, survey
from shardrun.devices.choose import describe_limits, names_no_gpu
from shardrun.devices.idle import Use
from shardrun.devices.limits import data_limit
from shardrun.devices.visible import permitted
from shardrun.doctor.finding import Finding
from shardrun.util.humanize import counted

_CPUS_PER_GPU = 4
_NO_GPU_HERE = ("no NVIDIA driver", "Driver Not Loaded")  # login nodes often have the library and no card
_FOR_THE_CPU = "Runs will use the CPU."


def host(grant: Grant, task: str | None) -> Iterator[Finding]:
    system = f"{platform.system()} {platform.machine()}"
    yield Finding("ok", "shardrun", f"{__version__}, Python {platform.python_version()}, {system}")
    yield Finding("ok", "scheduler", task or "not inside a scheduler's job")
    yield Finding("ok", "CPUs", f"{allotted_cpus(grant)} allotted, of the machine's {os.cpu_count()}")
    if limit := data_limit():
        text = f"each process may reserve {limit / 2**30:.1f} GiB, used or not (ulimit -d, which Torque's -l mem sets)"
        yield Finding("note", "memory", text, "If a model does not load, or cannot start threads, ask for more.")


def gpus(grant: Grant) -> Generator[Finding, None, list[Device]]:
    """Describe every GPU, and return those that a run may use. None is reserved."""
    machine = survey()
    allowed = permitted(machine, grant, os.environ)
    yield _driver(machine, allowed)
    # An inherited number that only CUDA can resolve may mean any of them.
    placed = all(each.index is not None for each in allowed)
    for gpu in machine.units:
        yield from _gpu(gpu, gpu in allowed or not placed)
    devices = [each for each in allowed if not each.problem]
    if devices and names_no_gpu(grant):
        text = f"{grant.scheduler} named no GPU for this job, and those here may be other people's. {_FOR_THE_CPU}"
        yield Finding("note", "GPUs", text, "Ask the scheduler for a GPU, or say which to use with --gpus.")
        return []
    if machine.gpus or devices:
        yield from _in_use(devices, grant)
    return devices


def _driver(machine: Machine, allowed: list[Device]) -> Finding:
    if machine.problem and not any(words in machine.problem for words in _NO_GPU_HERE):
        fix = "Run nvidia-smi for the details. After a driver update, restart the machine."
        return Finding("problem", "driver", machine.problem, fix)
    if not machine.gpus:
        cause = machine.problem or "the NVIDIA driver lists none"
        text = f"no GPU was found: {cause}."
        return Finding("note", "driver", text if allowed else f"{text} {_FOR_THE_CPU}")
    cuda = f", for CUDA up to {machine.cuda[0]}.{machine.cuda[1]}" if machine.cuda else ""
    return Finding("ok", "driver", f"NVIDIA {machine.driver or 'of an unknown version'}{cuda}")


def _gpu(gpu: Device, allowed: bool) -> Iterator[Finding]:
    if gpu.problem:
        # A lost GPU has no UUID, so nothing says that it was someone else's.
        fix = "Runs skip it. Show its administrator the output of nvidia-smi -q."
        yield Finding("problem" if allowed or not gpu.pin else "note", gpu.label, gpu.problem, fix)
        return
    facts = [gpu.name]
    facts += [f"{gpu.memory / 2**30:.1f} GiB"] if gpu.memory else []
    facts += [f"compute capability {gpu.capability[0]}.{gpu.capability[1]}"] if gpu.capability else []
    if not allowed:
        yield Finding("ok", gpu.label, f"{', '.join(facts)}; not among this job's")
        return
    use = Use.of(gpu)
    if use.is_idle:
        yield Finding("ok", gpu.label, f"{', '.join(facts)}; idle")
    else:
        yield Finding("note", gpu.label, f"{', '.join(facts)}; {use}", "--gpus idle keeps off GPUs that are in use.")
    if gpu.exclusive:
        fix = "For more, ask the scheduler for shared mode, or the administrator for nvidia-smi -c DEFAULT."
        yield Finding("note", gpu.label, "is in exclusive mode, so it gets one worker", fix)
    if reasons := [each for each in sample(gpu).get("throttling", ()) if each != "power cap"]:
        yield Finding("note", gpu.label, f"is slowed by: {', '.join(reasons)}", "Check its cooling and power.")


def _in_use(devices: list[Device], grant: Grant) -> Iterator[Finding]:
    within = f" within {limits}" if (limits := describe_limits(grant)) else ""
    if not devices:
        fix = "To use a GPU, name one there by its number or UUID." if limits else ""
        yield Finding("note", "GPUs", f"none can be used{within}. {_FOR_THE_CPU}", fix)
        return
    yield Finding("ok", "GPUs", f"runs may use {', '.join(device.label for device in devices)}{within}")
    if (cpus := allotted_cpus(grant)) < _CPUS_PER_GPU * len(devices):
        text = f"{counted(cpus, 'CPU')} may decode images too slowly for {counted(len(devices), 'GPU')}"
        yield Finding("note", "CPUs", text, "If a run names decoding as its bottleneck, ask for more CPUs.")
