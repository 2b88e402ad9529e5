"""Whether a table or an archive still is what its pieces were planned from."""

import contextlib
import enum
import json
import math
from collections.abc import Iterator

from shardrun.errors import ItemError, ShardrunError, UsageError
from shardrun.inputs.content import LARGEST_HASHED, ContentHash, digest_of, stamps
from shardrun.inputs.version import Version
from shardrun.job.protocol import layout
from shardrun.job.sources.plans import Planned
from shardrun.storage import RetryingStorage, Storage

_END = 64 << 10


class Likeness(enum.Enum):
    SAME = "it has the planned content"
    GROWN = "it has that, and more after it"
    UNKNOWN = "it may be either, but no hash was taken"
    OTHER = "it has other content"


class InputChanges:
    """With a `runner`, hashes are kept in OUT, so that none is taken twice. Else few are, unless `is_thorough`."""

    def __init__(self, storage: RetryingStorage, root: Storage, runner: str = "", is_thorough: bool = False) -> None:
        self.versions: dict[str, Version] = {}
        """The versions that this machine sees, of the inputs that were compared."""
        self.stamps: dict[str, str] = {}
        """Their stamps, from just before."""
        self._storage, self._root, self._runner = storage, root, runner
        self._allowance = math.inf if runner or is_thorough else LARGEST_HASHED

    def version(self, name: str) -> Version:
        with reading(name):
            return Version.of(self._root, name)

    def stamp(self, name: str) -> str:
        return stamps(self._root, [name])[0]

    def ends(self, name: str, version: Version) -> str:
        """Shards often have one size and time, and what they begin and end with tells them apart."""
        with reading(name), self._root.open(name) as file:
            first = file.read(_END)
            file.seek(max(0, version.size - _END))
            return digest_of(first + file.read(_END))

    def require_unmoved(self, name: str, version: Version, stamp: str = "") -> None:
        if self.version(name) != version or (stamp and self.stamp(name) != stamp):
            raise UsageError(f"{name} changed while it was being read. Run this again once it is complete.")

    def compare(self, entry: Planned) -> Likeness:
        """The input is read only if it may have its planned content, and has a stamp that was not seen before."""
        assert entry.version
        name, then, stamp = entry.name, entry.version, self.stamp(entry.name)
        self.versions[name] = now = self.version(name)
        self.stamps[name] = stamp
        if now.size < then.size or (now.size > then.size and not (entry.table and entry.table.can_grow)):
            return Likeness.OTHER
        if now == then and entry.stamp in ("", stamp):
            return Likeness.SAME
        if not (planned := entry.sha256 or self._recorded(name, *then)):
            # Each machine may have a copy of its own, and only a store's stamps are the same on all of them.
            is_alike = (now == then and not self._root.whole_files) if entry.stamp else then.resembles(now)
            if is_alike and entry.ends and self.ends(name, now) != entry.ends:
                return Likeness.OTHER
            return Likeness.SAME if is_alike else Likeness.UNKNOWN
        if not (found := self._recorded(name, stamp, then.size)):
            self._allowance -= then.size
            if self._allowance < 0:
                return Likeness.UNKNOWN
            with reading(name), self._root.open(name) as file:
                found = ContentHash(file).of_first(then.size) or ""
            with contextlib.suppress(ShardrunError):  # rerunning a finished job needs no write access
                if self._runner and self.stamp(name) == stamp:
                    key = _key(name, stamp, then.size)
                    self._storage.put(layout.record_draft(self._runner), key, f"{found}\n".encode())
        return Likeness.OTHER if found != planned else Likeness.SAME if now.size == then.size else Likeness.GROWN

    def _recorded(self, *about: object) -> str:
        return (self._storage.read(_key(*about)) or b"").decode("ascii", "replace").strip()


def _key(*about: object) -> str:
    return f"{layout.CONTENTS}/{layout.digest(json.dumps(about))}"


@contextlib.contextmanager
def reading(name: str) -> Iterator[None]:
    """Turn any fault in reading a table or an archive into an error that names it and ends the run."""
    try:
        yield
    except ItemError as error:
        raise UsageError(f"{name}: {error}") from None
    except OSError as error:
        advice = "Fix that, or leave it out with --exclude."
        raise UsageError(f"Cannot read {name}: {error.strerror or error}.\n{advice}") from None
