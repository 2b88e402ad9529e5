"""Sort more values than memory should hold: sorted runs wait on disk, and are merged as they are read."""

import heapq
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

from shardrun.util.disk_dict import Spool

T = TypeVar("T")

RUN_LENGTH = 10_000
_BLOCK_LENGTH = 32


def external_sort(values: Iterable[T], key: Callable[[T], Any]) -> Iterator[T]:
    """Like `sorted`, it is stable and takes every value before it returns. Less than one run stays in memory."""
    values = iter(values)
    run = sorted(islice(values, RUN_LENGTH), key=key)
    if len(run) < RUN_LENGTH:
        return iter(run)
    blocks, runs = Spool[list[T]](), []
    while run:
        first = len(blocks)
        for at in range(0, len(run), _BLOCK_LENGTH):
            blocks.add(run[at : at + _BLOCK_LENGTH])
        runs.append(chain.from_iterable(blocks[number] for number in range(first, len(blocks))))
        run.clear()  # before the next one is read
        run = sorted(islice(values, RUN_LENGTH), key=key)
    return iter(heapq.merge(*runs, key=key))
