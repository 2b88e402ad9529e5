"""Hold the lines that a runner's workers have finished, and publish them as checkpoints.

The runner does this, and not the worker, which may crash, be killed, or sit in a call that holds the GIL.
"""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from shardrun.formats.piece_file import Line
from shardrun.job.sinks.checkpoints import Checkpoints, Tally
from shardrun.storage import RetryingStorage

INTERVAL = 9.5
"""The longest that a finished line waits. What is left of ten seconds is for the writing."""


@dataclass(eq=False)
class _OpenPiece:
    plan: str
    saving: threading.Lock
    tally: Tally = field(default_factory=Tally)
    unsaved: list[tuple[float, bytes]] = field(default_factory=list)
    """Records, each with the time when it came."""
    checkpoints: int = 0


class CheckpointWriter:
    """Holds each piece's lines until it is `published`, or its claim is released, which calls `close`.

    Only `tend`, `remove_void` and `close` call the storage, and they may run in any thread. One thread calls the rest.
    """

    def __init__(
        self,
        storage: RetryingStorage,
        checkpoints: Checkpoints,
        is_published: Callable[[str], bool],
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.most_unsaved = math.inf
        """A piece's lines are saved early once they have so many bytes."""
        self._storage = storage
        self._checkpoints = checkpoints
        self._is_published = is_published
        self._clock = clock or time.monotonic
        self._open: dict[str, _OpenPiece] = {}
        self._void: dict[str, int] = {}

    def resume(self, output: str, plan: str, tally: Tally, checkpoints: int) -> None:
        """Note that a worker has begun the piece from saved lines."""
        piece = self._piece(output, plan)
        if piece.plan != plan:  # its input has changed, so what waits here is of no use
            self._open[output] = piece = _OpenPiece(plan, piece.saving, checkpoints=piece.checkpoints)
        piece.tally, piece.checkpoints = tally, max(piece.checkpoints, checkpoints)

    def plan_of(self, output: str) -> str | None:
        piece = self._open.get(output)
        return piece.plan if piece else None

    def add(self, output: str, plan: str, records: bytes, done: int, errors: tuple[Line, ...] = ()) -> Tally:
        piece = self._piece(output, plan)
        piece.tally = piece.tally.plus(done, errors)  # first, so that no header leaves out its own records
        if records:
            piece.unsaved.append((self._clock(), records))
        return piece.tally

    def unsaved(self, output: str) -> bytes:
        """Return the records that are in no checkpoint yet, for the next worker that is given the piece."""
        piece = self._open.get(output)
        return b"".join(records for _, records in piece.unsaved[:]) if piece else b""

    @property
    def is_behind(self) -> bool:
        """Whether lines come faster than they are saved. Any thread may ask."""
        sizes = (sum(len(each) for _, each in piece.unsaved[:]) for piece in list(self._open.values()))
        return any(size > 2 * self.most_unsaved for size in sizes)

    def published(self, output: str) -> None:
        if (piece := self._open.pop(output, None)) and piece.checkpoints:
            self._void[output] = piece.checkpoints

    def tend(self) -> None:
        """Save the lines that are due, and remove void checkpoints. Call this several times a second."""
        due = self._clock() - INTERVAL
        pieces = [pair for pair in list(self._open.items()) if self._is_due(pair[1].unsaved[:], due)]
        self._storage.map(lambda pair: self._save(*pair), pieces)
        self.remove_void()

    def remove_void(self) -> None:
        for output, count in list(self._void.items()):
            if self._is_published(output):  # if it has been set aside, these numbers may hold its reused lines
                self._checkpoints.remove(output, range(1, count + 1))
            self._void.pop(output, None)

    def close(self, output: str) -> None:
        if piece := self._open.pop(output, None):
            self._save(output, piece)

    def _is_due(self, unsaved: list[tuple[float, bytes]], due: float) -> bool:
        return bool(unsaved) and (unsaved[0][0] <= due or sum(len(each) for _, each in unsaved) > self.most_unsaved)

    def _piece(self, output: str, plan: str) -> _OpenPiece:
        return self._open.get(output) or self._open.setdefault(output, _OpenPiece(plan, threading.Lock()))

    def _save(self, output: str, piece: _OpenPiece) -> None:
        with piece.saving:
            if taken := piece.unsaved[:]:
                records = b"".join(records for _, records in taken)
                piece.checkpoints = self._checkpoints.add(output, piece.plan, piece.tally, records, piece.checkpoints)
                del piece.unsaved[: len(taken)]
                # If we were taken for dead, another runner may have published it, and swept for the last time.
                if self._is_published(output):
                    self._checkpoints.remove(output, range(1, piece.checkpoints + 1))
