"""The CPUs and memory that this process was given, often far less than the machine has. It reads cgroups v1 and v2."""

import contextlib
import math
import os
import resource
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from shardrun.devices.device import Grant


def allotted_cpus(grant: Grant) -> int:
    """Return the least of the affinity mask, the cgroup quotas and the scheduler's count."""
    affinity = getattr(os, "sched_getaffinity", None)  # macOS has none
    limits = [len(affinity(0)) if affinity else os.cpu_count(), cgroup_cpus(), grant.cpus]
    return min((limit for limit in limits if limit), default=1)


def user_sets_threads() -> bool:
    """Whether OMP_NUM_THREADS is the user's own. OpenPBS gives every job one, equal to its NCPUS."""
    threads = os.environ.get("OMP_NUM_THREADS")
    return threads is not None and not ("PBS_JOBID" in os.environ and threads == os.environ.get("NCPUS"))


def cgroup_cpus(proc: Path = Path("/proc/self")) -> int | None:
    """Return the tightest quota on the process's cgroup and its ancestors, in CPUs rounded up."""
    quotas = [_quota(folder) for folder in _cgroup_folders("cpu", proc)]
    return min((math.ceil(quota) for quota in quotas if quota), default=None)


def _quota(folder: Path) -> float | None:
    match _read_numbers(folder, "cpu.max") or _read_numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us"):
        case [quota, period] if quota > 0 and period > 0:
            return quota / period
    return None


def allotted_memory(proc: Path = Path("/proc/self")) -> int:
    """Return the least of what is available now and the limits by which schedulers enforce a request."""
    import psutil

    folders = _cgroup_folders("memory", proc)
    limits = (_read_numbers(folder, name) for folder in folders for name in ("memory.max", "memory.limit_in_bytes"))
    available = psutil.virtual_memory().available
    return min([available, data_limit() or available, *(found[0] for found in limits if found)])


def data_limit() -> int | None:
    """Return RLIMIT_DATA. It binds each process by itself, but Torque sets it to what the whole job may use."""
    limit, _ = resource.getrlimit(resource.RLIMIT_DATA)
    return None if limit == resource.RLIM_INFINITY else limit


def _read_numbers(folder: Path, *names: str) -> list[int]:
    """Return the numbers in these files, or none if a file belongs to the other cgroup version, or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    except (OSError, ValueError):
        return []


def _cgroup_folders(controller: str, proc: Path) -> Iterator[Path]:
    """Yield the folders of the process's cgroup for "cpu" or "memory", and of its ancestors."""
    with contextlib.suppress(OSError, ValueError):  # no /proc, or a sandbox's imitation of it
        groups = {}
        for line in os.fsdecode((proc / "cgroup").read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
        for line in os.fsdecode((proc / "mountinfo").read_bytes()).splitlines():
            mount, _, filesystem = line.partition(" - ")
            kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
            if kind in groups and (kind == "cgroup2" or controller in options):
                root, point = mount.split(" ")[3:5]
                # A container mounts its own group as the top, while /proc may give the path from the host's.
                below = groups[kind].relative_to(root) if groups[kind].is_relative_to(root) else PurePosixPath()
                yield from (Path(point, each) for each in (below, *below.parents))
