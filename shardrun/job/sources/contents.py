"""The hashes of tables' contents, so that no version of a table has to be hashed twice."""

import contextlib
import json
import random
import threading
from collections.abc import Callable, Iterable

from shardrun.errors import ShardrunError
from shardrun.inputs.split.unchanged import ContentHash
from shardrun.inputs.version import Version
from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.session import Session
from shardrun.job.sources.plans import Planned
from shardrun.storage import RetryingStorage, Storage, split


class Contents:
    def __init__(self, storage: RetryingStorage, root: Storage, runner: str = "") -> None:
        self._storage = storage
        self._root = root
        self._runner = runner
        self._is_writable = True

    def recorded(self, name: str, version: Version) -> str | None:
        return (self._storage.read(_key(name, version)) or b"").decode("ascii", "replace").strip() or None

    def planned(self, entry: Planned) -> str | None:
        """Return the hash of what a table was planned from, if anyone has taken it."""
        return entry.sha256 or (self.recorded(entry.name, entry.version) if entry.version and entry.table else None)

    def is_known_as(self, entry: Planned, now: Version) -> bool:
        """Whether the input is known, without reading it, to have its planned content."""
        if (planned := self.planned(entry)) is None or now == entry.version:
            return entry.version is not None and entry.version.resembles(now)
        return self.recorded(entry.name, now) == planned

    def _hash(self, name: str, version: Version, goes_on: Callable[[], bool] = lambda: True) -> str | None:
        """Return None if the input no longer has this version."""
        with self._root.open(name) as file:
            found = ContentHash(file).of_first(version.size, goes_on)
        return found if Version.of(self._root, name) == version else None

    def of(self, name: str, version: Version) -> str | None:
        if known := self.recorded(name, version):
            return known
        if (found := self._hash(name, version)) and self._is_writable:
            try:
                self._storage.put(layout.record_draft(self._runner), _key(name, version), f"{found}\n".encode())
            except ShardrunError:  # rerunning a finished job needs no write access
                self._is_writable = False
        return found

    def record_missing(
        self, tables: Iterable[tuple[Planned, Version]], session: Session, stopped: threading.Event
    ) -> None:
        """Hash tables that were planned without a hash, each given with its present version.

        Runners share them by claims. It is a convenience, and nothing that goes wrong here may stop a run.
        """
        outputs = Outputs(self._storage, self._runner)
        with contextlib.suppress(ShardrunError, OSError):
            claims, survey = session.claims_on(outputs), outputs.survey(layout.CONTENTS)
            keyed = ((_key(entry.name, entry.version or now), entry.name, now) for entry, now in tables)
            missing = [each for each in keyed if split(each[0])[1] not in survey.names]
            for key, name, now in random.sample(missing, len(missing)):
                session.start_heartbeat()
                if claim := claims.take_over(key, key, survey.claims.get(split(key)[1], ())):
                    if found := self._hash(name, now, lambda: not stopped.is_set()):
                        draft = layout.record_draft(self._runner)
                        self._storage.retry(self._storage.raw.write_draft, draft, f"{found}\n".encode())
                        outputs.publish(draft, key, claim.number)
                    claims.release(claim)


def _key(name: str, version: Version) -> str:
    return f"{layout.CONTENTS}/{layout.digest(json.dumps([name, *version]))}"
