"""How many calls to keep in flight: enough to fill a server, and fewer while it refuses them. No clock, no I/O."""

import math

from shardrun.util.http import backoff

_SHORTEST_PAUSE = 0.05
_GROW_EVERY = 5.0


class ConcurrencyLimit:
    """`calls` starts at `first`, and stays within 1 and `most`.

    It grows while calls are not queued. If twice as many are in flight as the server runs at once, a new call waits
    about as long as one takes, so none is answered in under twice the quickest time. Each that is allows one more.

    A refusal lowers it to the number that the server did accept. From there it doubles in each round of answers, as
    far as three quarters of where the trouble began, and then grows by a tenth every few seconds.
    """

    def __init__(self, first: int, most: int) -> None:
        self.calls = self._safe = self._highest = min(first, most)
        self.paused_until = -math.inf
        self.unavailable_since: float | None = None
        """When the first refusal since the latest answer came."""
        self._most = most
        self._quickest = math.inf
        self._pauses = 0
        self._has_recovered = True
        self._lowered_at = self._grown_at = -math.inf

    def on_answer(self, now: float, began: float, beside: int) -> None:
        """`beside` is how many others were in flight when the call began."""
        self.on_reply()
        if began >= self._lowered_at:  # an earlier call says nothing of whether new ones are accepted
            self._has_recovered, self._pauses = True, 0
        self._quickest = min(self._quickest, seconds := now - began)
        if self.calls < self._safe:
            self.calls += 1
        elif self.calls < self._highest:
            if now - self._grown_at >= _GROW_EVERY:
                self.calls, self._grown_at = min(self._highest, self.calls + 1 + self.calls // 10), now
        elif beside >= 0.9 * (self.calls - 1) and seconds < 2 * self._quickest:
            self.calls = self._highest = min(self._most, self.calls + 1)

    def on_reply(self) -> None:
        """The server is there, whatever it has said of the item."""
        self.unavailable_since = None

    def on_refusal(self, now: float, others: int, retry_after: float | None) -> None:
        """`others` are still in flight."""
        if self.unavailable_since is None:
            self.unavailable_since = now
        if self._has_recovered:
            self._safe = max(1, 3 * min(self.calls, others + 1) // 4)
            self._lowered_at, self._has_recovered = now, False
        self.calls, self._grown_at = max(1, min(self.calls - 1, others)), now
        self._pauses += now >= self.paused_until
        pause = backoff(self._pauses) if retry_after is None else max(retry_after, _SHORTEST_PAUSE)
        self.paused_until = max(self.paused_until, now + pause)

    def on_timeout(self, now: float) -> None:
        """It may have waited in the server's queue. One fewer for each leaves as many as were answered in time."""
        self.calls = self._safe = max(1, self.calls - 1)
        self._grown_at = now
