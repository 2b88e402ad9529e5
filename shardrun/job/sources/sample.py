"""`--sample`: the files or rows with the lowest hashes. Every run draws the same, and a larger one holds them."""

import heapq
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

Candidate = tuple[int, Sequence[str], int | None]
"""A file's or row's hash, the items that hold it, and its number there if they hold others too."""


class RandomSample(NamedTuple):
    items: dict[str, frozenset[int] | None]
    """The items that it has work in, each with the numbers of its chosen rows or files, or None for all of it."""
    population: int
    unit: str

    @classmethod
    def draw(cls, size: int, candidates: Iterable[Candidate], population: int, unit: str) -> "RandomSample":
        numbers: dict[str, list[int]] = {}
        for _, items, number in heapq.nsmallest(size, candidates):
            for item in items:
                numbers.setdefault(item, []).extend(() if number is None else (number,))
        return cls({item: frozenset(some) or None for item, some in numbers.items()}, population, unit)


def of_file(name: str, items: Sequence[str], number: int | None = None) -> Candidate:
    return xxh3_64_intdigest(os.fsencode(name)), items, number


def of_rows(table: str, first: int, count: int, piece: str) -> Iterator[Candidate]:
    """A row's hash follows its place in its table, so neither the size of pieces nor the prompt changes it."""
    seed, items = xxh3_64_intdigest(os.fsencode(table)), (piece,)
    return ((xxh3_64_intdigest(b"%d" % (first + at), seed), items, at) for at in range(count))
