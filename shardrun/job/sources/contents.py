"""The hashes of tables' contents, by their stamps, so that no version of a table has to be hashed twice."""

import contextlib
import json
import random
import threading
from collections.abc import Callable, Iterable
from dataclasses import astuple

from shardrun.errors import ShardrunError
from shardrun.inputs.split.stamp import ContentHash, Stamp
from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.session import Session
from shardrun.job.sources.plans import Planned
from shardrun.storage import RetryingStorage, Storage, split


class Contents:
    def __init__(self, storage: RetryingStorage, source: Storage, runner: str = "") -> None:
        self._storage = storage
        self._source = source
        self._runner = runner
        self._is_writable = True

    def recorded(self, stamp: Stamp) -> str | None:
        return (self._storage.read(_key(stamp)) or b"").decode("ascii", "replace").strip() or None

    def planned(self, entry: Planned) -> str | None:
        """The hash of what a table was planned from, if anyone has taken it."""
        return entry.sha256 or (self.recorded(entry.stamp) if entry.stamp and entry.table else None)

    def is_known_as(self, entry: Planned, now: Stamp) -> bool:
        """Whether the input is known, without reading it, to have its planned content."""
        if (planned := self.planned(entry)) is None or now == entry.stamp:
            return entry.stamp is not None and entry.stamp.fits(now)
        return self.recorded(now) == planned

    def _hash(self, stamp: Stamp, goes_on: Callable[[], bool] = lambda: True) -> str | None:
        """Return None if the input no longer has this stamp."""
        with self._source.open(stamp.name) as file:
            found = ContentHash(file).of_first(stamp.size, goes_on)
        return found if Stamp.of(self._source, stamp.name) == stamp else None

    def of(self, stamp: Stamp) -> str | None:
        if known := self.recorded(stamp):
            return known
        if (found := self._hash(stamp)) and self._is_writable:
            try:
                self._storage.put(layout.record_draft(self._runner), _key(stamp), f"{found}\n".encode())
            except ShardrunError:  # rerunning a finished job needs no write access
                self._is_writable = False
        return found

    def record_missing(self, tables: Iterable[tuple[Stamp, Stamp]], session: Session, stopped: threading.Event) -> None:
        """Hash tables that were planned without a hash, given their stamps then and now. Runners share them by claims.

        It is a convenience, and nothing that goes wrong here may stop a run.
        """
        outputs = Outputs(self._storage, self._runner)
        with contextlib.suppress(ShardrunError, OSError):
            claims, survey = session.claims_on(outputs), outputs.survey(layout.CONTENTS)
            missing = [(_key(then), now) for then, now in tables if split(_key(then))[1] not in survey.names]
            for key, now in random.sample(missing, len(missing)):
                session.start_heartbeat()
                if claim := claims.take_over(key, key, survey.claims.get(split(key)[1], ())):
                    if found := self._hash(now, lambda: not stopped.is_set()):
                        draft = layout.record_draft(self._runner)
                        self._storage.retry(self._storage.raw.write_draft, draft, f"{found}\n".encode())
                        outputs.publish(draft, key, claim.number)
                    claims.release(claim)


def _key(stamp: Stamp) -> str:
    return f"{layout.CONTENTS}/{layout.digest(json.dumps(astuple(stamp)))}"
