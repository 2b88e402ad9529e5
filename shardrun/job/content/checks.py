"""Checking IN, and planning, are claimed work: one runner does it for all who wait, and is taken over if it dies."""

import json
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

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
_LONGEST_PAUSE = 2.0


class _OvertakenError(Exception):
    """We were taken for dead, and another runner has made our check."""


class Checks:
    """The job's checks are numbered. Each leaves a record of what it was about, and of how many items were open."""

    def __init__(self, session: Session, stopped: threading.Event) -> None:
        self._session, self._storage, self._stopped = session, session.storage, stopped
        self._outputs = Outputs(session.storage, session.id)
        self._claims = session.claims_on(self._outputs)
        self._held: str | None = None

    def others_are_at_work(self) -> bool:
        """Whether a runner with our items and our model has got past its first check. A mistake only costs time."""
        own = self._session.beat
        beats = (each.beat for each in read_runners(self._storage) if each.is_alive and each.beat.id != own.id)
        return any((beat.filter, beat.model) == (own.filter, own.model) and (beat.held or beat.done) for beat in beats)

    def share(self, about: object, check: Callable[[], int]) -> int:
        """Return what `check` does, or what another runner's does that is `about` the same, and begins after this."""
        try:
            self._session.register()
        except ShardrunError as error:
            if self._session.has_heartbeat or isinstance(error, UnfinishedError):
                raise
            return check()  # rerunning a finished job needs no write access
        topic, unread = layout.digest(json.dumps([self._session.beat.filter, about])), None
        pause = 0.0
        while True:
            survey = self._outputs.survey(layout.CHECKS, fresh=True)
            number = max((int(name) + 1 for name in survey.names if name.isdecimal()), default=0)
            placeholders = survey.claims.get(f"{number:05}", [])
            unread = number + bool(placeholders) if unread is None else unread
            for at in range(unread, number):
                if (record := layout.parse(self._storage.read(_key(at))) or {}).get("about") == topic:
                    return int(record["open"])
            unread = max(unread, number)
            if (found := self._try(_key(number), placeholders, topic, check)) is not None:
                return found
            if placeholders:
                log.info("Another runner is checking the inputs. Waiting for it.", extra={"once": True})
            self.pause(pause := min(pause + 0.02, _LONGEST_PAUSE))

    def pause(self, seconds: float) -> None:
        if self._stopped.wait(seconds):
            raise UnfinishedError("The run has stopped.")

    def require_turn(self) -> None:
        """Call this before changing OUT, so that a runner that was frozen does not undo its successor's work."""
        self.pause(0)
        if self._held:
            self._storage.raw.refresh(layout.CHECKS)  # NFS remembers, from the claim, that the name was free
            if self._outputs.exists(self._held):
                raise _OvertakenError

    def steps(self, values: Sequence[T]) -> Iterator[Sequence[T]]:
        for at in range(0, len(values), _STEP):
            self.require_turn()
            yield values[at : at + _STEP]

    def _try(self, key: str, placeholders: list[int], topic: str, check: Callable[[], int]) -> int | None:
        if (claim := self._claims.take_over(key, key, placeholders)) is None:
            return None
        self._held = key
        try:
            found, draft = check(), layout.record_draft(self._session.id)
            self._storage.put(draft, key, layout.dump({"about": topic, "open": found}))
            self._outputs.sweep(layout.CHECKS, self._outputs.survey(layout.CHECKS, fresh=True))
            return found
        except _OvertakenError:
            return None
        finally:
            self._held = None
            self._claims.release(claim)


def read_each(storage: RetryingStorage, read: Callable[[T], R], values: Sequence[T]) -> list[R]:
    """Apply a function that hashes files, which gains from threads on a local disk too."""
    if storage.raw.parallel > 1 or len(values) < _STEP:
        return storage.map(read, values)
    with ThreadPoolExecutor(_READERS, "check", inherit_logger()) as threads:
        return list(threads.map(read, values))


def _key(number: int) -> str:
    return join(layout.CHECKS, f"{number:05}")
