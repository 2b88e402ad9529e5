"""Checking IN, and planning, are claimed work: one runner does it for all who wait, and is taken over if it dies."""

import itertools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

from shardrun.errors import ShardrunError, UnfinishedError
from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.runners import read_runners
from shardrun.job.protocol.session import Session
from shardrun.storage import RetryingStorage, join
from shardrun.util.logs import inherit_logger, log

T = TypeVar("T")
R = TypeVar("R")

FEW_FILES = 2000
"""So many are looked at without a claim, so that a run with nothing to do writes nothing."""
_STEP, _READERS = 256, 4
_LONGEST_PAUSE = 10.0
_ASKED_IN_A_CROWD = 32


class _OvertakenError(Exception):
    """We were taken for dead, and another runner has made our check."""


class Checks:
    """The job's checks are numbered. Each leaves a record of what it was about, and of how many items were open.

    In any other `folder`, all turns are about one thing, and only the last two records are kept.
    """

    def __init__(self, session: Session, stopped: threading.Event, folder: str = layout.CHECKS) -> None:
        self._folder = folder
        self._unread: int | None = None
        self._waits = itertools.count()
        self._session, self._storage, self._stopped = session, session.storage, stopped
        self._outputs = Outputs(session.storage, session.id)
        self._claims = session.claims_on(self._outputs)
        self._held: str | None = None

    def others_are_at_work(self) -> bool:
        """Whether a runner with our items and our model has got past its first check. A mistake only costs time."""
        own, peers = self._session.beat, self._session.peers
        some = peers.neighbours(peers.listed())[: _ASKED_IN_A_CROWD if peers.is_crowded else None]
        seen = (each for at in range(0, len(some), 4) for each in read_runners(self._storage, only=some[at : at + 4]))
        beats = (each.beat for each in seen if each.is_alive)
        return any((beat.filter, beat.model) == (own.filter, own.model) and (beat.held or beat.done) for beat in beats)

    def share(self, about: object, check: Callable[[], R]) -> R:
        """Return what `check` does, or what another runner's does that is `about` the same, and begins after this."""
        try:
            self._session.register()
        except ShardrunError as error:
            if self._session.has_heartbeat or isinstance(error, UnfinishedError):
                raise
            return check()  # rerunning a finished job needs no write access
        self._unread, pause, step = None, 0.0, 0.3 if self._session.peers.is_crowded else 0.02
        while (found := self.poll(about, check, is_rare=pause > 2)) is None:
            if pause and self._folder == layout.CHECKS:
                log.info("Another runner is checking the inputs. Waiting for it.", extra={"once": True})
            self.pause(pause := min(pause + step, 100 * step, _LONGEST_PAUSE))
        return found

    def poll(self, about: object, check: Callable[[], R], is_rare: bool = False) -> R | None:
        """Return a result that is new, and was begun after the first call. Return None if another runner is at it."""
        topic = layout.digest(json.dumps([self._session.beat.filter, about]))
        survey = self._outputs.survey(self._folder, fresh=True)
        numbers = sorted(int(name) for name in survey.names if name.isdecimal())
        number = max(numbers, default=-1) + 1
        placeholders = survey.claims.get(f"{number:05}", [])
        unread = number + bool(placeholders) if self._unread is None else self._unread
        self._unread = max(unread, number)
        for at in [at for at in reversed(numbers) if at >= unread]:
            if (record := layout.parse(self._storage.read(self._key(at))) or {}).get("about") == topic:
                return cast(R, record["open"])
        if placeholders and self._session.peers.is_crowded and not is_rare and next(self._waits) % 4:
            return None  # with so many asking, each need judge the holder only now and then
        if (found := self._try(self._key(number), placeholders, topic, check)) is not None:
            self._unread = number + 1
            if self._folder != layout.CHECKS:
                self._storage.map(self._storage.remove_if_allowed, map(self._key, numbers[:-1]))
        return found

    def pause(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise UnfinishedError("The run has stopped.")

    def require_turn(self) -> None:
        """Call this before changing OUT, so that a runner that was frozen does not undo its successor's work."""
        self.pause(0)
        if self._held:
            self._storage.raw.refresh(self._folder)  # NFS remembers, from the claim, that the name was free
            if self._outputs.exists(self._held):
                raise _OvertakenError

    def steps(self, values: Sequence[T]) -> Iterator[Sequence[T]]:
        for at in range(0, len(values), _STEP):
            self.require_turn()
            yield values[at : at + _STEP]

    def _try(self, key: str, placeholders: list[int], topic: str, check: Callable[[], R]) -> R | None:
        if (claim := self._claims.take_over(key, key, placeholders)) is None:
            return None
        self._held = key
        try:
            found, draft = check(), layout.record_draft(self._session.id)
            self._storage.put(draft, key, layout.dump({"about": topic, "open": found}))
            self._outputs.sweep(self._folder, self._outputs.survey(self._folder, fresh=True))
            return found
        except _OvertakenError:
            return None
        finally:
            self._held = None
            self._claims.release(claim)

    def _key(self, number: int) -> str:
        return join(self._folder, f"{number:05}")


def read_each(storage: RetryingStorage, read: Callable[[T], R], values: Sequence[T]) -> list[R]:
    """Apply a function that hashes files, which gains from threads on a local disk too."""
    if storage.raw.parallel > 1 or len(values) < _STEP:
        return storage.map(read, values)
    with ThreadPoolExecutor(_READERS, "check", inherit_logger()) as threads:
        return list(threads.map(read, values))
