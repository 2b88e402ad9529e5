"""All queries to NVML, NVIDIA's management library. It ignores CUDA_VISIBLE_DEVICES and opens no CUDA context."""

import functools
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from shardrun.devices.device import Device

_PROHIBITED, _EXCLUSIVE_MODES = 2, (1, 3)
_MEMORY_V2 = 0x02000028
# Bits of the clock event mask. The others (idle, clocks set by the administrator) are not a slowdown.
_THROTTLING = {0x04: "power cap", 0x08: "hardware slowdown", 0x20 | 0x40: "temperature", 0x80: "power brake"}


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Device, ...] = ()
    driver: str | None = None
    cuda: tuple[int, int] | None = None
    """The newest CUDA that the driver supports."""
    problem: str | None = None
    """Why NVML could not be asked."""

    @property
    def units(self) -> list[Device]:
        """The whole GPUs and the MIG instances, which are what a process can be pinned to."""
        return [unit for gpu in self.gpus for unit in gpu.units]


def survey() -> Machine:
    """List every GPU of the machine, usable or not, whatever CUDA_VISIBLE_DEVICES says."""
    import pynvml

    try:
        count = _library().nvmlDeviceGetCount()
    except pynvml.NVMLError_LibraryNotFound:
        return Machine(problem="no NVIDIA driver is installed")
    except pynvml.NVMLError as error:
        return Machine(problem=f"NVIDIA's management library says: {error}")
    cuda = _call("SystemGetCudaDriverVersion")
    gpus = [_describe(index) for index in range(count)]
    # Counting by bus, CUDA gives nvidia-smi's numbers, unless there are MIG instances or a GPU that it may skip.
    if not any(gpu.members or gpu.problem for gpu in gpus):
        gpus = [replace(gpu, number=str(gpu.index)) for gpu in gpus]
    return Machine(
        gpus=tuple(gpus),
        driver=_call("SystemGetDriverVersion"),
        cuda=(cuda // 1000, cuda % 1000 // 10) if cuda else None,
    )


def sample(device: Device) -> dict[str, Any]:
    """Read the device's current metrics, leaving out those that NVML lacks. Never raises.

    They are `utilisation` (%), `memory_used` (bytes), `power` and `power_limit` (W), `temperature` (C) and
    `throttling` (a list of reasons). A MIG instance has its own memory, and its GPU's power and temperature.
    """
    handle = _handle(device)
    if handle is None:
        return {}
    board = _call("DeviceGetDeviceHandleFromMigDeviceHandle", handle) if device.pin.startswith("MIG-") else handle
    metrics = {
        "utilisation": getattr(_call("DeviceGetUtilizationRates", handle), "gpu", None),
        "memory_used": getattr(_memory(handle), "used", None),
        **(_board_metrics(board) if board is not None else {}),
    }
    return {key: value for key, value in metrics.items() if value is not None}


def processes(device: Device) -> dict[int, int | None]:
    """Return the bytes held by each process that computes on the device. Many containers are shown none."""
    handle = _handle(device)
    if handle is None:
        return {}
    found = _call("DeviceGetComputeRunningProcesses", handle) or _call("DeviceGetComputeRunningProcesses_v2", handle)
    return {process.pid: process.usedGpuMemory for process in found or ()}


@functools.cache
def _library() -> Any:
    """Start NVML once and leave it running: starting can take seconds when the driver is not persistent."""
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _call(names: str, *arguments: Any) -> Any:
    """Call nvml<name>, or return None if this GPU, driver or release of nvidia-ml-py has no answer.

    "New Old" tries each name that a function has had: old drivers lack the new one, and the old one is deprecated.
    """
    import pynvml

    for name in names.split():
        with suppress(pynvml.NVMLError, UnicodeDecodeError):  # some WSL drivers return a name that is not text
            if call := getattr(_library(), f"nvml{name}", None):
                return call(*arguments)
    return None


def _handle(device: Device) -> Any:
    return _call("DeviceGetHandleByUUID", device.pin) if device.pin.startswith(("GPU-", "MIG-")) else None


def _memory(handle: Any) -> Any:
    # The first version counts what the driver reserves, hundreds of MiB on a large card, as used.
    return _call("DeviceGetMemoryInfo", handle, _MEMORY_V2) or _call("DeviceGetMemoryInfo", handle)


def _board_metrics(board: Any) -> dict[str, Any]:
    power, limit = _call("DeviceGetPowerUsage", board), _call("DeviceGetEnforcedPowerLimit", board)
    mask = _call("DeviceGetCurrentClocksEventReasons DeviceGetCurrentClocksThrottleReasons", board)
    return {
        "power": None if power is None else power / 1000,
        "power_limit": None if limit is None else limit / 1000,
        "temperature": _call("DeviceGetTemperatureV DeviceGetTemperature", board, 0),
        "throttling": None if mask is None else [reason for bits, reason in _THROTTLING.items() if mask & bits],
    }


def _describe(index: int) -> Device:
    import pynvml

    gpu = Device(label=f"gpu {index}", pin="", name="unknown GPU", index=index)
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu = _identify(gpu, handle, pynvml.nvmlDeviceGetUUID(handle))
    except pynvml.NVMLError as error:
        return replace(gpu, problem=f"does not answer ({error})")
    mode = _call("DeviceGetComputeMode", handle)
    gpu = replace(
        gpu,
        capability=_call("DeviceGetCudaComputeCapability", handle),
        exclusive=mode in _EXCLUSIVE_MODES,
        problem="is in the prohibited compute mode" if mode == _PROHIBITED else None,
    )
    return _with_instances(gpu, handle)


def _identify(gpu: Device, handle: Any, uuid: str) -> Device:
    label = f"{gpu.label} {uuid[:12]}" if uuid.startswith("MIG-") else gpu.label
    name = _call("DeviceGetName", handle) or gpu.name
    return replace(gpu, label=label, pin=uuid, name=name, memory=getattr(_memory(handle), "total", None))


def _with_instances(gpu: Device, handle: Any) -> Device:
    current, _pending = _call("DeviceGetMigMode", handle) or (0, 0)
    slots = _call("DeviceGetMaxMigDeviceCount", handle) if current else None
    if slots is None:
        return gpu
    # Instances may sit in any of the slots, with gaps between them.
    handles = [_call("DeviceGetMigDeviceHandleByIndex", handle, slot) for slot in range(slots)]
    instances = tuple(
        _identify(gpu, each, uuid) for each in handles if each is not None and (uuid := _call("DeviceGetUUID", each))
    )
    if not instances:
        return replace(gpu, problem="is in MIG mode and has no instance")
    return replace(gpu, members=instances)
