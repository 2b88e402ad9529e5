"""How many CPUs this process was given, which is often far fewer than the machine has."""

import math
import os
from pathlib import Path

from shardrun.devices.cgroups import cgroup_folders, read_numbers
from shardrun.devices.device import Grant


def allotted_cpus(grant: Grant) -> int:
    """Return the least of the affinity mask, the cgroup quotas and the scheduler's count."""
    affinity = getattr(os, "sched_getaffinity", None)  # macOS has none
    limits = [len(affinity(0)) if affinity else os.cpu_count(), cgroup_cpus(), grant.cpus]
    return min((limit for limit in limits if limit), default=1)


def cgroup_cpus(proc: Path = Path("/proc/self")) -> int | None:
    """Return the tightest quota on the process's cgroup and its ancestors, in CPUs rounded up."""
    quotas = [_quota(folder) for folder in cgroup_folders("cpu", proc)]
    return min((math.ceil(quota) for quota in quotas if quota), default=None)


def _quota(folder: Path) -> float | None:
    match read_numbers(folder, "cpu.max") or read_numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        case [quota, period] if quota > 0 and period > 0:
            return quota / period
    return None
