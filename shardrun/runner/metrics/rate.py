"""Work out the recent and the overall rate from a running count."""

import time
from collections import deque

_WINDOW = 60.0


class Rate:
    def __init__(self) -> None:
        self.began: float | None = None
        self._marks: deque[tuple[float, int]] = deque()
        self._first: tuple[float, int] | None = None

    def count(self, settled: int) -> None:
        """Call with the running count, from the moment that the first item is handed out."""
        now = time.monotonic()
        if self._marks and settled == self._marks[-1][1]:
            return
        self.began = self.began or now
        if settled and self._first is None:
            self._first = (now, settled)
        if len(self._marks) > 2 and now - self._marks[-2][0] < 0.25:
            self._marks.pop()
        self._marks.append((now, settled))
        while len(self._marks) > 8 and now - self._marks[1][0] > _WINDOW:
            self._marks.popleft()

    def recent(self) -> float:
        """Return the last minute's rate. The time since the latest item counts only once the next is overdue."""
        if len(self._marks) < 2:
            return 0.0
        (start, before), (last, now) = self._marks[0], self._marks[-1]
        usual_gap = (last - start) / (len(self._marks) - 1)
        return (now - before) / max(last - start, time.monotonic() - 2 * usual_gap - start, 1e-3)

    def overall(self, workers: float) -> float:
        """Return the rate since the start-up. The first item, which is often slow, is left out if many followed."""
        if self.began is None or self._first is None:
            return 0.0
        last, count = self._marks[-1]
        start, before = self._first if count >= 8 * workers and last > self._first[0] else (self.began, 0)
        return (count - before) / max(last - start, 1e-3)
