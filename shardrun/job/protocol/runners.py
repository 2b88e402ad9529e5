"""The job's runners at a glance, for those who cannot wait to judge them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from shardrun.job.protocol import layout, local_lock
from shardrun.job.protocol.heartbeat import RUNNER_ID, Beat
from shardrun.storage import RetryingStorage


@dataclass
class RunnerStatus:
    beat: Beat
    state: str
    """The heartbeat's own, or "stale" for a runner that went silent without ending."""
    silent_for: float

    @property
    def is_alive(self) -> bool:
        return self.state in ("running", "waiting")


def read_runners(
    storage: RetryingStorage, fresh: bool = False, only: Sequence[str] | None = None
) -> list[RunnerStatus]:
    """Read every runner's heartbeat. Staleness is judged by file times, so no result may depend on it."""

    def sight(runner: str) -> RunnerStatus | None:
        key = layout.heartbeat(runner)
        beat = Beat.decode(storage.peek(key)) or Beat.decode(storage.peek(key))  # once more if caught mid-write
        if beat is None or beat.state == "ended":
            return RunnerStatus(beat, "ended", 0.0) if beat else None
        silent_for = max(0.0, time.time() - info.modified) if (info := storage.info(key)) else 0.0
        beat.first_beat_at = info.modified if info and beat.beat == 1 else beat.first_beat_at
        gone = silent_for > beat.stale_after or local_lock.is_held(runner) is False
        return RunnerStatus(beat, "stale" if gone else beat.state, silent_for)

    names = filter(RUNNER_ID.fullmatch, storage.list(layout.RUNNERS, fresh).files) if only is None else only
    return sorted(filter(None, storage.map(sight, names)), key=lambda each: each.beat.started)
