"""All queries to NVML, NVIDIA's management library. It ignores CUDA_VISIBLE_DEVICES and opens no CUDA context."""

import functools
from dataclasses import dataclass, replace
from typing import Any

from shardrun.devices.device import Device

_PROHIBITED, _EXCLUSIVE_MODES = 2, (1, 3)
_MEMORY_V2 = 0x02000028
# Bits of the clock event mask. The others (idle, clocks set by the administrator) are not a slowdown.
_THROTTLING = {0x04: "power cap", 0x08: "hardware slowdown", 0x20 | 0x40: "temperature", 0x80: "power brake"}


@dataclass(frozen=True)
class Gpu:
    """A GPU, or a MIG instance of one."""

    index: int
    """The number that nvidia-smi shows; an instance has its GPU's."""
    uuid: str = ""
    name: str = "unknown GPU"
    memory: int | None = None
    capability: tuple[int, int] | None = None
    exclusive: bool = False
    problem: str | None = None
    """Why nothing can run on it, as a phrase that follows its label."""
    instances: tuple["Gpu", ...] = ()
    is_numbered: bool = False
    """CUDA, counting by bus, gives it its `index` too. Not so beside MIG instances, or a GPU that CUDA may skip."""

    @property
    def label(self) -> str:
        return f"gpu {self.index} {self.uuid[:12]}" if self.uuid.startswith("MIG-") else f"gpu {self.index}"

    @property
    def units(self) -> tuple["Gpu", ...]:
        """The parts that a process can be pinned to."""
        return self.instances or (self,)

    @property
    def device(self) -> Device:
        number = str(self.index) if self.is_numbered else None
        return Device(self.label, self.uuid, self.name, self.memory, self.exclusive, number)


@dataclass(frozen=True)
class Machine:
    gpus: tuple[Gpu, ...] = ()
    driver: str | None = None
    cuda: tuple[int, int] | None = None
    """The newest CUDA that the driver supports."""
    problem: str | None = None
    """Why NVML could not be asked."""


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
    is_numbered = not any(gpu.instances or gpu.problem for gpu in gpus)
    return Machine(
        gpus=tuple(replace(gpu, is_numbered=is_numbered) for gpu in gpus),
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


def _call(function: str, *arguments: Any) -> Any:
    """Call nvml<function>, or return None if this GPU, driver or release of nvidia-ml-py has no answer."""
    import pynvml

    try:
        call = getattr(_library(), f"nvml{function}", None)
        return call(*arguments) if call else None
    except (pynvml.NVMLError, UnicodeDecodeError):  # some WSL drivers return a name that is not text
        return None


def _handle(device: Device) -> Any:
    return _call("DeviceGetHandleByUUID", device.pin) if device.pin.startswith(("GPU-", "MIG-")) else None


def _memory(handle: Any) -> Any:
    # The first version counts what the driver reserves, hundreds of MiB on a large card, as used.
    return _call("DeviceGetMemoryInfo", handle, _MEMORY_V2) or _call("DeviceGetMemoryInfo", handle)


def _board_metrics(board: Any) -> dict[str, Any]:
    power, limit = _call("DeviceGetPowerUsage", board), _call("DeviceGetEnforcedPowerLimit", board)
    mask = _first(("DeviceGetCurrentClocksEventReasons", "DeviceGetCurrentClocksThrottleReasons"), board)
    return {
        "power": None if power is None else power / 1000,
        "power_limit": None if limit is None else limit / 1000,
        "temperature": _first(("DeviceGetTemperatureV", "DeviceGetTemperature"), board, 0),
        "throttling": None if mask is None else [reason for bits, reason in _THROTTLING.items() if mask & bits],
    }


def _first(functions: tuple[str, ...], *arguments: Any) -> Any:
    """Try each name that a function has had: old drivers lack the new one, and the old one is deprecated."""
    answers = (_call(function, *arguments) for function in functions)
    return next((answer for answer in answers if answer is not None), None)


def _describe(index: int) -> Gpu:
    import pynvml

    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = pynvml.nvmlDeviceGetUUID(handle)
    except pynvml.NVMLError as error:
        return Gpu(index, problem=f"does not answer ({error})")
    mode = _call("DeviceGetComputeMode", handle)
    gpu = Gpu(
        index,
        capability=_call("DeviceGetCudaComputeCapability", handle),
        exclusive=mode in _EXCLUSIVE_MODES,
        problem="is in the prohibited compute mode" if mode == _PROHIBITED else None,
    )
    return _with_instances(_identify(gpu, handle, uuid), handle)


def _identify(gpu: Gpu, handle: Any, uuid: str) -> Gpu:
    name = _call("DeviceGetName", handle) or gpu.name
    return replace(gpu, uuid=uuid, name=name, memory=getattr(_memory(handle), "total", None))


def _with_instances(gpu: Gpu, handle: Any) -> Gpu:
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
    return replace(gpu, instances=instances)
