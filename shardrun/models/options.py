"""Typed access to a built-in model's `-o` options."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from shardrun.errors import UsageError, suggest

Default = TypeVar("Default")


class Options:
    """The options given to one model. Each reader returns `default` for an option that was not given.

    An option is read only where it takes effect. Once the handler is made, `refuse_unread` refuses the rest.
    """

    def __init__(self, values: Mapping[str, Any], known: Iterable[str], owner: str) -> None:
        """Refuse any key that is not `known`. `owner` names the model in that error: "timm:resnet18"."""
        legal = sorted(set(known))
        for key in values:
            if key not in legal:
                raise UsageError(f"{owner} has no option {key!r}.{suggest(key, legal)}\nIt takes: {', '.join(legal)}.")
        self._values = {key: value for key, value in values.items() if value is not None}
        self._owner, self._unread = owner, set(self._values)

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def integer(self, key: str, default: Default, *, minimum: int = 1) -> int | Default:
        if key not in self:
            return default
        numbers = _numbers(self._take(key))
        if len(numbers) != 1 or not numbers[0].is_integer() or numbers[0] < minimum:
            raise self.invalid(key, f"a whole number, {minimum} or more")
        return int(numbers[0])

    def number(self, key: str, default: Default) -> float | Default:
        if key not in self:
            return default
        numbers = _numbers(self._take(key))
        if len(numbers) != 1:
            raise self.invalid(key, "a number")
        return numbers[0]

    def numbers(self, key: str, default: Default) -> tuple[float, ...] | Default:
        """Read `0.5`, `0.5,0.4,0.3` or a list."""
        if key not in self:
            return default
        numbers = _numbers(self._take(key))
        if not numbers:
            raise self.invalid(key, "a number, or numbers with commas between them")
        return numbers

    def size(self, key: str, default: Default) -> tuple[int, int] | Default:
        """Read `224`, `480x640`, `480,640` or a list, as height and width."""
        if key not in self:
            return default
        value = self._take(key)
        numbers = _numbers(value.lower().replace("x", ",") if isinstance(value, str) else value)
        if len(numbers) not in (1, 2) or not all(number.is_integer() and number >= 1 for number in numbers):
            raise self.invalid(key, "a number of pixels, or HEIGHTxWIDTH")
        return int(numbers[0]), int(numbers[-1])

    def flag(self, key: str, default: bool) -> bool:
        word = str(self._take(key) if key in self else default).lower()
        if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
            raise self.invalid(key, "true or false")
        return word in ("true", "yes", "on", "1")

    def text(self, key: str, default: Default) -> str | Default:
        return str(self._take(key)) if key in self else default

    def value(self, key: str) -> Any:
        """Return the option as it was given, which from Python or TOML may be a list, or else None."""
        return self._take(key) if key in self else None

    def choice(self, key: str, choices: Sequence[str], default: Default) -> str | Default:
        if key not in self:
            return default
        word = str(self._take(key)).lower()
        if word not in choices:
            raise self.invalid(key, f"one of {', '.join(choices)}")
        return word

    def file(self, key: str) -> Path | None:
        if key not in self:
            return None
        path = Path(str(self._take(key))).expanduser()
        if not path.is_file():
            raise UsageError(f"-o {key}={self._values[key]}: there is no such file.")
        return path

    def refuse_unread(self) -> None:
        self.refuse(sorted(self._unread), f"has no effect on {self._owner} in this run")

    def refuse(self, keys: Iterable[str], reason: str) -> None:
        """Raise if one of these options was given: it is legal for the model, but would have no effect in this run."""
        for key in keys:
            if key in self:
                raise UsageError(f"-o {key} {reason}. Leave it out.")

    def invalid(self, key: str, expected: str) -> UsageError:
        return UsageError(f"-o {key}={self._values[key]}: {key} must be {expected}.")

    def _take(self, key: str) -> Any:
        self._unread.discard(key)
        return self._values[key]


def _numbers(value: Any) -> tuple[float, ...]:
    """The finite numbers in a number, a list or a string; empty if it holds anything else."""
    parts = value if isinstance(value, list | tuple) else re.split(r"\s*,\s*|\s+", str(value).strip("[]() "))
    try:
        numbers = tuple(float(str(part)) for part in parts)
    except ValueError:
        return ()
    return numbers if all(map(math.isfinite, numbers)) else ()
