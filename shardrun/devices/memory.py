"""How much of the machine's memory this job may take."""

from pathlib import Path

from shardrun.devices.cgroups import cgroup_folders, read_numbers


def allotted_memory(proc: Path = Path("/proc/self")) -> int:
    """Return the least of what is available now and the cgroup limits, which is how schedulers enforce a request."""
    import psutil

    folders = cgroup_folders("memory", proc)
    limits = (read_numbers(folder, name) for folder in folders for name in ("memory.max", "memory.limit_in_bytes"))
    return min([psutil.virtual_memory().available, *(found[0] for found in limits if found)])
