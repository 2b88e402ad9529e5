"""How many CPUs this process was given, which is often far fewer than the machine has."""

import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from shardrun.devices.device import Grant


def allotted_cpus(grant: Grant) -> int:
    """Return the least of the affinity mask, the cgroup quotas and the scheduler's count."""
    affinity = getattr(os, "sched_getaffinity", None)  # macOS has none
    limits = [len(affinity(0)) if affinity else os.cpu_count(), cgroup_cpus(), grant.cpus]
    return min((limit for limit in limits if limit), default=1)


def cgroup_cpus(proc: Path = Path("/proc/self")) -> int | None:
    """Return the tightest quota on the process's cgroup and its ancestors, in CPUs rounded up."""
    try:
        quotas = [_quota(folder) for folder in _cgroup_folders(proc)]
    except (OSError, ValueError):  # no /proc, or a sandbox's imitation of it
        return None
    return min((math.ceil(quota) for quota in quotas if quota), default=None)


def _cgroup_folders(proc: Path) -> Iterator[Path]:
    groups = {}
    for line in _lines(proc / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _lines(proc / "mountinfo"):
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if kind in groups and (kind == "cgroup2" or "cpu" in options):
            root, point = mount.split(" ")[3:5]
            # A container mounts its own group as the top, while /proc may give the path from the host's.
            below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
            yield from (Path(point, each) for each in (below, *below.parents))


def _lines(path: Path) -> list[str]:
    return os.fsdecode(path.read_bytes()).splitlines()


def _quota(folder: Path) -> float | None:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
        except (OSError, ValueError):  # the other version's files, or "max"
            continue
        if quota > 0 and period > 0:
            return quota / period
    return None
