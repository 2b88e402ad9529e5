"""The resources that a job array requests, independent of the scheduler."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

from shardrun.config import parsers
from shardrun.errors import UsageError
from shardrun.storage import holds_secret


@dataclass(frozen=True)
class Resources:
    array: int
    walltime: int | None = None
    """Seconds."""
    gpus_per_task: int = 1
    cpus_per_task: int | None = None
    memory: int | None = None
    """Mebibytes for a whole task."""
    queue: str | None = None
    account: str | None = None
    after: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    directive: tuple[str, ...] = ()
    until_done: bool = False
    rounds: int | None = None
    """How many are queued at first."""

    @classmethod
    def read(cls, typed: Mapping[str, Any]) -> Self:
        """Read the flags' values, leaving out those that were not typed."""
        return cls(**{name: _read(name, value) for name, value in typed.items() if value not in (None, False, ())})

    @property
    def clock(self) -> str | None:
        """The walltime as HH:MM:SS, which every scheduler takes."""
        if self.walltime is None:
            return None
        return f"{self.walltime // 3600:02}:{self.walltime // 60 % 60:02}:{self.walltime % 60:02}"

    @property
    def working_time(self) -> int | None:
        """The walltime less a twentieth, between 20 s and 5 min, for start-up and a clean shutdown."""
        if self.walltime is None:
            return None
        return self.walltime - min(max(self.walltime // 20, 20), 300, self.walltime // 2)


def _read(name: str, value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(_read(name, each) for each in value)
    try:
        return _READERS[name](value)
    except ValueError as error:
        raise UsageError(f"--{name.replace('_', '-')} cannot be {value!r}: {error}.") from None


def _walltime(value: str) -> int:
    if value.strip().isdecimal() and int(value) < 60:
        raise ValueError("a bare number is seconds here, not minutes; give a unit, such as 30m")
    return math.ceil(parsers.duration(value, least=10))


def _name(value: str) -> str:
    # Each scheduler splits a directive into words by rules of its own, and some have no way to quote.
    if not re.fullmatch(r"\w[\w.,@:/+*-]*", value):
        raise ValueError("a directive holds only letters, digits and . , @ : / + * - _; use --directive for more")
    return value


def _job(value: str) -> str:
    if not re.fullmatch(r"\d+(_\d+|\[\d*\])?([.@][A-Za-z][\w.@-]*)?", value):
        raise ValueError("it must be one job's id as submit printed it, such as 21 or 21[].server")
    return value


def _line(value: str) -> str:
    if not value.strip() or not value.isprintable():
        raise ValueError("it must be one line of text; repeat the flag for more")
    if holds_secret(value):  # a ValueError's message would show it
        raise UsageError("A --directive would put a secret in the script. Export it, and the tasks will get it.")
    return value.strip()


_READERS: dict[str, Callable[[str], Any]] = {
    "array": parsers.count,
    "walltime": _walltime,
    "gpus_per_task": partial(parsers.count, least=0),
    "cpus_per_task": parsers.count,
    "memory": lambda value: math.ceil(parsers.size(value) / 2**20),
    "queue": _name,
    "account": _name,
    "after": _job,
    "setup": parsers.text,
    "directive": _line,
    "until_done": bool,
    "rounds": partial(parsers.count, least=2),
}
