"""Shared memory in which a worker's threads show what they are doing.

The runner reads it to enforce `--timeout` and to name what a dead worker was doing. Messages would not serve: a
hung native call can hold the GIL, and a crash sends nothing.
"""

import contextlib
import itertools
import mmap
import struct
import threading
from array import array
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from shardrun.config.settings import MOST_CONCURRENCY

STAGES = ("load", "predict", "save")
_ROW = struct.Struct("qqqqq")
_EMPTY = (0, 0, 0, 0, 0)
_UNUSED = bytes(64 * _ROW.size)
_THREADS = 256
_ROWS = _THREADS + MOST_CONCURRENCY
"""One for each thread, and then one for each async call in flight."""
_BATCH_AT, _MOST_IN_BATCH = _ROW.size * _ROWS, 4096
"""After the rows come the tickets in predict's unfinished batches, as an id and a last part each, up to a zero."""
SIZE = _BATCH_AT + 16 * (_MOST_IN_BATCH + 1)


class Activity(NamedTuple):
    serial: int
    ticket: int
    part: int
    stage: str
    whole: int = -1


class ActivityBoard:
    def __init__(self, fd: int = -1) -> None:
        self._memory = mmap.mmap(fd, SIZE)
        self._serials = itertools.count(1)
        self._rows = itertools.count(0, _ROW.size)
        self._own = threading.local()
        self._new_call_rows = itertools.count(_THREADS * _ROW.size, _ROW.size)
        self._free_call_rows: list[int] = []

    def show(self, ticket: int, part: int, stage: str, whole: int = -1) -> None:
        try:
            row = self._own.row
        except AttributeError:
            row = self._own.row = next(self._rows)
        _ROW.pack_into(self._memory, row, next(self._serials), ticket, part, STAGES.index(stage), whole)

    def clear(self) -> None:
        if hasattr(self._own, "row"):
            _ROW.pack_into(self._memory, self._own.row, *_EMPTY)

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Within this, the thread's call does not show. Afterwards it counts as a new one."""
        row = _ROW.unpack_from(self._memory, self._own.row) if hasattr(self._own, "row") else _EMPTY
        serial, ticket, part, stage, whole = row
        self.clear()
        try:
            yield
        finally:
            if serial:
                self.show(ticket, part, STAGES[stage], whole)

    def show_call(self, ticket: int, part: int) -> int:
        """Show one of a thread's many calls of `predict`. Return its row, for `clear_call`."""
        row = self._free_call_rows.pop() if self._free_call_rows else next(self._new_call_rows)
        _ROW.pack_into(self._memory, row, next(self._serials), ticket, part, STAGES.index("predict"), -1)
        return row

    def clear_call(self, row: int) -> None:
        _ROW.pack_into(self._memory, row, *_EMPTY)
        self._free_call_rows.append(row)

    def show_batch(self, tickets: Mapping[int, int]) -> None:
        pairs = itertools.islice(tickets.items(), _MOST_IN_BATCH)
        ids = array("q", [*itertools.chain.from_iterable(pairs), 0]).tobytes()
        self._memory[_BATCH_AT : _BATCH_AT + len(ids)] = ids

    def read(self) -> list[Activity]:
        """Return the calls in flight. Unused rows are passed over a block at a time, since every tick asks."""
        blocks = (self._memory[at : min(at + len(_UNUSED), _BATCH_AT)] for at in range(0, _BATCH_AT, len(_UNUSED)))
        rows = (row for block in blocks if block != _UNUSED for row in _ROW.iter_unpack(block))
        return [Activity(serial, id, part, STAGES[stage], whole) for serial, id, part, stage, whole in rows if serial]

    def in_calls(self) -> dict[int, int]:
        """Return the tickets that are in a call, each with the highest of its parts that is."""
        batch = itertools.takewhile(lambda pair: pair[0], struct.iter_unpack("qq", self._memory[_BATCH_AT:]))
        return last_parts([*batch, *((activity.ticket, activity.part) for activity in self.read())])


def last_parts(calls: Iterable[tuple[int, int]]) -> dict[int, int]:
    """Map the ids of tickets to the highest of their parts."""
    return dict(sorted(calls))
