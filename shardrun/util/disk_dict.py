"""The one store for values that memory should not hold: a dict that overflows into a temporary SQLite database."""

import contextlib
import pickle
import sys
import tempfile
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterator, MutableMapping
from itertools import chain
from pathlib import Path
from typing import Any, Generic, TypeVar

from shardrun.errors import ShardrunError, TempFolderError, UsageError

K = TypeVar("K", int, bytes)
V = TypeVar("V")

MOST_HELD = 4 << 20
_ENTRY_BYTES = 100
_SETUP = """
PRAGMA page_size = 16384; PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA secure_delete = OFF;
CREATE TABLE entries (key PRIMARY KEY, value)
"""
_UPSERT = "INSERT INTO entries VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value"


class DiskDict(MutableMapping[K, V]):
    """A mapping that holds copies of its values, and iterates in the order of its keys. Threads may share it.

    Beyond `most_held` bytes, the values go to a file in `folder`, by default TMPDIR. The file has no name, so a killed
    process leaves nothing behind, and no other process can write what is unpickled here.
    """

    def __init__(self, most_held: float = MOST_HELD, folder: Path | None = None) -> None:
        self._most_held, self._folder = most_held, folder
        self._held: dict[K, bytes] = {}
        self._held_bytes = self._count = 0
        self._database: Any = None
        self._last_on_disk: K | None = None
        self._failure: ShardrunError | None = None
        self._lock = threading.RLock()

    def __del__(self) -> None:
        if self._database:
            self._database.close()

    @property
    def is_on_disk(self) -> bool:
        return self._database is not None

    def __len__(self) -> int:
        return self._count

    def __contains__(self, key: Any) -> bool:
        return self._find(key) is not None

    def __getitem__(self, key: K) -> V:
        if (data := self._find(key)) is None:
            raise KeyError(key)
        value: V = pickle.loads(data)
        return value

    def __setitem__(self, key: K, value: V) -> None:
        data = pickle.dumps(value)
        with self._lock:
            if self._held_bytes > self._most_held:
                self._spill()
            self._count += self._find(key) is None
            self._held[key] = data
            self._held_bytes += len(data) + _ENTRY_BYTES

    def __delitem__(self, key: K) -> None:
        with self._lock:
            if key not in self:
                raise KeyError(key)
            self._count -= 1
            self._held.pop(key, None)
            if self._database:
                with self._on_disk() as database:
                    database.execute("DELETE FROM entries WHERE key = ?", (key,))

    def __iter__(self) -> Iterator[K]:
        return (key for key, _ in self._entries())

    def scan(self) -> Iterator[V]:
        """Yield the values in order. It is quicker than `values`, which looks each one up."""
        return (pickle.loads(data) for _, data in self._entries())

    def groups(self, most_bytes: float, most_values: float) -> Iterator[list[V]]:
        """Yield the values in order, in lists that end once they reach either limit."""
        group, size = list[V](), 0
        for _, data in self._entries():
            group.append(pickle.loads(data))
            size += len(data)
            if size >= most_bytes or len(group) >= most_values:
                yield group
                group, size = [], 0
        if group:
            yield group

    def _find(self, key: K) -> bytes | None:
        data = self._held.get(key)
        if data is None and self._last_on_disk is not None and key <= self._last_on_disk:
            with self._lock, self._on_disk() as database:
                (data,) = database.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone() or [None]
        return data

    def _entries(self) -> Iterator[tuple[K, bytes]]:
        if not self._database:
            yield from sorted(self._held.items())
            return
        self._spill()
        with self._on_disk() as database:
            yield from database.execute("SELECT key, value FROM entries ORDER BY key")

    def _spill(self) -> None:
        with self._lock, self._on_disk() as database:
            database.executemany(_UPSERT, self._held.items())
            (self._last_on_disk,) = database.execute("SELECT max(key) FROM entries").fetchone()
            self._held, self._held_bytes = {}, 0  # only now, since `_find` looks there without the lock

    @contextlib.contextmanager
    def _on_disk(self) -> Iterator[Any]:
        """Give the database, which is made at first use. It has no journal, so after one failure every use fails."""
        import sqlite3

        if self._failure:
            raise self._failure
        try:
            if not self._database:
                with tempfile.NamedTemporaryFile(dir=self._folder, prefix=".shardrun-") as file:
                    address = f"{Path(file.name).as_uri()}?nolock=1"  # many network filesystems have no locks
                    if sys.platform == "darwin":  # Apple's SQLite gives up on a file that others unlink
                        address, self._folder = "", None  # so it makes its own in TMPDIR, which is on disk there
                    self._database = sqlite3.connect(address, uri=True, check_same_thread=False)
                    self._database.executescript(_SETUP)
                    self._database.execute(f"PRAGMA cache_size = -{min(2000, 256 + self._most_held // 1024):.0f}")  # kB
            yield self._database
        except (OSError, sqlite3.DatabaseError) as error:
            self._failure = cannot_write(error, self._folder)
            raise self._failure from None


class Spool(DiskDict[int, V]):
    """Values that wait in the order in which they were added, with little held in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__(128 << 10, folder)

    def add(self, value: V) -> None:
        self[self._count] = value


class Buckets(Generic[V]):
    """Values that are added in any order, and taken a bucket at a time. Beyond a few megabytes they wait on disk."""

    def __init__(self) -> None:
        self._held: dict[Hashable, list[V]] = defaultdict(list)
        self._held_bytes = 0
        self._blocks: dict[Hashable, list[int]] = defaultdict(list)
        self._spool = Spool[list[V]]()

    def __contains__(self, bucket: Hashable) -> bool:
        return bucket in self._held or bucket in self._blocks

    def names(self) -> list[Hashable]:
        return list(self._blocks | self._held)

    def add(self, bucket: Hashable, value: V, size: int) -> None:
        """`size` is about how many bytes the value takes."""
        self._held[bucket].append(value)
        self._held_bytes += size
        if self._held_bytes > 2 * MOST_HELD:
            for name, values in self._held.items():
                self._blocks[name].append(len(self._spool))
                self._spool.add(values)
            self._held, self._held_bytes = defaultdict(list), 0

    def take(self, bucket: Hashable) -> Iterator[V]:
        blocks = map(self._spool.__getitem__, self._blocks.pop(bucket, ()))
        return chain(chain.from_iterable(blocks), self._held.pop(bucket, ()))


def cannot_write(error: Exception, folder: Path | None = None) -> ShardrunError:
    """Explain a failure of a temporary file. `folder` is that of a file that the user named, or None for TMPDIR."""
    cause = getattr(error, "strerror", None) or error
    if folder:
        return UsageError(f"Cannot write in {folder}: {cause}. Name a file on another disk.")
    return TempFolderError(
        f"Cannot keep temporary data in {tempfile.tempdir or 'any folder'}: {cause}.\n"
        "Set TMPDIR to a folder with room, then run the same command again."
    )
