"""The ledger of `--budget`: the tokens that the job has used, and each worker's allowance.

A worker spends only from its allowance. That counts as spent until the worker itself says how much it has used.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Self

from shardrun.job.protocol import layout
from shardrun.job.protocol.runners import read_runners
from shardrun.job.protocol.shared_record import Record, SharedRecord
from shardrun.storage import RetryingStorage
from shardrun.summary import IN_TOKENS, Price, Tokens


@dataclass(frozen=True)
class Accounts:
    """One version of the ledger. Tokens are kept as such, since a later run may have another price."""

    budget: float = 0.0
    price: Price = IN_TOKENS
    """These two are those of the latest writer."""
    used: Tokens = Tokens()
    unmetered: Tokens = Tokens()
    """What runs without a budget have used, by their heartbeats."""
    allowances: dict[str, tuple[float, Price]] = field(default_factory=dict)
    """By worker, each with the price at which it was given."""

    @classmethod
    def of(cls, record: Record) -> Self:
        if not record:
            return cls()
        allowances = {worker: (amount, Price(*price)) for worker, (amount, price) in record["allowances"].items()}
        tokens = Tokens(*record["used"]), Tokens(*record["unmetered"])
        return cls(record["budget"], Price(*record["price"]), *tokens, allowances)

    @property
    def held(self) -> float:
        """The most that the allowances can cost at the present price."""
        return sum(
            amount * max(now / then for now, then in zip(self.price, price, strict=True) if then)
            for amount, price in self.allowances.values()
        )

    @property
    def spent(self) -> float:
        return self.used.plus(self.unmetered).cost(self.price) + self.held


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
        self._unmetered: Tokens | None = None

    def exchange(self, used: Tokens, keep: float, least: float, most: float) -> float:
        """Enter all that this worker has `used`, and give back its allowance but for `keep`. Return what it gains.

        That is from `least` to `most`, or nothing. It leaves much for the others, and for after a crash.
        """
        if self._unmetered is None:
            beats = [each.beat for each in read_runners(self._storage, fresh=True)]
            self._unmetered = Tokens.total(beat.tokens for beat in beats if not beat.details.get("budget"))
        unmetered, gain = self._unmetered, 0.0

        def change(record: Record) -> Record:
            nonlocal gain
            before = Accounts.of(record)
            others = {worker: each for worker, each in before.allowances.items() if worker != self._worker}
            all_used = before.used.plus(used).minus(self._entered)
            known = Tokens(*map(max, unmetered, before.unmetered))
            self.accounts = now = Accounts(self._budget, self._price, all_used, known, others)
            free = self._budget - now.spent - keep
            gain = max(least, min(most, free / (2 * len(others) + 2))) if 0 < least <= free else 0.0
            own = {self._worker: (keep + gain, self._price)} if keep + gain else {}
            self.accounts = replace(now, allowances=others | own)
            is_news = self.accounts.allowances != before.allowances or used != self._entered or not record
            return asdict(self.accounts) if is_news else record

        self.record.update(change)
        self._entered = used
        return gain
