"""Space requests evenly, at a rate that may change. There is no clock here."""

import math

_PACE, _BURST = 0.96, 0.02
"""These add up to less than the whole rate, so no window of the server's sees more than that."""
_LONGEST_BURST = 0.15


class TokenBucket:
    def __init__(self, window: float | None = None) -> None:
        """`window` is the seconds in which the rate was stated. Without one, there is no limit."""
        self.per_second = 0.0 if window else math.inf
        self.taken = self.spilled = 0.0
        """How many tokens were used, and how many were not."""
        self._burst = min(_LONGEST_BURST, _BURST * (window or 0))
        self._tokens, self._filled_at = 1.0, math.inf

    def set_rate(self, per_second: float, is_alone: bool) -> None:
        """One that joins others starts with an empty bucket, since they have used the time so far."""
        if not (self.per_second or is_alone):
            self._tokens = 0.0
        self.per_second = per_second

    def wait(self, now: float) -> float:
        """Return the seconds until there is a token."""
        if self.per_second == math.inf:
            return 0.0
        tokens = self._tokens + _PACE * self.per_second * max(0.0, now - self._filled_at)
        self._tokens, self._filled_at = min(1 + self._burst * self.per_second, tokens), now
        self.spilled += tokens - self._tokens
        return max(0.0, 1 - self._tokens) / (_PACE * self.per_second) if self.per_second else math.inf

    def take(self) -> None:
        self._tokens -= 1
        self.taken += 1
