"""Whether a table or an archive still is what its pieces were planned from, and what to do if it is not."""

import contextlib
import enum
import shlex
from collections.abc import Callable, Iterator
from dataclasses import replace

from shardrun.errors import ItemError, UsageError
from shardrun.inputs.split.unchanged import ContentHash
from shardrun.inputs.version import Version
from shardrun.job.protocol import layout
from shardrun.job.protocol.session import Session
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.contents import Contents
from shardrun.job.sources.plans import Planned
from shardrun.storage import Storage


class Likeness(enum.Enum):
    KEPT = "it has the planned content, and perhaps more rows after that"
    UNKNOWN = "it may have, but no hash was taken"
    OTHER = "it has other content"


class InputChanges:
    def __init__(self, root: Storage, session: Session, accept_change: bool) -> None:
        self.contents = Contents(session.storage, root, session.id)
        self.versions: dict[str, Version] = {}
        """The versions that this machine sees, of the inputs that were compared."""
        self._root = root
        self._accept_change = accept_change
        self._storage = session.storage
        self._outputs = PieceOutputs(session.storage, session.id)

    def version(self, name: str) -> Version:
        with reading(name):
            return Version.of(self._root, name)

    def require_unmoved(self, name: str, version: Version) -> None:
        if self.version(name) != version:
            raise UsageError(f"{name} changed while it was being read. Run this again once it is complete.")

    def is_unchanged(self, entry: Planned) -> bool:
        """Whether the input is as planned. It is read only if it has its planned size and a time not seen before."""
        assert entry.version
        self.versions[entry.name] = now = self.version(entry.name)
        return now.size == entry.version.size and self._compare(entry, now) is Likeness.KEPT

    def revise(self, entries: list[Planned], carry_over: Callable[[Planned, bool], Planned]) -> list[Planned | None]:
        """Return for each an entry that keeps its pieces, or None if it is to be planned anew. Or else refuse."""
        pieces = [piece for entry in entries for piece in entry.pieces]
        found = {piece: (name, survey) for piece, name, survey in self._outputs.look_at(pieces)}
        revised, replaced = list[Planned | None](), list[str]()
        for entry in entries:
            likeness = self._compare(entry, now := self.version(entry.name))
            # A cut-off archive has checkpoints of its first files, and putting a whole one in its place must work.
            keeps_checkpoints = bool(entry.table) or likeness is not Likeness.OTHER
            is_begun = any(
                name in survey.names
                or (name in survey.claims and name not in survey.failures)
                or (name in survey.checkpoints and keeps_checkpoints)
                for name, survey in map(found.__getitem__, entry.pieces)
            )
            try:
                self._require_kept(entry, now, likeness)
                revised.append(carry_over(replace(entry, version=now), is_begun))
            except UsageError:
                if is_begun:
                    raise
                replaced += entry.pieces
                revised.append(None)
        self._forget(replaced)
        return revised

    def refusal(self, name: str, problem: str, fix: str) -> UsageError:
        redo = shlex.join(["shardrun", "redo", "--match", f"/{name}", self._storage.location])
        return UsageError(f"{name} {problem}.\n{fix} use another output folder, or drop its results with `{redo}`.")

    def _compare(self, entry: Planned, now: Version) -> Likeness:
        assert entry.version
        then = entry.version
        if now == then:
            return Likeness.KEPT
        if now.size < then.size or (now.size > then.size and not (entry.table and entry.table.can_grow)):
            return Likeness.OTHER
        if (planned := self.contents.planned(entry)) is None:
            return Likeness.KEPT if then.resembles(now) else Likeness.UNKNOWN
        with reading(entry.name):
            if now.size == then.size:
                return Likeness.KEPT if self.contents.of(entry.name, now) == planned else Likeness.OTHER
            with self._root.open(entry.name) as file:
                return Likeness.KEPT if ContentHash(file).of_first(then.size) == planned else Likeness.OTHER

    def _require_kept(self, entry: Planned, now: Version, likeness: Likeness) -> None:
        if likeness is Likeness.UNKNOWN and not self._accept_change:
            what = "been given another time" if entry.version and now.size == entry.version.size else "grown"
            raise self.refusal(
                entry.name,
                f"has {what} since this job planned its pieces, and the job has no hash to compare it by",
                "If what it held then is unchanged, say so with --accept-change (`cp -p` keeps the time). If not,",
            )
        if likeness is Likeness.OTHER:
            problem, fix = "has changed since this job planned its pieces", "Put it back as it was"
            if entry.table and entry.table.can_grow:
                problem += ", other than by rows appended at its end"
                fix += " and append any corrected rows"
            raise self.refusal(entry.name, problem, f"{fix}. Or else")

    def _forget(self, pieces: list[str]) -> None:
        """Remove the checkpoints, notes and failures of these pieces, so that none is taken for a new piece's."""
        if pieces:
            self._outputs.remove_checkpoints(pieces)
            self._outputs.notes.forget(pieces)
            failed = [piece for piece, name, survey in self._outputs.look_at(pieces) if name in survey.failures]
            self._outputs.remove_placeholders(failed)
            self._storage.map(self._storage.remove, map(layout.failure_record, failed))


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
