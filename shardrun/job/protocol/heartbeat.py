"""A runner's heartbeat. One write keeps all its claims alive, however long an item takes."""

import json
import os
import re
import socket
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any, Self

from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage
from shardrun.summary import Counts, Tokens

RUNNER_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_HEAD = b'{"checksum": "%08x", '


def new_runner_id() -> str:
    host = re.sub(r"[^A-Za-z0-9-]", "", socket.gethostname().split(".")[0]).strip("-")[:40] or "host"
    return f"{host}-{os.getpid()}-{os.urandom(4).hex()}"


@dataclass
class Beat:
    """A heartbeat's content. The protocol needs `beat`, `stale_after` and `state`; the rest is for display."""

    id: str
    stale_after: float
    beat: int = 0
    state: str = "running"
    """"running", "waiting" (for other runners' items) or "ended"."""
    host: str = ""
    pid: int = 0
    model: str = ""
    """The digest of this runner's manifest."""
    filter: str = ""
    """The digest of the arguments that chose its items."""
    reads: str = ""
    """Where it sees IN. Releases that keep no records of their inputs leave it out."""
    devices: list[str] = field(default_factory=list)
    workers: int = 0
    total: int = 0
    held: int = 0
    done: int = 0
    failed: int = 0
    items_per_second: float = 0.0
    rows_done: int | None = None
    """Where the items are pieces: the rows or files in them."""
    rows_failed: int = 0
    rows_per_second: float = 0.0
    started: float = 0.0
    """The runner's own wall clock, never compared with another's by the protocol."""
    first_beat_at: float = 0.0
    """On OUT's clock. The first heartbeat itself cannot say it."""
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def earliest(self) -> float:
        """A time before it read any input, both on OUT's clock and on its own."""
        return min(self.started, self.first_beat_at)

    @property
    def items(self) -> Counts:
        return Counts(total=self.total, done=self.done, failed=self.failed, per_second=self.items_per_second)

    @property
    def rows(self) -> Counts:
        return Counts(done=self.rows_done or 0, failed=self.rows_failed, per_second=self.rows_per_second)

    @property
    def tokens(self) -> Tokens:
        counts = self.details.get("counts", {})
        return Tokens(counts.get("prompt_tokens", 0), counts.get("completion_tokens", 0))

    def encode(self) -> bytes:
        body = json.dumps(vars(self)).encode()[1:]
        return _HEAD % zlib.crc32(body) + body

    @classmethod
    def decode(cls, data: bytes | None) -> Self | None:
        """Return None for a heartbeat that is missing, or was caught half overwritten."""
        body = (data or b"")[len(_HEAD % 0) :].rstrip()
        if not data or not data.startswith(_HEAD % zlib.crc32(body)) or (record := layout.parse(data)) is None:
            return None
        return cls(**{each.name: record[each.name] for each in fields(cls) if each.name in record})


class Heartbeat:
    def __init__(self, storage: RetryingStorage, beat: Beat, clock: Callable[[], float] = time.monotonic) -> None:
        self.content = beat
        self._storage = storage
        self._clock = clock
        self._born = clock()
        self._size = 1024
        self._last = (self._born, 0.0)  # the clock and the stopwatch at the latest beat

    @property
    def interval(self) -> float:
        """Seconds between beats: short at first, so that `status` and other runners soon know the rate."""
        return min(self.content.stale_after / 4, 1.0 if self._clock() - self._born < 60 else 10.0)

    def beat(self) -> None:
        self.content.beat += 1
        self.content.seconds = round(self._clock() - self._born, 3)
        data = self.content.encode()
        while self._size <= len(data):
            self._size *= 2
        # Padded, so that it overwrites all of the last one, and seldom needs more space on a full disk.
        self._storage.overwrite(layout.heartbeat(self.content.id), data.ljust(self._size - 1) + b"\n")
        self._last = (self._clock(), self.stopwatch())

    def stopwatch(self) -> float:
        """Seconds on which to time other runners' silence. It stands still while this runner's own beat is late.

        When the storage or this machine stalls, everyone looks silent, and that time must count against no one.
        """
        then, reading = self._last
        return reading + min(self._clock() - then, 1.5 * self.interval)
