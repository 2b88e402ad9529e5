"""A rate, from a running count."""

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

    def of_late(self) -> float:
        """Items a second of late. Items finish in steps, so the time since the last counts only once it is overdue."""
        if len(self._marks) < 2:
            return 0.0
        (start, before), (last, now) = self._marks[0], self._marks[-1]
        usual_gap = (last - start) / (len(self._marks) - 1)
        return (now - before) / max(last - start, time.monotonic() - 2 * usual_gap - start, 1e-3)

    def overall(self, workers: int) -> float:
        """Items a second over the run, without the start-up, nor the first item if there were plenty more."""
        if self.began is None or self._first is None:
            return 0.0
        last, count = self._marks[-1]
        start, before = self._first if count >= 8 * workers and last > self._first[0] else (self.began, 0)
        return (count - before) / max(last - start, 1e-3)
