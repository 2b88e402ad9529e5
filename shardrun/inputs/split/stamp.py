"""Notice that a table or an archive changes: by its size and time, and by a hash of its content."""

import contextlib
import hashlib
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Self, cast

from shardrun.errors import UsageError
from shardrun.inputs.follow import signature
from shardrun.inputs.split.tables.streams import BLOCK
from shardrun.storage import Storage


@dataclass(frozen=True)
class Stamp:
    """An input's size and time. While they stand, its content is taken to."""

    name: str
    size: int
    modified: float

    @classmethod
    def of(cls, storage: Storage, name: str) -> Self:
        return cls(name, *signature(storage, name))

    def fits(self, now: "Stamp") -> bool:
        """For want of a hash. Filesystems and their clients round times differently."""
        return now.size == self.size and int(now.modified) == int(self.modified)

    @contextlib.contextmanager
    def open(self, storage: Storage, is_intact: Callable[[], bool] = lambda: False) -> Iterator[BinaryIO]:
        """Open the input. If its stamp moves, reading raises, unless `is_intact` finds the wanted bytes unchanged.

        Every read is checked, since a result may be in a checkpoint long before the last read.
        """
        known = self

        def check(*_: object) -> None:
            nonlocal known
            if (now := Stamp.of(storage, self.name)) != known:
                if now.size < self.size or not is_intact():
                    raise UsageError(
                        f"{self.name} has changed, or was touched, while in use.\n"
                        "Run the job again: it goes on if it can, and says what to do if not."
                    )
                known = now

        check()
        with storage.open(self.name) as file:
            yield file if storage.whole_files else _observed(file, check)
        check()


class ContentHash:
    """The SHA-256 of a file. What is read in order through `file` need not be read again."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = _observed(file, self._take)
        self._hash = hashlib.sha256()
        self._size = 0

    def of_first(self, size: int, goes_on: Callable[[], bool] = lambda: True) -> str | None:
        """Return None if the file is shorter, or once `goes_on` says no."""
        self.file.seek(self._size)
        while self._size < size and goes_on() and self.file.read(min(BLOCK, size - self._size)):
            pass
        return self._hash.hexdigest() if self._size == size else None

    def _take(self, offset: int, data: bytes) -> None:
        if offset <= self._size < offset + len(data):
            self._hash.update(memoryview(data)[self._size - offset :])
            self._size = offset + len(data)


def _observed(file: BinaryIO, on_read: Callable[[int, bytes], None]) -> BinaryIO:
    return cast(BinaryIO, _Observed(file, on_read))


class _Observed(io.RawIOBase):
    def __init__(self, file: BinaryIO, on_read: Callable[[int, bytes], None]) -> None:
        self._file = file
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        offset, data = self._file.tell(), self._file.read(size)
        self._on_read(offset, data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        memoryview(buffer)[: len(data)] = data
        return len(data)
