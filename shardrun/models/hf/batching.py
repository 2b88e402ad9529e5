"""Split a batch of texts into sub-batches of similar length, each within a token budget."""

from collections.abc import Sequence
from typing import NamedTuple


class Budget(NamedTuple):
    """The limits of one part, in tokens."""

    total: int
    """The most tokens in a part, including padding."""
    padding: int
    """The cost of one more forward pass. Where padding would cost more, a new part starts."""


ON_A_CPU = Budget(total=2048, padding=32)
"""A larger part would fall out of the CPU's cache."""
ON_A_GPU = Budget(total=32768, padding=2048)


def parts_by_length(lengths: Sequence[int], budget: Budget) -> list[list[int]]:
    """Return the indices of the texts in each part. The longest come first, so that out-of-memory shows at once."""
    parts: list[list[int]] = []
    longest = padding = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        padding += longest - lengths[index]
        if not parts or padding > budget.padding or (len(parts[-1]) + 1) * longest > budget.total:
            parts.append([])
            longest, padding = lengths[index], 0
        parts[-1].append(index)
    return parts
