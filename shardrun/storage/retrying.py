"""OUT as the protocol sees it: a passing fault is waited out, and a lasting one stops the run and blames no item."""

import contextlib
import errno
import io
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO, TypeVar

from shardrun.errors import ShardrunError, StorageError, UsageError
from shardrun.storage.base import Info, Listing, Storage
from shardrun.util.logs import inherit_logger

T = TypeVar("T")
R = TypeVar("R")

FAULTS = frozenset({errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE, errno.EACCES})
"""Errors that are the storage's and not an item's, even when a handler meets them while writing its result."""

_PAUSES = (0.05, 0.2, 0.5, 1.0)


class RetryingStorage:
    """Raises `StorageError`, or `UsageError` for a lack of permission. Only a name too long stays an `OSError`."""

    def __init__(self, raw: Storage, sleep: Callable[[float], None] = time.sleep) -> None:
        self.raw = raw
        self.location = raw.location
        self._sleep = sleep
        self._pooled = pooled = threading.local()
        log_as_the_caller = inherit_logger()

        def on_start() -> None:
            pooled.inside = True
            log_as_the_caller()

        self._threads = ThreadPoolExecutor(raw.parallel, "storage", on_start)  # it starts them only when they are used

    def retry(self, call: Callable[..., T], *arguments: object) -> T:
        tries = 0
        while True:
            try:
                return call(*arguments)
            except OSError as error:
                if error.errno == errno.ENAMETOOLONG:
                    raise
                # EACCES too can pass: another user has made a folder, and is about to open it to the group.
                if tries == len(_PAUSES):
                    raise self.explain(error) from None
            self._sleep(_PAUSES[tries])
            tries += 1

    def explain(self, error: OSError) -> ShardrunError:
        cause = error.strerror or str(error)
        if error.errno in (errno.EACCES, errno.EPERM, errno.ENOTDIR):
            return UsageError(f"Cannot use {error.filename or self.location}: {cause}.\n{self.raw.access_advice}")
        fix = "Make room" if error.errno in (errno.ENOSPC, errno.EDQUOT) else "Wait until the storage is well"
        return StorageError(f"Cannot use {self.location}: {cause}.\n{fix}, then run the same command again.")

    def map(self, call: Callable[[T], R], values: Iterable[T]) -> list[R]:
        """Apply a function that calls the storage, from several threads where the calls are slow."""
        values = list(values)
        # Were the pool's own threads to queue work and wait for it, none might be left to do it.
        if self.raw.parallel == 1 or len(values) < 2 or hasattr(self._pooled, "inside"):
            return [call(value) for value in values]
        return list(self._threads.map(call, values))

    def verify(self, scratch_key: str) -> None:
        self.retry(self.raw.verify, scratch_key)

    def list(self, folder: str, fresh: bool = False) -> Listing:
        if fresh:
            self.raw.refresh(folder)
        return self.retry(self.raw.list, folder)

    def info(self, key: str) -> Info | None:
        return self.retry(self.raw.info, key)

    def exists(self, key: str) -> bool:
        return self.retry(self.raw.exists, key)

    def read(self, key: str) -> bytes | None:
        return self.retry(self.raw.read, key)

    def open(self, key: str) -> BinaryIO:
        """A file that is missing looks empty."""

        def attempt() -> BinaryIO:
            with contextlib.suppress(FileNotFoundError):
                return self.raw.open(key)
            return io.BytesIO()

        return self.retry(attempt)

    def first_line(self, key: str) -> bytes:
        def read() -> bytes:
            with self.open(key) as file:
                return file.readline()

        return self.retry(read)

    def peek(self, key: str) -> bytes | None:
        """Read another runner's file, once. One that cannot be read looks empty."""
        try:
            return self.raw.read(key)
        except OSError:
            return b""

    def create(self, key: str, data: bytes, marker: bool = False) -> bool:
        try:
            return self.raw.create_marker(key, data) if marker else self.raw.create(key, data)
        except OSError:
            # The call may have worked, and only its reply been lost.
            return self.retry(lambda: self.raw.create(key, data) or (bool(data) and self.raw.read(key) == data))

    def overwrite(self, key: str, data: bytes) -> None:
        self.retry(self.raw.overwrite, key, data)

    def remove(self, key: str) -> None:
        self.retry(self.raw.remove, key)

    def remove_tree(self, key: str) -> None:
        self.retry(self.raw.remove_tree, key)

    def move(self, key: str, to: str) -> bool:
        return self.retry(self.raw.move, key, to)

    def remove_if_allowed(self, key: str, tree: bool = False) -> bool:
        """Remove a leftover. Return False if it is another user's, in a sticky or a private folder."""
        try:
            (self.raw.remove_tree if tree else self.raw.remove)(key)
        except OSError as error:
            if isinstance(error, PermissionError) and not self.raw.whole_files:
                return False
            (self.remove_tree if tree else self.remove)(key)
        return True

    def publish(self, draft: str, key: str, replace: bool = False) -> bool:
        return self.retry(self.raw.publish, draft, key, replace)

    def put(self, draft: str, key: str, data: bytes, replace: bool = False) -> bool:
        """Publish a record. Each try writes it anew, since a runner that finishes the job may clear the draft."""

        def attempt() -> bool:
            self.raw.write_draft(draft, data)
            return self.raw.publish(draft, key, replace)

        return self.retry(attempt)
