"""A gate's limit on the calls in flight, found by AIMD: it grows with answers, and falls with refusals."""

import math

_GROW_EVERY = 5.0


class ConcurrencyLimit:
    """`calls` starts at `first`, and stays within `least` and `most`.

    It grows while calls are not queued. If twice as many are in flight as the server runs at once, a new call waits
    about as long as one takes, so none is answered in under twice the quickest time. Each that is allows one more.

    A refusal lowers it to the number that the server did accept. From there it doubles in each round of answers, as
    far as three quarters of where the trouble began, and then grows by a tenth every few seconds.
    """

    def __init__(self, first: int, most: int, least: int = 1) -> None:
        self.calls = self._safe = self._highest = min(first, most)
        self.has_recovered = True
        """Whether the server has answered a call that began after its refusals did."""
        self._least, self._most = least, most
        self._quickest = math.inf
        self._lowered_at = self._grown_at = -math.inf

    def on_answer(self, now: float, began: float, beside: int) -> None:
        """`beside` is how many others were in flight when the call began."""
        self.has_recovered |= began >= self._lowered_at
        self._quickest = min(self._quickest, seconds := now - began)
        if self.calls < self._safe:
            self.calls += 1
        elif self.calls < self._highest:
            if now - self._grown_at >= _GROW_EVERY:
                self.calls, self._grown_at = min(self._highest, self.calls + 1 + self.calls // 10), now
        elif beside >= 0.9 * (self.calls - 1) and seconds < 2 * self._quickest:
            self.calls = self._highest = min(self._most, self.calls + 1)

    def on_refusal(self, now: float, others: int) -> None:
        """`others` is how many calls are still in flight."""
        if self.has_recovered:
            self._safe = max(1, 3 * min(self.calls, others + 1) // 4)
            self._lowered_at, self.has_recovered = now, False
        self.calls, self._grown_at = max(self._least, min(self.calls - 1, others)), now

    def on_timeout(self, now: float) -> None:
        """The call may have waited in the server's queue. One fewer for each leaves those that are answered in time."""
        self.calls = self._safe = max(self._least, self.calls - 1)
        self._grown_at = now
