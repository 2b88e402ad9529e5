"""The ledger of `--budget`: the tokens that the job has used, and each worker's allowance.

A worker spends only from its allowance. That counts as spent until the worker itself says how much it has used.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Self

from shardrun.job.protocol import layout
from shardrun.job.protocol.heartbeat import Beat
from shardrun.job.protocol.runners import read_runners
from shardrun.job.protocol.shared_record import Record, SharedRecord
from shardrun.storage import RetryingStorage
from shardrun.summary import IN_TOKENS, Price, Tokens
from shardrun.util import humanize

Usage = list[tuple[Price, Tokens]]
"""Tokens, by the price at which they were used. A later run may have another price, or none."""


def usage_of(pairs: Iterable[tuple[Iterable[float], Iterable[float]]]) -> Usage:
    by_price: dict[Price, Tokens] = {}
    for price, tokens in pairs:
        by_price[Price(*price)] = by_price.get(Price(*price), Tokens()).plus(Tokens(*tokens))
    return sorted(by_price.items())


def usage_in(beats: Iterable[Beat]) -> Usage:
    return usage_of((beat.details.get("price") or IN_TOKENS, beat.tokens) for beat in beats)


def cost_of(usage: Usage, price: Price) -> float:
    """Money that has been spent stays what it was. `price` is for tokens that had none, or says to count tokens."""
    return sum(tokens.cost(price if IN_TOKENS in (price, then) else then) for then, tokens in usage)


@dataclass(frozen=True)
class Accounts:
    """One version of the ledger."""

    budget: float = 0.0
    price: Price = IN_TOKENS
    """These two are those of the latest writer."""
    used: Usage = field(default_factory=list)
    unmetered: Usage = field(default_factory=list)
    """What runs without a budget have used, by their heartbeats."""
    margin: Tokens = Tokens()
    """The highest of any worker's `Quota`."""
    allowances: dict[str, tuple[float, Price]] = field(default_factory=dict)
    """By worker, each with the price at which it was given."""

    @classmethod
    def of(cls, record: Record) -> Self:
        if not record:
            return cls()
        allowances = {worker: (amount, Price(*price)) for worker, (amount, price) in record["allowances"].items()}
        used, unmetered = usage_of(record["used"]), usage_of(record["unmetered"])
        return cls(record["budget"], Price(*record["price"]), used, unmetered, Tokens(*record["margin"]), allowances)

    @property
    def held(self) -> float:
        """The most that the allowances can cost: as if all of one went on prompts, or all on answers."""
        return sum(
            max(
                cost_of([(then, tokens)], self.price) * amount / tokens.cost(then)
                for tokens in (Tokens(1, 0), Tokens(0, 1))
                if tokens.cost(then)
            )
            for amount, then in self.allowances.values()
        )

    @property
    def unspent(self) -> float:
        """The allowances are a part of this."""
        return self.budget - cost_of(self.used + self.unmetered, self.price)

    @property
    def spent(self) -> float:
        return self.budget - self.unspent + self.held

    def amount(self, number: float) -> str:
        return humanize.amount(number, is_money=self.price != IN_TOKENS)

    def describe(self) -> str:
        held = f", counting {self.amount(self.held)} that other workers hold or died with" if self.held else ""
        return f"The job has spent {self.amount(self.spent)} of its budget of {self.amount(self.budget)}{held}."


def read_accounts(storage: RetryingStorage) -> Accounts:
    return Accounts.of(SharedRecord(storage, layout.BUDGET).read())


class Ledger:
    """One worker's access to it, from one thread at a time."""

    def __init__(self, storage: RetryingStorage, runner: str, worker: str, budget: float, price: Price) -> None:
        self.accounts = Accounts()
        """As of the latest exchange."""
        self.record = SharedRecord(storage, layout.BUDGET, runner)
        self._storage, self._worker, self._budget, self._price = storage, worker, budget, price
        self._entered = Tokens()
        self._unmetered: Usage | None = None

    def exchange(self, used: Tokens, margin: Tokens, keep: float, least: float, most: float) -> float:
        """Enter all that this worker has `used`, and give back its allowance but for `keep`. Return what it gains.

        That is from `least` to `most`, or nothing. An allowance may be lost, so it is at most a quarter of what is
        free, unless one request needs more.
        """
        if self._unmetered is None:
            beats = [each.beat for each in read_runners(self._storage, fresh=True)]
            self._unmetered = usage_in(beat for beat in beats if not beat.details.get("budget"))
        unmetered, gain = self._unmetered, 0.0

        def change(record: Record) -> Record:
            nonlocal gain
            before = Accounts.of(record)
            others = {worker: each for worker, each in before.allowances.items() if worker != self._worker}
            all_used = usage_of([*before.used, (self._price, used.minus(self._entered))])
            known = max(unmetered, before.unmetered, key=lambda usage: cost_of(usage, IN_TOKENS))
            now = Accounts(self._budget, self._price, all_used, known, margin.at_least(before.margin), others)
            free = self._budget - now.spent
            fair = free / (len(others) + 4) - keep
            gain = max(least, min(most, fair)) if 0 < least <= (fair if keep else free) else 0.0
            own = {self._worker: (keep + gain, self._price)} if keep + gain else {}
            self.accounts = replace(now, allowances=others | own)
            is_news = self.accounts.allowances != before.allowances or used != self._entered or not record
            return asdict(self.accounts) if is_news else record

        self.record.update(change)
        self._entered = used
        return gain
