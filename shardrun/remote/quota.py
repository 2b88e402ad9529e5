"""What one worker may still send, by its share of `--rate` and its allowance of `--budget`. It has no clock or I/O."""

import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal

from shardrun.remote.token_bucket import TokenBucket
from shardrun.summary import IN_TOKENS, Price, Tokens

_MOST_PASSED = 8
"""So many requests that are too large for the rest of the budget may wait while smaller ones go by."""


@dataclass(slots=True)
class Bill:
    """The tokens of one request. The budget takes its worst case for any that stay unknown."""

    prompt: int | None = None
    completion: int | None = None
    is_answered: bool = False


Metering = Callable[[Callable[[], Tokens]], AbstractAsyncContextManager[Bill]]
metering: ContextVar[Metering] = ContextVar("metering", default=lambda worst_case: nullcontext(Bill()))
"""Each request to an engine is made inside this, which waits until it may be sent. It is given the worst case."""


class Quota:
    """A call *prepays* as it starts: a token of the bucket, and as much as the latest request had to reserve.

    So calls wait at the gate, and a request seldom has to wait inside its call.
    """

    def __init__(self, bucket: TokenBucket, has_budget: bool = False, price: Price | None = None) -> None:
        self.bucket = bucket
        self.granted = 0.0 if has_budget else math.inf
        """All that this worker has been allowed, less what it has given back."""
        self.unspent = math.inf
        """What the job has left, as far as is known."""
        self.price = price or IN_TOKENS
        self.used = Tokens()
        self.margin = Tokens()
        """Twice the most by which a request has passed its worst case, as when an engine adds a prompt of its own."""
        self.reserved = self.usual = self.forfeited = 0.0
        self.waiting: dict[object, float] = {}
        """The requests that wait inside their calls, each with the amount that it needs."""
        self._held: dict[object, float] = {}
        self._is_first = has_budget

    @property
    def allowance(self) -> float:
        return self.granted - self.used.cost(self.price)

    @property
    def next_amount(self) -> float | None:
        """The least that a waiting request needs, unless none could ever get that."""
        return min((amount for amount in self.waiting.values() if amount <= self.unspent), default=None)

    def lacks(self, now: float) -> Literal["rate", "budget", "answer", ""]:
        """Say what keeps another call from starting, if anything does.

        The first request goes alone, since its answer shows what the engine adds. A call that would be alone always
        starts, since only its own request tells whether the budget is used up.
        """
        if self.bucket.wait(now):
            return "rate"
        if self._is_first and self._held:
            return "answer"
        is_short = bool(self._held) and self.reserved + self.usual > self.allowance
        return "budget" if is_short or self.next_amount is not None or len(self.waiting) >= _MOST_PASSED else ""

    def prepay(self, call: object) -> None:
        self.bucket.take()
        self._hold(call, min(self.usual, self.allowance - self.reserved))

    def refund(self, holder: object) -> bool:
        """Free what a call has prepaid, or a request has reserved. Return whether there was anything."""
        if (amount := self._held.pop(holder, None)) is None:
            return False
        self.reserved = self.reserved - amount if self._held else 0.0
        return True

    def reserve(self, request: object, worst: Tokens, has_token: bool, now: float) -> bool:
        """Reserve a request's worst case, or else note that it waits."""
        self.waiting[request] = amount = worst.plus(self.margin).cost(self.price)
        if self.reserved + amount > self.allowance or (not has_token and self.bucket.wait(now)):
            return False
        self.usual = self.waiting.pop(request)
        if not has_token:
            self.bucket.take()
        self._hold(request, amount)
        return True

    def settle(self, request: object, worst: Tokens, bill: Bill) -> None:
        """Charge for a request that has ended. One that never got its turn is free."""
        self.waiting.pop(request, None)
        if not self.refund(request):
            return
        counts, bound = (bill.prompt, bill.completion), worst.plus(self.margin)
        known = Tokens(*(count or 0 for count in counts))
        unknown = Tokens(*(most if count is None else 0 for count, most in zip(counts, bound, strict=True)))
        self.used, self.forfeited = self.used.plus(known).plus(unknown), self.forfeited + unknown.cost(self.price)
        self.margin = self.margin.at_least(Tokens(*(2 * excess for excess in known.minus(worst))))
        self._is_first &= not bill.is_answered or bill.prompt == 0

    def _hold(self, holder: object, amount: float) -> None:
        self._held[holder] = amount = max(0.0, amount)
        self.reserved += amount
