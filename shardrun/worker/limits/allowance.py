"""A worker's allowance of `--budget`: when to ask the ledger for more, and when to give some back."""

import math
from dataclasses import replace
from functools import partial

from shardrun.job.protocol.ledger import Ledger
from shardrun.remote.quota import Quota
from shardrun.worker.limits.base import ASK_AGAIN_AFTER, IDLE_AFTER, Errand, Limit, Workers

_SECONDS_AHEAD = 5.0
_ROUNDED_UP = 1.0001
"""Sums of money are floats, and an allowance must never fall short by their rounding."""


class Allowance(Limit):
    """It is small, since it is lost with its worker: twice what is in flight, and a few seconds' spending."""

    def __init__(self, quota: Quota, workers: Workers, ledger: Ledger, patience: float) -> None:
        """`patience` is how long to wait for others to give something back, while the ledger does not move."""
        super().__init__(quota, workers)
        self.used_up = ""
        """Once no request can be sent any more, the sentence that says why."""
        self._ledger, self._patience = ledger, patience
        self._peak = self._lately = 0.0
        self._looked_at = self._moved_at = self._active_at = -math.inf
        self._seen = self._entered = quota.used

    def _errand(self, now: float, is_idle: bool) -> Errand | None:
        quota, fading = self._quota, math.exp((self._looked_at - now) / _SECONDS_AHEAD)
        stuck = None if is_idle else self._stuck(now)
        need = quota.waiting[stuck] if stuck else quota.next_amount or quota.usual
        self._peak = max(fading * self._peak, quota.reserved + need)
        self._lately = fading * self._lately + quota.used.minus(self._seen).cost(quota.price)
        self._seen, self._looked_at = quota.used, now
        wanted = quota.reserved if is_idle else 2 * self._peak + self._lately
        allowance = max(0.0, quota.allowance)
        if 0.6 * wanted <= allowance <= 4 * wanted and not (is_idle and quota.used != self._entered):
            return None
        keep = 0.0 if stuck else min(allowance, wanted)  # too little for its request may be enough for another's
        quota.granted, self._entered = quota.used.cost(quota.price) + keep, quota.used
        least = _ROUNDED_UP * max(need, quota.reserved + need - keep) if keep < wanted and not is_idle else 0.0
        return partial(self._exchange, now, keep, least, wanted - keep, stuck)

    def _stuck(self, now: float) -> object:
        """Return the smallest request that waits, if nothing can be sent without more allowance."""
        quota = self._quota
        if quota.reserved or quota.used != self._seen or quota.bucket.wait(now):
            self._active_at = now
        request = min(quota.waiting, key=quota.waiting.__getitem__, default=None)
        may_be_passed = quota.next_amount is None and now - self._active_at < IDLE_AFTER
        is_stuck = request and not (quota.reserved or may_be_passed) and quota.allowance < quota.waiting[request]
        return request if is_stuck else None

    def _exchange(self, now: float, keep: float, least: float, most: float, stuck: object) -> None:
        quota, ledger, versions = self._quota, self._ledger, self._ledger.record.count
        gain = ledger.exchange(self._entered, quota.margin, keep, least, most)
        quota.margin, quota.unspent = quota.margin.at_least(ledger.accounts.margin), ledger.accounts.unspent
        quota.granted += gain
        self._due = now + ASK_AGAIN_AFTER * (not gain)
        self._moved_at = now if ledger.record.count > versions else self._moved_at
        is_over = stuck and not gain and (now - self._moved_at > self._patience or not self._may_return(least))
        self.used_up = f"The request for {stuck} may take {ledger.accounts.amount(least)}." if is_over else ""

    def _may_return(self, need: float) -> bool:
        """Whether the workers that live hold enough for this one to go on, should they give it back."""
        accounts = self._ledger.accounts
        alive = {name: each for name, each in accounts.allowances.items() if not self._workers.is_gone(name)}
        return bool(alive) and accounts.spent - replace(accounts, allowances=alive).held + need <= accounts.budget
