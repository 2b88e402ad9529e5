"""Hold the requests of an event loop to the run's limits, and measure their tokens for an estimate."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from time import monotonic

from shardrun.config.settings import DEFAULT_STALE_AFTER
from shardrun.errors import ShardrunError
from shardrun.job.protocol import layout
from shardrun.job.protocol.ledger import Ledger
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.shared_record import SharedRecord
from shardrun.remote.quota import Bill, Quota
from shardrun.remote.token_bucket import TokenBucket
from shardrun.summary import Tokens
from shardrun.util.humanize import amount
from shardrun.util.logs import inherit_logger, log
from shardrun.worker.limits.allowance import Allowance
from shardrun.worker.limits.base import Limit, Workers
from shardrun.worker.limits.rate_share import RateShare
from shardrun.worker.work.base import Context, Entry

_LOOK_EVERY = 0.01


class Limits:
    def __init__(self, context: Context) -> None:
        settings, storage, runner = context.settings, context.storage, context.config.runner
        self.quota = quota = Quota(
            TokenBucket(settings.rate and settings.rate.window), bool(settings.budget), settings.price
        )
        self.apply = bool(settings.rate or settings.budget or settings.price or context.measures)
        """Whether requests need be metered at all, which costs a tenth of their CPU time."""
        self._context = context
        self._errands: dict[Limit, Future[None] | None] = {}
        self._threads = ThreadPoolExecutor(2, "limits", inherit_logger())
        self._allowance: Allowance | None = None
        patience = settings.stale_after or DEFAULT_STALE_AFTER

        def workers() -> Workers:
            return Workers(runner, Peers(storage, runner, patience))

        if settings.budget:
            ledger = Ledger(storage, runner, workers().own, settings.budget, quota.price)
            self._allowance = Allowance(quota, workers(), ledger, patience)
            self._errands[self._allowance] = None
        elif context.config.model.is_served and SharedRecord(storage, layout.BUDGET).exists():
            log.warning("This job has had a --budget, and this run has none.", extra={"once": True})
        if settings.rate:
            self._errands[RateShare(quota, workers(), storage, settings.rate.per_second)] = None

    @property
    def used_up(self) -> str:
        """Why the budget allows no further request, once that is so."""
        return self._allowance.used_up if self._allowance else ""

    def tend(self, is_busy: bool) -> None:
        for limit, running in self._errands.items():
            if running is None or running.done():
                self._errands[limit] = None
                if running:
                    running.result()
                if errand := limit.tend(monotonic(), is_busy):
                    self._errands[limit] = self._threads.submit(errand)

    def leave(self) -> None:
        """Give back what is left. If OUT takes nothing, it counts as spent."""
        for limit, running in self._errands.items():
            with contextlib.suppress(ShardrunError):
                if running:
                    running.result()
                if errand := limit.leave():
                    errand()
        if self._allowance and self.quota.forfeited:
            lost = amount(self.quota.forfeited, is_money=bool(self._context.settings.price))
            log.warning("Requests that got no answer, or no count of tokens, have taken %s of the budget.", lost)

    @contextlib.asynccontextmanager
    async def request(
        self, entry: Entry, on_wait: Callable[[], None], worst_case: Callable[[], Tokens]
    ) -> AsyncIterator[Bill]:
        quota, bill, request = self.quota, Bill(), _Request(entry.name)
        worst, has_token = worst_case() if self._allowance else Tokens(), quota.refund(entry)
        try:
            while not quota.reserve(request, worst, has_token, monotonic()):
                await asyncio.sleep(_LOOK_EVERY)
                on_wait()
            yield bill
        finally:
            margin = quota.margin
            quota.settle(request, worst, bill)
            self._context.measure(entry.name, prompt_tokens=bill.prompt, completion_tokens=bill.completion)
            if self._allowance and quota.margin != margin:
                template = "The engine counts more tokens than a request allows for, so more is now reserved for each."
                log.warning(template, extra={"once": True})
            if bill.is_answered and bill.prompt is None and self._context.settings.price:
                log.warning("The engine does not count tokens, so the cost is unknown.", extra={"once": True})


@dataclass(eq=False)
class _Request:
    name: str

    def __str__(self) -> str:
        return self.name
