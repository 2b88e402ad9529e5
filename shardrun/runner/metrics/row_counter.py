"""Estimate the job's rows for the bar: count them in OUT now and then, and add what runners have done since."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from shardrun.errors import ShardrunError
from shardrun.job.kind import Job
from shardrun.job.sinks.checkpoints import Tally
from shardrun.job.sinks.counting import Census
from shardrun.runner.events import JobState
from shardrun.runner.piece_tracker import PieceTracker
from shardrun.summary import Counts
from shardrun.util.logs import start_thread

_SHORTEST_PAUSE = 10.0
_SHARE_OF_TIME = 1 / 100


class RowCounter:
    """Counts in a thread of its own, so that the runner's loop never waits for storage."""

    def __init__(self, job: Job, sizes: Callable[[], Mapping[str, int | None]], own: PieceTracker) -> None:
        self.is_only_progress = job.cutters.are_joined
        """Whether the job's results are counted in items, since each is joined from its parts."""
        self._job = job
        self._sizes = sizes
        self._own = own
        self._pieces: dict[str, tuple[int, int]] = {}
        self._total: int | None = None
        self._done = self._failed = 0
        self._others_then = Counts()
        self._thread: threading.Thread | None = None
        self._census: Census | None = None
        self._due = 0.0

    def estimate(self, job: JobState) -> Counts:
        news, self._own.news = self._own.news, {}
        self._take(news)
        if census := self._census:
            self._census, self._total, self._others_then = None, census.total, job.others.rows
            self._take({piece: each for piece, each in census.tallies.items() if self._is_further(piece, each)})
        elif not job.scanning and time.monotonic() >= self._due and not (self._thread and self._thread.is_alive()):
            if self._thread is None and (sizes := self._sizes().values()) and None not in sizes:
                self._total = sum(size or 0 for size in sizes)
            self._thread = start_thread("rows", lambda: self._count(max(1, job.others.runners / 8)))
        done = self._done + job.others.rows.done - self._others_then.done
        failed = self._failed + job.others.rows.failed - self._others_then.failed
        if self._total is not None:
            done = min(done, self._total - (failed := min(failed, self._total)))
        return self._named(Counts(total=self._total, done=done, failed=failed))

    def count(self, sizes: Mapping[str, int | None], fresh: bool, sweep: bool) -> Counts | None:
        """Count the rows in OUT now, in the calling thread."""
        census = self._job.sink.count(sizes, fresh, sweep)
        return self._named(census.counts) if census else None

    def _named(self, counts: Counts) -> Counts:
        return replace(counts, unit=self._job.cutters.unit or self._job.unit, piece=self._job.source.claimed_unit)

    def _is_further(self, piece: str, tally: Tally) -> bool:
        """Whether OUT shows at least as many of a piece's rows as our workers have reported. It may lag."""
        return tally.done + tally.failed >= sum(self._pieces.get(piece, ()))

    def _take(self, tallies: Mapping[str, Tally]) -> None:
        for piece, tally in tallies.items():
            done, failed = self._pieces.get(piece, (0, 0))
            self._pieces[piece] = tally.done, tally.failed
            self._done, self._failed = self._done + tally.done - done, self._failed + tally.failed - failed

    def _count(self, crowd: float) -> None:
        started = time.monotonic()
        with contextlib.suppress(ShardrunError):  # the claimer meets the same fault, and says so
            self._census = self._job.sink.count(self._sizes())
        self._due = time.monotonic() + crowd * max(_SHORTEST_PAUSE, (time.monotonic() - started) / _SHARE_OF_TIME)
