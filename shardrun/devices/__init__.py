"""Find, choose and reserve GPUs, and count CPUs. Nothing here imports a runtime or starts CUDA."""

from shardrun.devices.choose import Busy, Choice, choose_devices
from shardrun.devices.device import CPU, Device, Grant
from shardrun.devices.limits import allotted_cpus
from shardrun.devices.nvml import Machine, sample, survey
from shardrun.devices.request import GpuRequest, parse_gpus

__all__ = [
    "CPU",
    "Busy",
    "Choice",
    "Device",
    "GpuRequest",
    "Grant",
    "Machine",
    "allotted_cpus",
    "choose_devices",
    "parse_gpus",
    "sample",
    "survey",
]
