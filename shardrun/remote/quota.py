"""What one worker may still send, by its share of `--rate` and its allowance of `--budget`. It has no clock or I/O."""

import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from shardrun.summary import IN_TOKENS, Price, Tokens

_PACE = 0.98
"""Requests arrive a little unevenly, and the server must never see more than the rate."""
_CATCH_UP = 0.15
"""The token bucket holds this many seconds of requests, beside one, so that a late turn is not lost."""
_FIRST_ALONE_FOR = 10.0


@dataclass(slots=True)
class Bill:
    """The tokens of one request. The budget takes its worst case for any that stay unknown."""

    prompt: int | None = None
    completion: int | None = None


Metering = Callable[[Callable[[], Tokens]], AbstractAsyncContextManager[Bill]]
metering: ContextVar[Metering] = ContextVar("metering", default=lambda worst_case: nullcontext(Bill()))
"""Each request to an engine is made inside this, which waits until it may be sent. It is given the worst case."""


class Quota:
    """A call *prepays* as it starts: a token of the bucket, and as much as the latest request had to reserve.

    So calls wait at the gate, and a request seldom has to wait inside its call.
    """

    def __init__(self, has_rate: bool = False, has_budget: bool = False, price: Price | None = None) -> None:
        self.per_second = 0.0 if has_rate else math.inf
        self.granted = 0.0 if has_budget else math.inf
        """All that this worker has been allowed, less what it has given back."""
        self.price = price or IN_TOKENS
        self.used = Tokens()
        self.excess = Tokens()
        """The most by which a request has passed its worst case, as when an engine adds a long prompt of its own."""
        self.usual = 0.0
        self.waiting: dict[object, float] = {}
        """The requests that wait inside their calls, each with the amount that it needs."""
        self._reserved: dict[object, float] = {}
        self._total = 0.0
        self._tokens, self._filled_at = 1.0, math.inf
        self._alone_until = math.inf if has_budget else -math.inf

    @property
    def allowance(self) -> float:
        return self.granted - self.used.cost(self.price)

    @property
    def reserved(self) -> float:
        return self._total

    def set_rate(self, per_second: float, is_alone: bool) -> None:
        """One that joins others starts with an empty bucket, since they have used the time so far."""
        if not (self.per_second or is_alone):
            self._tokens = 0.0
        self.per_second = per_second

    def lacks(self, now: float) -> Literal["rate", "budget", ""]:
        """Say what keeps another call from starting, if anything does.

        The first request goes alone, to show what the engine adds. A call that would be alone always starts, since
        only its own request tells whether the budget is used up.
        """
        if not self._has_a_token(now):
            return "rate"
        is_short = now < self._alone_until or self._total + self.usual > self.allowance
        return "budget" if self.waiting or (self._reserved and is_short) else ""

    def prepay(self, call: object) -> None:
        self._tokens -= 1
        self._hold(call, min(self.usual, self.allowance - self._total))

    def refund(self, holder: object) -> bool:
        """Free what a call has prepaid, or a request has reserved. Return whether there was anything."""
        if (amount := self._reserved.pop(holder, None)) is None:
            return False
        self._total = self._total - amount if self._reserved else 0.0
        return True

    def reserve(self, request: object, worst: Tokens, has_token: bool, now: float) -> bool:
        """Reserve a request's worst case, or else note that it waits."""
        self.waiting[request] = self.usual = amount = worst.plus(self.excess).cost(self.price)
        if self._total + amount > self.allowance or not (has_token or self._has_a_token(now)):
            return False
        del self.waiting[request]
        self._tokens -= not has_token
        self._alone_until = min(self._alone_until, now + _FIRST_ALONE_FOR)
        self._hold(request, amount)
        return True

    def settle(self, request: object, worst: Tokens, bill: Bill) -> None:
        """Charge for a request that has ended. One that never got its turn is free."""
        self.waiting.pop(request, None)
        if not self.refund(request):
            return
        bound = worst.plus(self.excess)
        prompt = bound.prompt if bill.prompt is None else bill.prompt
        completion = bound.completion if bill.completion is None else bill.completion
        self.used = self.used.plus(Tokens(prompt, completion))
        self.excess = Tokens(*map(max, self.excess, (prompt - worst.prompt, completion - worst.completion)))
        if bill.prompt:
            self._alone_until = -math.inf

    def _hold(self, holder: object, amount: float) -> None:
        self._reserved[holder] = amount = max(0.0, amount)
        self._total += amount

    def _has_a_token(self, now: float) -> bool:
        if self.per_second == math.inf:
            return True
        gained = _PACE * self.per_second * max(0.0, now - self._filled_at)
        self._tokens, self._filled_at = min(1 + _CATCH_UP * self.per_second, self._tokens + gained), now
        return self.per_second > 0 and self._tokens >= 1
