"""A worker's share of `--rate`."""

import math
from functools import partial

from shardrun.job.protocol import layout
from shardrun.job.protocol.shared_record import Record, SharedRecord
from shardrun.remote.quota import Quota
from shardrun.storage import RetryingStorage
from shardrun.worker.limits.base import ASK_AGAIN_AFTER, Errand, Limit, Workers

_JUDGE_AFTER = 2.0
"""The seconds over which a worker sees whether it uses its share."""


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
            if is_idle or not self._is_listed:
                self._wanted = self._rate
            elif spilled < 0.05 * taken:
                self._wanted = min(self._rate, 1.5 * self._wanted)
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
        self._is_listed, self._due = not is_idle, now + max(ASK_AGAIN_AFTER, len(shares) / 10)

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
