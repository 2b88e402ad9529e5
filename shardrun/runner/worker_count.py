"""How many workers a built-in model gets on a device when the user has not said.

One process cannot feed a fast GPU, since its threads share the GIL. On a CPU, a process for each core is quicker than
threads that wait for each other at every layer. What a worker takes of memory is known only once it has loaded the
model, so each device starts with one.
"""

from typing import NamedTuple

from shardrun.util.humanize import counted

_CORES_PER_WORKER = 2
"""A process that decodes photos keeps fewer than three cores busy, however many threads it has."""
_MOST_WORKERS, _MOST_ON_A_CPU = 8, 32
_LEAST_FOOTPRINT = 2**30
_ROOM_FOR_BATCHES = 2**30


class Footprint(NamedTuple):
    """In bytes: what one worker took by loading the model, and what there was for all of this GPU's workers."""

    taken: int
    free: int


def workers_for_cores(cores: int) -> int:
    return min(max(1, cores // _CORES_PER_WORKER), _MOST_WORKERS)


def count_workers(cores: int, gpu: Footprint | None, host: Footprint) -> tuple[int, str]:
    """Return the number, and the reason for it. `gpu` is None where the driver does not report memory."""
    limits = {
        f"it has {counted(cores, 'core')} to feed it": workers_for_cores(cores),
        "its memory is not reported": _MOST_WORKERS if gpu else 1,
        # As much again as the model takes is left for its batches.
        "its memory holds no more": gpu.free // (2 * max(gpu.taken, _LEAST_FOOTPRINT)) if gpu else _MOST_WORKERS,
        "the machine's memory holds no more": host.free // (host.taken + _ROOM_FOR_BATCHES),
    }
    return _tightest(limits)


def count_cpu_workers(cores: int, host: Footprint, unclaimed: int) -> tuple[int, str]:
    return _tightest(
        {
            f"it has {counted(cores, 'core')}": -(-cores // -(-cores // _MOST_ON_A_CPU)),
            "there is no work for more": 1 + unclaimed,
            # Beside the batches, there may be a copy in half precision, and weights laid out for oneDNN.
            "the machine's memory holds no more": host.free // (2 * host.taken + _ROOM_FOR_BATCHES // 2),
        }
    )


def _tightest(limits: dict[str, int]) -> tuple[int, str]:
    reason = min(limits, key=lambda each: max(1, limits[each]))
    return max(1, limits[reason]), reason
