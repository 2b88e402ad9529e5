"""Read a table or an archive that must not change meanwhile, and hash its content."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import BinaryIO

from shardrun.errors import UsageError
from shardrun.inputs.tables.streams import BLOCK, borrowed
from shardrun.inputs.version import Version
from shardrun.storage import Storage


@contextlib.contextmanager
def open_unchanged(
    storage: Storage, name: str, version: Version, is_intact: Callable[[], bool] = lambda: False
) -> Iterator[BinaryIO]:
    """Open an input. If its version moves, reading raises, unless `is_intact` finds the wanted bytes unchanged.

    Every read is checked, since a result may be in a checkpoint long before the last read.
    """
    known = version

    def check(*_: object) -> None:
        nonlocal known
        if (now := Version.of(storage, name)) != known:
            if now.size < version.size or not is_intact():
                raise UsageError(
                    f"{name} has changed, or was touched, while in use.\n"
                    "Run the job again: it goes on if it can, and says what to do if not."
                )
            known = now

    check()
    with storage.open(name) as file:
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
