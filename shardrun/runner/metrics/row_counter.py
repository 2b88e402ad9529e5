"""The whole job's rows, for the bar: counted in OUT now and then, plus what this runner and others have done since."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping

from shardrun.errors import ShardrunError
from shardrun.job.output_kinds import piece_outputs_of
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.sinks.checkpoints import Tally
from shardrun.job.sinks.counting import Census, count_rows
from shardrun.runner.events import JobState
from shardrun.runner.metrics.peer_stats import PeerStats
from shardrun.runner.piece_tracker import PieceTracker
from shardrun.storage import RetryingStorage
from shardrun.summary import RowCounts
from shardrun.util.logs import start_thread

_SHORTEST_PAUSE = 10.0
_SHARE_OF_TIME = 1 / 100


class RowCounter:
    """For the runner's loop. The counting is done in a thread."""

    def __init__(
        self,
        storage: RetryingStorage,
        manifest: Manifest,
        sizes: Callable[[], Mapping[str, int | None]],
        own: PieceTracker,
    ) -> None:
        self._manifest = manifest
        self._storage = storage
        self._sizes = sizes
        self._own = own
        self._pieces: dict[str, tuple[int, int]] = {}
        self._total: int | None = None
        self._done = self._failed = 0
        self._others_then = PeerStats()
        self._thread: threading.Thread | None = None
        self._census: Census | None = None
        self._due = 0.0

    def estimate(self, job: JobState) -> RowCounts:
        news, self._own.news = self._own.news, {}
        self._take(news)
        if census := self._census:
            self._census, self._total, self._others_then = None, census.total, job.others
            self._take({piece: each for piece, each in census.tallies.items() if self._is_further(piece, each)})
        elif not job.scanning and time.monotonic() >= self._due and not (self._thread and self._thread.is_alive()):
            if self._thread is None and None not in (sizes := self._sizes().values()):
                self._total = sum(size or 0 for size in sizes)
            self._thread = start_thread("rows", lambda: self._count(max(1, job.others.runners / 8)))
        done = self._done + job.others.rows_done - self._others_then.rows_done
        failed = self._failed + job.others.rows_failed - self._others_then.rows_failed
        if self._total is not None:
            done = min(done, self._total - (failed := min(failed, self._total)))
        return RowCounts(self._manifest.unit, self._total, done, failed, self._manifest.claimed_unit)

    def of(self, census: Census) -> RowCounts:
        return RowCounts(self._manifest.unit, census.total, census.done, census.failed, self._manifest.claimed_unit)

    def count(self, sizes: Mapping[str, int | None], fresh: bool = False, sweep: bool = False) -> Census:
        return count_rows(self._storage, piece_outputs_of(self._storage, self._manifest), sizes, fresh, sweep)

    def _is_further(self, piece: str, tally: Tally) -> bool:
        """OUT lags behind what our own workers have told us."""
        return tally.done + tally.failed >= sum(self._pieces.get(piece, ()))

    def _take(self, tallies: Mapping[str, Tally]) -> None:
        for piece, tally in tallies.items():
            done, failed = self._pieces.get(piece, (0, 0))
            self._pieces[piece] = tally.done, tally.failed
            self._done, self._failed = self._done + tally.done - done, self._failed + tally.failed - failed

    def _count(self, crowd: float) -> None:
        started = time.monotonic()
        with contextlib.suppress(ShardrunError):  # the claimer meets the same fault, and says so
            self._census = self.count(self._sizes())
        self._due = time.monotonic() + crowd * max(_SHORTEST_PAUSE, (time.monotonic() - started) / _SHARE_OF_TIME)
