"""Notice that a table or an archive changes: by its size and time, and by a hash of its content."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import BinaryIO, Self

from shardrun.errors import UsageError
from shardrun.inputs.follow import signature
from shardrun.inputs.tables.streams import BLOCK, borrowed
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
            yield file if storage.whole_files else borrowed(file, check)
        check()


class ContentHash:
    """The SHA-256 of a file. What is read in order through `file` need not be read again."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = borrowed(file, self._take)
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
