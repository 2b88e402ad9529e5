"""The summary that `shardrun.run` returns, and the counts that it shares with the bar and `status`."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

_WINDOWS = {1.0: "s", 60.0: "min", 3600.0: "h", 86400.0: "day"}


class Price(NamedTuple):
    """What a million tokens cost."""

    prompt: float
    completion: float

    def __str__(self) -> str:
        return f"{self.prompt},{self.completion}"


IN_TOKENS = Price(1e6, 1e6)
"""Without `--price`, a budget counts tokens."""


class RequestRate(NamedTuple):
    per_second: float
    window: float
    """The seconds for which it was stated."""

    def __str__(self) -> str:
        return f"{self.per_second * self.window:.12g}/{_WINDOWS[self.window]}"


class Tokens(NamedTuple):
    prompt: float = 0
    completion: float = 0

    @staticmethod
    def total(all_tokens: Iterable["Tokens"]) -> "Tokens":
        return functools.reduce(Tokens.plus, all_tokens, Tokens())

    def plus(self, other: "Tokens") -> "Tokens":
        return Tokens(self.prompt + other.prompt, self.completion + other.completion)

    def minus(self, other: "Tokens") -> "Tokens":
        return Tokens(self.prompt - other.prompt, self.completion - other.completion)

    def at_least(self, other: "Tokens") -> "Tokens":
        return Tokens(max(self.prompt, other.prompt), max(self.completion, other.completion))

    def cost(self, price: Price) -> float:
        return (self.prompt * price.prompt + self.completion * price.completion) / 1e6


@dataclass(frozen=True)
class Counts:
    """How far a job, or some of its runners, have come: in items, or in the rows, files or parts that those hold."""

    unit: str = "item"
    """One of "item", "row", "file", "frame", "page", "chunk" and "part"."""
    total: int | None = None
    """None until every archive, or file with parts, has been read."""
    done: int = 0
    failed: int = 0
    piece: str = "pack"
    """What one output is made from: a "piece" of a table, a "pack" or a "file"."""
    per_second: float = 0.0

    @property
    def settled(self) -> int:
        return self.done + self.failed

    @property
    def left(self) -> int:
        return max(0, (self.total or 0) - self.settled)

    @property
    def seconds_left(self) -> float | None:
        """The time that the rest will take, or None if the total or the rate is unknown."""
        return self.left / self.per_second if self.total and self.per_second else None


@dataclass(frozen=True)
class Progress:
    """How far the whole job has come, on all machines together."""

    items: Counts
    rows: Counts | None = None
    activity: str = "running"
    """One of "loading", "running" and "waiting"."""
    scanning: bool = False
    runners: int = 1

    @property
    def seconds_left(self) -> float | None:
        """The time that the rest will take, by the rows if their total and rate are known, and else by the items."""
        by_rows = self.rows.seconds_left if self.rows else None
        return self.items.seconds_left if by_rows is None else by_rows


class Range(NamedTuple):
    """For a sample, the ends are those of a 95 % confidence interval."""

    low: float
    likely: float
    high: float


@dataclass(frozen=True)
class Estimate:
    """What the whole job takes, going by `count` of its `total` files or rows."""

    count: int
    total: int
    unit: str
    seconds: Range
    """For one runner like this, without the loading of the model."""
    bytes: Range
    prompt_tokens: Range
    completion_tokens: Range
    cost: Range | None


@dataclass(frozen=True)
class Summary:
    """How a run ended. It counts what the printed summary counts: the whole job's rows, files or parts."""

    total: int | None
    """None if the run stopped before every archive, or file with parts, was read."""
    done: int
    failed: int
    computed: int
    """How many of `done` this runner made."""
    seconds: float
    exit_code: int
    """What the command would exit with."""
    items: Counts
    """The counts of what has one output each: files, pieces or packs."""
    items_computed: int
    unreadable_folders: int = 0
    stopped_by: str | None = None
    """What ended the run before the job's end: a signal's name, or an option such as "--max-time" or "--budget"."""
    items_per_second: float = 0.0
    """This runner's rate, start-up left out."""
    bytes_per_item: float = 0.0
    bottleneck: str | None = None
    advice: str | None = None
    rows: Counts | None = None
    """The counts of the rows, files or parts, if each output holds many results."""
    rows_per_second: float = 0.0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    """What this runner's requests to an `llm:` model have used, also those whose answers did not fit the schema."""
    cost: float | None = None
    """What those cost at `--price`."""
    cut_off: int = 0
    """This runner's results whose input the model cut, or whose answer stopped at a limit."""
    reused: int = 0
    """How many of `done` this runner took from earlier results."""
    kept: int = 0
    """How many of `done` were in place when it began."""
    estimate: Estimate | None = None
    """It is given when `--sample` or `--limit` has ended the run."""
    complete: bool = False
    """Whether the whole job had nothing left to do, for this run's items or any other's."""
