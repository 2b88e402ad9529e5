"""What the other runners are doing, from their heartbeats: for the progress bar, and for sharing the last items."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from shardrun.job.protocol.heartbeat import Beat
from shardrun.job.protocol.peers import CROWD, Peers
from shardrun.summary import Counts

_READS_PER_SECOND = 4
"""Each runner reads all the others' heartbeats, so the more runners there are, the less often it does."""
_AT_ONCE, _LONGEST_PAUSE = 32, 20.0
_NEAREST = 2
"""So many are read at every turn, so that every runner's silence is timed by someone from its start."""


@dataclass(frozen=True)
class PeerStats:
    runners: int = 0
    workers: int = 0
    held: int = 0
    items: Counts = Counts()
    rows: Counts = Counts()
    """These two hold their rates, and the least that they have settled since this runner's scan ended."""


class PeerWatcher:
    def __init__(self, peers: Peers) -> None:
        self.work = PeerStats()
        self._peers = peers
        self._due = time.monotonic() + _LONGEST_PAUSE * peers.is_crowded  # an array's start is busy enough
        self._counting = False
        self._ring: list[str] = []
        self._unread: list[str] = []
        self._baselines: dict[str, Beat] = {}
        self._beats: dict[str, int] = {}

    def start_counting(self) -> None:
        self._counting = True

    def refresh(self) -> None:
        if time.monotonic() < self._due:
            return
        peers = self._peers
        if not self._unread:
            self._ring = self._unread = peers.neighbours(peers.listed())
        some, self._unread = self._unread[:_AT_ONCE], self._unread[_AT_ONCE:]
        alive = peers.watch(list(dict.fromkeys(self._ring[:_NEAREST] + some)))
        peers.is_crowded |= len(alive) >= CROWD
        pause = min(len(self._ring) / _READS_PER_SECOND, _LONGEST_PAUSE) * len(alive) / max(1, len(some))
        self._due = time.monotonic() + max(0.5, pause)
        if not self._unread:
            self._add_up(
                [peer.beat for peer in map(peers.known.__getitem__, self._ring) if peer.beat and peer.is_beating]
            )

    def _add_up(self, beating: list[Beat]) -> None:
        if self._counting:
            # Count from a beat that is known to be new. From an older one, work in our listings would count twice.
            self._baselines = {beat.id: beat for beat in beating} | self._baselines
        latest = [(beat, base) for name, base in self._baselines.items() if (beat := self._peers.known[name].beat)]
        self.work = PeerStats(
            len(beating),
            sum(beat.workers for beat in beating),
            sum(beat.held for beat in beating),
            _gained([(beat.items, base.items) for beat, base in latest], [beat.items for beat in beating]),
            _gained([(beat.rows, base.rows) for beat, base in latest], [beat.rows for beat in beating]),
        )

    def have_all_beaten(self, runners: Iterable[str]) -> bool:
        """Whether each of these runners has written a heartbeat since it was first asked about."""
        moved = []
        for name in runners:
            beat = self._peers.known[name].beat if name in self._peers.known else None
            moved.append(beat is not None and self._beats.setdefault(name, beat.beat) != beat.beat)
        return all(moved)

    def forget_beats(self) -> None:
        self._beats.clear()


def _gained(pairs: list[tuple[Counts, Counts]], alive: list[Counts]) -> Counts:
    done = sum(now.done - then.done for now, then in pairs)
    failed = sum(now.failed - then.failed for now, then in pairs)
    return Counts(done=done, failed=failed, per_second=sum(each.per_second for each in alive))
