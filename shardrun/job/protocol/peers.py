"""Judge whether other runners are gone, by this runner's stopwatch and never by a wall clock or a file's time."""

import bisect
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from shardrun.job.protocol import layout, local_lock
from shardrun.job.protocol.heartbeat import RUNNER_ID, Beat
from shardrun.storage import RetryingStorage

CROWD = 8
"""A runner is in a crowd once it knows of so many others. They then share their listings."""


@dataclass
class Peer:
    """Another runner. Times are on our stopwatch."""

    beat: Beat | None = None
    """The latest heartbeat that could be read."""
    first: Beat | None = None
    unchanged_since: float = 0.0
    unreadable_since: float | None = None
    gone: bool = False

    @property
    def has_beaten(self) -> bool:
        return self.beat is not None and self.first is not None and self.beat.beat != self.first.beat

    @property
    def is_beating(self) -> bool:
        return self.has_beaten and not self.gone


class Peers:
    def __init__(
        self,
        storage: RetryingStorage,
        runner: str,
        stale_after: float,
        stopwatch: Callable[[], float] = time.monotonic,
        is_held: Callable[[str], bool | None] = local_lock.is_held,
    ) -> None:
        self.known: dict[str, Peer] = {}
        self.is_crowded = False
        self._storage = storage
        self._runner = runner
        self._stale_after = stale_after
        self._stopwatch = stopwatch
        self._is_held = is_held
        self._ownerless_since: dict[str, float] = {}

    def is_gone(self, runner: str) -> bool:
        """Read the runner's heartbeat now, and judge. A mistake costs time, never data."""
        peer = self.known.setdefault(runner, Peer())
        if peer.beat and peer.beat.state == "ended":
            return True
        # A silence lasts from after the read that began it until before the read that ends it.
        before = self._stopwatch()
        beat = Beat.decode(self._storage.peek(layout.heartbeat(runner)))
        after = self._stopwatch()
        if beat is None:
            if peer.unreadable_since is None:
                peer.unreadable_since = after
            silence = before - peer.unreadable_since
        else:
            if peer.beat is None or peer.beat.beat != beat.beat:
                peer.unchanged_since = after
            peer.beat, peer.first, peer.unreadable_since = beat, peer.first or beat, None
            silence = before - peer.unchanged_since
        timeout = peer.beat.stale_after if peer.beat else self._stale_after
        peer.gone = silence >= timeout or (beat is not None and beat.state == "ended") or self._is_held(runner) is False
        return peer.gone

    def was_gone(self, runner: str) -> bool:
        return runner in self.known and self.known[runner].gone

    def neighbours(self, runners: Iterable[str]) -> list[str]:
        """Put those that are not known to be gone in a ring, and start after this one: each starts elsewhere."""
        others = sorted(name for name in runners if name and name != self._runner and not self.was_gone(name))
        first = bisect.bisect(others, self._runner)
        return others[first:] + others[:first]

    def listed(self, fresh: bool = False) -> list[str]:
        return [name for name in self._storage.list(layout.RUNNERS, fresh).files if RUNNER_ID.fullmatch(name)]

    def watch(self, runners: list[str]) -> list[Peer]:
        """Read their heartbeats, so that timeouts pass while this runner works. Return those that are not gone."""
        self._storage.map(self.is_gone, runners)
        return [self.known[name] for name in runners if not self.known[name].gone]

    def look_around(self, fresh: bool = False) -> list[Peer]:
        """Watch all the others, even those found gone before, since one may have been only frozen."""
        return self.watch([name for name in self.listed(fresh) if name != self._runner])

    def is_abandoned(self, placeholder: str) -> bool:
        """Judge a placeholder that names no one: its maker is about to write its name, or died just before that."""
        now = self._stopwatch()
        if placeholder not in self._ownerless_since:
            self._ownerless_since[placeholder] = now
            return False
        if now - self._ownerless_since[placeholder] >= self._stale_after:
            return True
        # Its maker wrote a heartbeat first.
        return all(self.is_gone(name) for name in self.listed(fresh=True) if name != self._runner)

    def has_owner(self, placeholder: str) -> None:
        """Reset the placeholder's ownerless timer: it named a runner, or was not there."""
        self._ownerless_since.pop(placeholder, None)

    def wait_for_verdicts(self, sleep: Callable[[float], None] = time.sleep) -> list[Beat]:
        """Return the runners that live, once each of the others is known to be gone. That can take a timeout."""
        while True:
            peers = self.look_around(fresh=True)
            living = [peer.beat for peer in peers if peer.beat and (peer.is_beating or self._is_held(peer.beat.id))]
            if len(living) == len(peers):
                return living
            sleep(0.3)
