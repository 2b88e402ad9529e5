"""Try faster ways to run a model on this worker's device. Each is kept only if it matches the plain path's outputs.

A caller may also require a speed-up. CUDA graphs and resizing on the GPU are kept whatever their timing.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from shardrun.models import faults
from shardrun.models.network import Array, Network, Reduce, Sample
from shardrun.models.vision.samples import ImageReader
from shardrun.util.logs import log

_MIN_SPEEDUP = 1.03
_ROUNDS, _ENOUGH_SECONDS = 5, 0.15

Answer = Mapping[str, Array]


class RejectedError(Exception):
    """A fast path gives other answers than the plain path, or misses the speed-up that is required."""


@dataclass(frozen=True)
class Trial:
    """Makes the synthetic images that fast paths are tried on, at the one size that the model will see."""

    images: ImageReader
    size: tuple[int, int]
    threads: int
    reduce: Reduce | None
    """What the task does to every batch's outputs, if that is always the same."""

    def examples(self, count: int) -> list[Sample]:
        return [self.images.example(self.size, seed) for seed in range(count)]


@contextmanager
def optional(name: str) -> Iterator[None]:
    """Give up on a fast path if this block raises, and log why. Only an error that has broken CUDA is passed on."""
    try:
        yield
    except Exception as error:
        if faults.is_sticky_cuda_error(cause := faults.true_cause(error)):
            raise cause from None
        log.debug("Not using %s: %s.", name, faults.first_line(error).rstrip("."))


def try_fast_path(network: Network, name: str, attempt: Callable[[], float]) -> None:
    """Try to take a fast path. `attempt` returns the speed-up, or raises and leaves the plain path in place."""
    with optional(name):
        log.debug("Using %s: %.2f times as fast as the plain path.", name, attempt())
        network.fast_paths.append(name)


def speedup(
    fast: Callable[[], Answer],
    plain: Callable[[], Answer],
    agree: Callable[[Answer, Answer], bool],
    least: float = _MIN_SPEEDUP,
) -> float:
    """Return how many times faster `fast` is, or raise `RejectedError`. Each must wait for its device."""
    if not agree(fast(), plain()):  # which also warms both up
        raise RejectedError("its answers differ from the plain path's")
    if (gain := _timed_gain(fast, plain)) < least:
        raise RejectedError(f"it is {gain:.2f} times as fast as the plain path")
    return gain


def _timed_gain(*paths: Callable[[], Answer]) -> float:
    """Alternate the two and compare their best times, since other workers are loading at the same moment."""
    best, started = [math.inf, math.inf], time.perf_counter()
    for turn in range(_ROUNDS):
        for at, path in enumerate(paths):
            began = time.perf_counter()
            path()
            best[at] = min(best[at], time.perf_counter() - began)
        is_clear = turn > 0 or not 2 / 3 < best[1] / best[0] < 1.2
        if is_clear and time.perf_counter() - started > _ENOUGH_SECONDS:
            break
    return best[1] / best[0]


def close(ours: Answer, theirs: Answer, tolerance: float = 1e-3) -> bool:
    """Whether two answers differ by at most this fraction of each array's largest value. Integers must be equal."""

    def is_close(one: Array, other: Array) -> bool:
        if one.shape != other.shape or not other.size or other.dtype.kind != "f":
            return bool(other.size) and np.array_equal(one, other)
        with np.errstate(invalid="ignore"):
            return bool(
                abs(np.subtract(one, other, dtype=np.float32)).max() <= tolerance * float(abs(other).max()) < math.inf
            )

    return ours.keys() == theirs.keys() and all(is_close(ours[name], theirs[name]) for name in theirs)
