"""Keep a worker's `Quota` supplied from OUT: with an allowance of `--budget`, and with a share of `--rate`."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import psutil

from shardrun.job.protocol import layout
from shardrun.job.protocol.ledger import Ledger
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.shared_record import Record, SharedRecord
from shardrun.remote.quota import Quota
from shardrun.storage import RetryingStorage
from shardrun.summary import IN_TOKENS
from shardrun.util import humanize

Errand = Callable[[], None]

_IDLE_AFTER = 1.0
_ASK_AGAIN_AFTER = 0.3
_SECONDS_AHEAD = 5.0
_JUDGE_AFTER = 2.0
_ROUNDED_UP = 1.0001
"""Sums of money are floats, and an allowance must never fall short by their rounding."""


class Workers:
    """Names this worker in OUT's records, and judges the others that are named there."""

    def __init__(self, runner: str, peers: Peers, pid: int | None = None) -> None:
        self.runner, self.own = runner, f"{runner} {pid or os.getpid()}"
        self._peers = peers

    def is_gone(self, worker: str) -> bool:
        runner, _, pid = worker.partition(" ")
        return not psutil.pid_exists(int(pid)) if runner == self.runner else self._peers.is_gone(runner)


class Limit(ABC):
    """Its methods are called where the quota is used. An errand may run in another thread, one at a time."""

    def __init__(self, quota: Quota, workers: Workers) -> None:
        self._quota, self._workers = quota, workers
        self._due = self._busy_at = -math.inf

    def tend(self, now: float, is_busy: bool) -> Errand | None:
        """Return what has to be done in OUT, if anything. Call this many times a second."""
        self._busy_at = now if is_busy else self._busy_at
        return self._errand(now, now - self._busy_at > _IDLE_AFTER) if now >= self._due else None

    def leave(self) -> Errand | None:
        return self._errand(math.inf, is_idle=True)

    @abstractmethod
    def _errand(self, now: float, is_idle: bool) -> Errand | None: ...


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
        may_be_passed = quota.next_amount is None and now - self._active_at < _IDLE_AFTER
        is_stuck = request and not (quota.reserved or may_be_passed) and quota.allowance < quota.waiting[request]
        return request if is_stuck else None

    def _exchange(self, now: float, keep: float, least: float, most: float, stuck: object) -> None:
        quota, ledger, versions = self._quota, self._ledger, self._ledger.record.count
        gain = ledger.exchange(self._entered, quota.margin, keep, least, most)
        quota.margin, quota.unspent = quota.margin.at_least(ledger.accounts.margin), ledger.accounts.unspent
        quota.granted += gain
        self._due = now + _ASK_AGAIN_AFTER * (not gain)
        self._moved_at = now if ledger.record.count > versions else self._moved_at
        is_over = stuck and not gain and (now - self._moved_at > self._patience or not self._may_return(least))
        self.used_up = self._explain(stuck, least) if is_over else ""

    def _may_return(self, need: float) -> bool:
        """Whether the workers that live hold enough for this one to go on, should they give it back."""
        accounts = self._ledger.accounts
        alive = {name: each for name, each in accounts.allowances.items() if not self._workers.is_gone(name)}
        return bool(alive) and accounts.spent - replace(accounts, allowances=alive).held + need <= accounts.budget

    def _explain(self, request: object, need: float) -> str:
        accounts = self._ledger.accounts
        amount = partial(humanize.amount, is_money=accounts.price != IN_TOKENS)
        held = f", counting {amount(accounts.held)} that other workers hold or died with" if accounts.held else ""
        return (
            f"The job has spent {amount(accounts.spent)} of its budget of {amount(accounts.budget)}{held}. "
            f"The request for {request} may take {amount(need)}."
        )


class RateShare(Limit):
    """The workers that have work share the rate evenly, but for what one cannot use.

    One that joins takes only what the others have let go. The record has each one's share, and what it wants.
    """

    def __init__(self, quota: Quota, workers: Workers, storage: RetryingStorage, per_second: float) -> None:
        super().__init__(quota, workers)
        self._record, self._rate = SharedRecord(storage, layout.RATE, workers.runner), per_second
        self._is_listed = False
        self._wanted, self._since = per_second, (-math.inf, 0.0, 0.0)

    def _errand(self, now: float, is_idle: bool) -> Errand | None:
        bucket, (then, taken, spilled) = self._quota.bucket, self._since
        bucket.wait(now)
        taken, spilled = bucket.taken - taken, bucket.spilled - spilled
        if is_idle or not self._is_listed or (now - then >= _JUDGE_AFTER and taken + spilled >= 5):
            self._since = now, bucket.taken, bucket.spilled
            if is_idle or not self._is_listed or spilled < 0.05 * taken:
                self._wanted = self._rate
            elif spilled > 0.4 * taken:
                self._wanted = 1.2 * max(taken, 1) / (now - then)
        return partial(self._share, now, is_idle) if self._is_listed or not is_idle else None

    def _share(self, now: float, is_idle: bool) -> None:
        own, bucket = self._workers.own, self._quota.bucket

        def change(shares: Record) -> Record:
            others = {name: each for name, each in shares.items() if name != own and not self._workers.is_gone(name)}
            fair = self._level([self._wanted, *(wanted for _, wanted in others.values())])
            share = 0.0 if is_idle else max(0.0, min(fair, self._rate - sum(share for share, _ in others.values())))
            bucket.per_second = min(bucket.per_second, share)  # before another can take it
            return others if is_idle else others | {own: [round(share, 12), self._wanted]}

        shares = self._record.update(change)
        bucket.set_rate(shares.get(own, [0.0])[0], is_alone=len(shares) == 1)
        self._is_listed, self._due = not is_idle, now + max(_ASK_AGAIN_AFTER, len(shares) / 10)

    def _level(self, wants: list[float]) -> float:
        """Return the first one's share by max-min fairness. What no one wants is spread evenly."""
        if (spare := self._rate - sum(wants)) >= 0:
            return wants[0] + spare / len(wants)
        left = self._rate
        for at, wanted in enumerate(sorted(wants)):
            if wanted > (level := left / (len(wants) - at)):
                break
            left -= wanted
        return min(wants[0], level)
