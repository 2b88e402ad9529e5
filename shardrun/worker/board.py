"""Shared memory in which a worker's threads show what they are doing.

The runner reads it to enforce `--timeout` and to name what a dead worker was doing. Messages would not serve: a
hung native call can hold the GIL, and a crash sends nothing.
"""

import itertools
import mmap
import struct
import threading
from typing import NamedTuple

STAGES = ("load", "predict", "save")
_ROW = struct.Struct("qqqq")
_ROWS = 256
SIZE = _ROW.size * _ROWS


class Activity(NamedTuple):
    serial: int
    ticket: int
    part: int
    stage: str


class Board:
    def __init__(self, fd: int = -1) -> None:
        self._memory = mmap.mmap(fd, SIZE)
        self._serials = itertools.count(1)
        self._rows = itertools.count(0, _ROW.size)
        self._own = threading.local()

    def show(self, ticket: int, part: int, stage: str) -> None:
        try:
            row = self._own.row
        except AttributeError:
            row = self._own.row = next(self._rows)
        _ROW.pack_into(self._memory, row, next(self._serials), ticket, part, STAGES.index(stage))

    def clear(self) -> None:
        if hasattr(self._own, "row"):
            _ROW.pack_into(self._memory, self._own.row, 0, 0, 0, 0)

    def read(self) -> list[Activity]:
        rows = _ROW.iter_unpack(self._memory[:])
        return [Activity(serial, ticket, part, STAGES[stage]) for serial, ticket, part, stage in rows if serial]
