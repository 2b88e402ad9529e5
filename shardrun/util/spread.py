"""Evenly spaced sampling."""

from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def spread(values: Sequence[T], most: int) -> list[T]:
    """At most `most` of the values, evenly spaced and in order."""
    count = min(most, len(values))
    return [values[at * len(values) // count] for at in range(count)]
