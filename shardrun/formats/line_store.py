"""A piece's lines by their numbers, in bounded memory: a long video has more results than should be held."""

import contextlib
import json
import os
import pickle
import struct
import tempfile
import threading
from array import array
from collections.abc import Iterator, MutableMapping
from typing import IO

from shardrun.formats.piece_file import Line

MOST_HELD = 4 << 20
_LENGTH = struct.Struct("Q")
_OVERHEAD = 100
_ABSENT = -1


class LineStore(MutableMapping[int, Line]):
    """Beyond `most_held` bytes, lines go to a temporary file that has no name. Threads may add lines at once."""

    def __init__(self, most_held: float = MOST_HELD) -> None:
        self._held: dict[int, bytes] = {}
        self._most_held, self._size = most_held, 0
        self._offsets = array("q")
        self._file: IO[bytes] | None = None
        self._end = self._count = 0
        self._lock = threading.Lock()

    @property
    def is_large(self) -> bool:
        return self._file is not None

    def __contains__(self, part: object) -> bool:
        return part in self._held or (isinstance(part, int) and self._offset(part) != _ABSENT)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        """In order."""
        end = max(len(self._offsets), max(self._held, default=-1) + 1)
        return filter(self.__contains__, range(end)) if self._offsets else iter(sorted(self._held))

    def __getitem__(self, part: int) -> Line:
        data = self._read(part)
        line: Line = json.loads(data) if data[:1] == b"{" else pickle.loads(data)  # our own, and never from OUT
        return line

    def __setitem__(self, part: int, line: Line | bytes) -> None:
        """As bytes, it is the line's JSON."""
        data = line if isinstance(line, bytes) else pickle.dumps(line)
        with self._lock:
            self._count += part not in self
            self._held[part] = data
            self._size += len(data) + _OVERHEAD
            if self._size > self._most_held:
                self._size = 0
                with contextlib.suppress(OSError):  # with a full disk, they stay in memory
                    self._spill()

    def __delitem__(self, part: int) -> None:
        with self._lock:
            if part not in self:
                raise KeyError(part)
            self._count -= 1
            self._held.pop(part, None)
            if part < len(self._offsets):
                self._offsets[part] = _ABSENT

    def as_json(self, part: int) -> bytes | None:
        """The line's JSON, if it was given so."""
        return data if (data := self._read(part))[:1] == b"{" else None

    def _offset(self, part: int) -> int:
        return self._offsets[part] if 0 <= part < len(self._offsets) else _ABSENT

    def _read(self, part: int) -> bytes:
        if (data := self._held.get(part)) is not None:
            return data
        if (offset := self._offset(part)) == _ABSENT or self._file is None:
            raise KeyError(part)
        (length,) = _LENGTH.unpack(os.pread(self._file.fileno(), _LENGTH.size, offset))
        return os.pread(self._file.fileno(), length, offset + _LENGTH.size)

    def _spill(self) -> None:
        self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (it lasts as long as the store)
        self._offsets.extend([_ABSENT] * (max(self._held) + 1 - len(self._offsets)))
        for part, data in list(self._held.items()):
            if os.pwrite(self._file.fileno(), record := _LENGTH.pack(len(data)) + data, self._end) < len(record):
                return
            self._offsets[part], self._end = self._end, self._end + len(record)
            del self._held[part]  # only now, since readers take no lock
