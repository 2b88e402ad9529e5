"""Whether a table or an archive still is what its pieces were planned from, and what to do if it is not."""

import enum
import shlex
from dataclasses import replace

from shardrun.config.settings import Settings
from shardrun.errors import ItemError, UsageError
from shardrun.inputs import tables
from shardrun.inputs.split.packs import Archive, MemberGlobs
from shardrun.inputs.split.stamp import ContentHash, Stamp
from shardrun.job.protocol import layout
from shardrun.job.protocol.session import Session
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.contents import Contents
from shardrun.job.sources.plans import Planned
from shardrun.storage import Storage
from shardrun.util.humanize import counted
from shardrun.util.logs import log


class Likeness(enum.Enum):
    SAME = "it has the planned content"
    LONGER = "it starts with the planned content"
    UNKNOWN = "it may be either, but no hash was taken"
    OTHER = "it has other content"


class InputChanges:
    def __init__(self, source: Storage, settings: Settings, session: Session) -> None:
        self.contents = Contents(session.storage, source, session.id)
        self.stamps: dict[str, Stamp] = {}
        """As this machine has them, of the inputs that were found unchanged."""
        self._source = source
        self._settings = settings
        self._storage = session.storage
        self._outputs = PieceOutputs(session.storage, session.id)

    def stamp(self, name: str) -> Stamp:
        try:
            return Stamp.of(self._source, name)
        except OSError as error:
            raise unreadable(name, error) from None

    def is_unchanged(self, entry: Planned) -> bool:
        """This reads the input only if it has its planned size and a time that was never seen."""
        assert entry.stamp
        self.stamps[entry.stamp.name] = now = self.stamp(entry.stamp.name)
        return now.size == entry.stamp.size and self._compare(entry, now) is Likeness.SAME

    def revise(self, entries: list[Planned], globs: MemberGlobs) -> list[Planned | None]:
        """Return for each an entry that keeps its pieces, or None if it is to be planned anew. Or else refuse."""
        pieces = [piece for entry in entries for piece in entry.pieces]
        found = {piece: (name, survey) for piece, name, survey in self._outputs.look_at(pieces)}
        revised, replaced = list[Planned | None](), list[str]()
        for entry in entries:
            assert entry.stamp
            now = self.stamp(entry.stamp.name)
            likeness = self._compare(entry, now)
            if likeness is Likeness.UNKNOWN and self._settings.accept_change:
                likeness = Likeness.SAME if now.size == entry.stamp.size else Likeness.LONGER
            # A cut-off archive has checkpoints of its first files, and putting a whole one in its place must work.
            keeps_checkpoints = bool(entry.table) or likeness is not Likeness.OTHER
            is_begun = any(
                name in survey.names
                or (name in survey.claims and name not in survey.failures)
                or (name in survey.checkpoints and keeps_checkpoints)
                for name, survey in map(found.__getitem__, entry.pieces)
            )
            try:
                revised.append(self._carry_over(entry, now, likeness, globs, is_begun))
            except UsageError:
                if is_begun:
                    raise
                replaced += entry.pieces
                revised.append(None)
        self._forget(replaced)
        return revised

    def _compare(self, entry: Planned, now: Stamp) -> Likeness:
        assert entry.stamp
        then = entry.stamp
        if now == then:
            return Likeness.SAME
        if now.size < then.size or (now.size > then.size and not (entry.table and entry.table.can_grow)):
            return Likeness.OTHER
        if (planned := self.contents.planned(entry)) is None:
            return Likeness.SAME if then.fits(now) else Likeness.UNKNOWN
        try:
            if now.size == then.size:
                return Likeness.SAME if self.contents.of(now) == planned else Likeness.OTHER
            with self._source.open(now.name) as file:
                return Likeness.LONGER if ContentHash(file).of_first(then.size) == planned else Likeness.OTHER
        except OSError as error:
            raise unreadable(now.name, error) from None

    def _carry_over(
        self, entry: Planned, now: Stamp, likeness: Likeness, globs: MemberGlobs, is_begun: bool
    ) -> Planned:
        if likeness is Likeness.UNKNOWN:
            what = "been given another time" if entry.stamp and now.size == entry.stamp.size else "grown"
            raise self._refusal(
                now.name,
                f"has {what} since this job planned its pieces, and the job has no hash to compare it by",
                "If what it held then is unchanged, say so with --accept-change (`cp -p` keeps the time). If not,",
            )
        if likeness is Likeness.OTHER:
            problem, fix = "has changed since this job planned its pieces", "Put it back as it was"
            if entry.table and entry.table.can_grow:
                problem, fix = (
                    f"{problem}, other than by rows appended at its end",
                    f"{fix} and append any corrected rows",
                )
            raise self._refusal(now.name, problem, f"{fix}. Or else")
        if entry.table and entry.table.can_grow:
            return self._extend(entry, entry.table, now)
        if not entry.table and entry.globs != globs:
            member = self._first_difference(Archive(now, entry.globs), globs) if is_begun else "*"
            if member is not None:
                flags = (("--include", entry.globs.include), ("--exclude", entry.globs.exclude))
                words = shlex.join(word for flag, some in flags for glob in some[:6] for word in (flag, glob))
                problem = f"was begun with {words or 'all its files'}, and this run chooses otherwise for {member}"
                raise self._refusal(now.name, problem, "Choose the same files in it. Or else")
        return replace(entry, stamp=now, globs=globs)

    def _first_difference(self, archive: Archive, globs: MemberGlobs) -> str | None:
        try:
            return archive.first_difference(self._source, globs)
        except ItemError:  # what can be read of it is chosen alike
            return None
        except OSError as error:
            raise unreadable(archive.stamp.name, error) from None

    def _extend(self, entry: Planned, table: tables.Table, now: Stamp) -> Planned:
        settings = self._settings
        options = tables.TableOptions(settings.delimiter, settings.encoding, settings.header)
        try:
            with self._source.open(now.name) as file:
                grown = tables.extend_text(file, now.name, table, settings.split or 1, options)
                sha256 = ContentHash(file).of_first(now.size)
        except tables.NotAppendedError as error:
            raise self._refusal(now.name, f"has grown, but {error.problem}", f"{error.fix}. Or else") from None
        except ItemError as error:
            raise UsageError(str(error)) from None
        except OSError as error:
            raise unreadable(now.name, error) from None
        self.require_unmoved(now)
        if grown.rows > table.rows:
            log.info(
                "%s has %s, and %s in all.", now.name, counted(grown.rows - table.rows, "new row"), f"{grown.rows:,}"
            )
        return replace(entry, stamp=now, table=grown, sha256=sha256, hosts=None)

    def require_unmoved(self, stamp: Stamp) -> None:
        if self.stamp(stamp.name) != stamp:
            raise UsageError(f"{stamp.name} changed while it was being read. Run this again once it is complete.")

    def _forget(self, pieces: list[str]) -> None:
        """Nothing that was noted of an entry's pieces may be taken for the next entry's."""
        if pieces:
            self._outputs.remove_checkpoints(pieces)
            self._outputs.notes.forget(pieces)
            failed = [piece for piece, name, survey in self._outputs.look_at(pieces) if name in survey.failures]
            self._outputs.remove_placeholders(failed)
            self._storage.map(self._storage.remove, map(layout.failure_record, failed))

    def _refusal(self, name: str, problem: str, fix: str) -> UsageError:
        redo = shlex.join(["shardrun", "redo", "--match", f"/{name}", self._storage.location])
        return UsageError(f"{name} {problem}.\n{fix} use another output folder, or drop its results with `{redo}`.")


def unreadable(name: str, error: OSError) -> UsageError:
    return UsageError(f"Cannot read {name}: {error.strerror or error}.\nFix that, or leave it out with --exclude.")
