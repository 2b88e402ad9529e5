"""Find the batch size: grow while items per second improve, and stay under what has proved too large."""

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from shardrun.formats.encode import SCALAR_TYPES
from shardrun.util.nbytes import bytes_in

LARGEST = 512
_HOST_BYTES = 512 * 2**20
_GAIN_PER_DOUBLING = 0.04
_FIRST_REST, _LONGEST_REST = 5.0, 600.0
_SHAPES_KEPT = 1000


def shape_of(value: Any) -> Hashable:
    """Return what must be equal for two loaded items to share a batch."""
    if isinstance(value, PurePath) or (type(value) is dict and SCALAR_TYPES.issuperset(map(type, value.values()))):
        return None
    if (shape := getattr(value, "shape", None)) is not None:
        return tuple(shape) if isinstance(shape, tuple | list) else repr(shape)
    if isinstance(value, tuple | list) or hasattr(value, "keys"):
        parts = value.values() if hasattr(value, "values") else value if isinstance(value, tuple | list) else ()
        return tuple(shape for shape in map(shape_of, parts) if shape is not None) or None
    return None


class Search:
    """The batch size for one shape of input.

    `size` is either the best so far, or a larger one on trial. After a trial is lost the search rests, twice as long
    each time, and then tries again: a neighbour on the GPU may have left.
    """

    def __init__(
        self, most: int, measure: bool, longest: float, clock: Callable[[], float], first: int = 1, sure: int = 1
    ) -> None:
        self.size = self._best = min(first, most) if measure else most
        self._most, self._sure = most, sure
        self._measure = measure
        self._longest = longest
        self._clock = clock
        self._rate = 0.0
        self._too_large: int | None = None
        self._largest_passed = 0
        self._has_just_failed = False
        self._times: list[float] = []
        self._resting_until: float | None = None
        self._rest = _FIRST_REST

    def ran(self, count: int, seconds: float) -> None:
        if count != self.size or self._most == 1:
            return
        if self._too_large and count >= self._too_large:
            self._too_large, self._resting_until, self._rest = None, None, _FIRST_REST
        self._largest_passed, self._has_just_failed = max(self._largest_passed, count), False
        self._times.append(seconds)
        # The quickest of a few: the first batch of a new size often pays for warming up.
        if self._measure and len(self._times) < (3 if seconds < 0.2 else 2 if seconds < 10 else 1):
            return
        seconds, self._times = max(min(self._times), 1e-9), []
        needed = self._rate * (1 + _GAIN_PER_DOUBLING * math.log2(self.size / self._best))
        if self.size > max(self._best, self._sure) and self._measure and self.size / seconds < needed:
            self._settle()
            return
        self._best, self._rate = self.size, self.size / seconds
        if self._resting_until is not None and self._clock() < self._resting_until:
            return
        if self._resting_until is not None and self._too_large:
            self._settle()
            self.size = self._too_large  # one batch tells whether the limit still holds
        else:
            self._resting_until = None
            self._try_larger(seconds)

    def failed(self, count: int) -> None:
        """A batch raised, and it is not known yet whether its size was the cause. That ends a trial."""
        if self._best < count <= self.size:
            self._times = []
            self._settle()

    def failed_only_together(self, count: int) -> None:
        """At a size that has worked, that is taken for a passing fault, unless it happens twice in a row."""
        if count > self._largest_passed or self._has_just_failed:
            self.too_large(count)
        self._has_just_failed = True

    def too_large(self, count: int) -> None:
        if self._too_large is None or count < self._too_large:
            self._too_large, self._resting_until = count, None
        if count <= self._best:
            self._best, self._rate = max(1, count // 2), 0.0
        self.size, self._times = self._best, []

    def _try_larger(self, seconds: float) -> None:
        larger = min(2 * self._best, self._most)
        if self._too_large:
            larger = min(larger, (self._best + self._too_large) // 2)
        worthwhile = larger > self._best and (larger == self._most or larger - self._best >= self._best / 8)
        if worthwhile and not (self._measure and 2 * seconds > self._longest):
            self.size = larger
        else:
            self._settle()

    def _settle(self) -> None:
        self.size = self._best
        self._resting_until = self._clock() + self._rest
        self._rest = min(2 * self._rest, _LONGEST_REST)


@dataclass(eq=False)
class FailedBatch:
    """A batch whose items are running alone. If they all pass, its size was at fault: some kernels count to 2^31."""

    search: Search
    size: int
    passed: int = 0

    def count_a_pass(self) -> None:
        self.passed += 1
        if self.passed == self.size:
            self.search.failed_only_together(self.size)


class Sizes:
    """A search for each shape. With a fixed batch size it starts there, and only a batch that is too large moves it."""

    def __init__(
        self,
        fixed: int | None,
        timeout: float | None,
        clock: Callable[[], float] = time.monotonic,
        first: int = 1,
        sure: int = 1,
    ) -> None:
        """`first` is where a search starts, unless there is a timeout that a batch of that size might pass."""
        self._first = 1 if timeout else min(first, LARGEST)
        self.latest = Search(fixed or self._first, False, math.inf, clock)
        self._fixed, self._sure = fixed, sure
        self._longest = timeout / 4 if timeout else math.inf
        self._clock = clock
        self._searches: dict[Hashable, Search] = {}

    def of(self, shape: Hashable, example: Any = None) -> Search:
        if (search := self._searches.get(shape)) is None:
            if len(self._searches) >= _SHAPES_KEPT:
                del self._searches[next(iter(self._searches))]
            most = self._fixed or max(1, min(LARGEST, _HOST_BYTES // max(1, bytes_in(example))))
            search = self._searches[shape] = Search(
                most, self._fixed is None, self._longest, self._clock, self._first, self._sure
            )
        return search
