"""Hold a cutter to one stretch of a file's parts."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

from shardrun.cutters.cutter import Cutter
from shardrun.errors import ItemError
from shardrun.inputs.split.splitter import Part
from shardrun.inputs.split.stretch import FileStretch

_MOST_CURSORS = 4


class Cursors:
    """Where a worker's earlier stretches of one file have ended. A later one goes on from there.

    Without them, a generator that cannot seek would read the file from its start for every piece.
    """

    def __init__(self) -> None:
        self._by_position: dict[int, Iterator[Part]] = {}
        self._lock = threading.Lock()

    def take(self, position: int, may_be_behind: bool) -> Iterator[Part] | None:
        with self._lock:
            best = max((at for at in self._by_position if at <= position), default=None)
            if best is None or not (may_be_behind or best == position):
                return None
            parts = self._by_position.pop(best)
        for _ in itertools.islice(parts, position - best):
            pass
        return parts

    def keep(self, position: int, parts: Iterator[Part]) -> None:
        with self._lock:
            self._by_position[position] = parts
            if len(self._by_position) > _MOST_CURSORS:
                del self._by_position[next(iter(self._by_position))]


class WithinStretch(Cutter):
    def __init__(self, cutter: Cutter, stretch: FileStretch, cursors: Cursors) -> None:
        self.name, self._cutter, self._stretch, self._cursors = cutter.name, cutter, stretch, cursors

    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        """`start` is the stretch's first part."""
        count, given = self._stretch.count, 0
        parts = self._cursors.take(start, not self._cutter.skips_cheaply) or self._cutter.cut(whole, name, start)
        for given, part in enumerate(itertools.islice(parts, count), 1):  # noqa: B007
            yield part
        if count is not None and (given < count or (self._stretch.is_last and next(parts, None))):
            raise ItemError(
                f"{name} gives other {self.name}s than were counted. `shardrun retry` has them counted again."
            )
        if not self._stretch.is_last:
            self._cursors.keep(start + given, parts)
