"""`--pack`: the source whose pieces are packs of files, or archives."""

import contextlib
import itertools
from collections.abc import Sequence

from shardrun.errors import UsageError
from shardrun.inputs.archives import ARCHIVE_GLOBS
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import InputRoot
from shardrun.inputs.split.packs import MemberGlobs
from shardrun.job.sinks.sink import Sink
from shardrun.job.sources.input_changes import Likeness
from shardrun.job.sources.planned import PlannedSource
from shardrun.job.sources.planner import PiecePlanner
from shardrun.job.sources.plans import Planned, pack_name
from shardrun.job.sources.source import Planner, RunContext

_ARCHIVES = Globs(ARCHIVE_GLOBS)


class PackSource(PlannedSource):
    flag, unit, claimed_unit = "--pack", "file", "pack"
    allows_files = False

    def planner(self, run: RunContext, sink: Sink) -> Planner:
        return _PackPlanner(run, self._cutters, self.piece_size, self._manifest.include)

    def file_types(self) -> Sequence[str]:
        return (*self._manifest.include, *ARCHIVE_GLOBS) if self._manifest.include else ()

    def file_globs(self, root: InputRoot, include: Sequence[str]) -> Sequence[str]:
        """Return no globs if IN is one archive, since all of them then choose among its members."""
        return () if root.only else include


class _PackPlanner(PiecePlanner):
    _archives: list[str]
    """Those of the run's files that are read member by member."""
    _globs: MemberGlobs
    _alike: dict[MemberGlobs, bool]

    def _select(self, names: list[str]) -> list[str]:
        self._archives = Globs(self._file_types).select("", _ARCHIVES.select("", names), matching=False)
        include = tuple(glob for glob in self._run.settings.include if not self._chooses_archives(glob))
        self._globs = MemberGlobs(include or tuple(self._file_types), self._run.settings.exclude)
        self._alike = {}
        return names

    def _chooses_archives(self, glob: str) -> bool:
        """Whether an `--include` chooses archives, and not the files in them."""
        return _ARCHIVES.match(glob) or (glob != "*" and any(map(Globs([glob]).match, self._archives)))

    def _excludes_archives(self, glob: str) -> bool:
        """Whether an `--exclude` is about whole archives, and so leaves the files of the others alone."""
        known = itertools.chain(self._archives, (one.name for one in self._plans.entries.values() if one.version))
        return _ARCHIVES.match(glob) or any(map(Globs([glob]).match_with_folders, known))

    def _chooses_alike(self, globs: MemberGlobs) -> bool:
        """Whether these globs choose the same files in any archive as this run's do."""
        changed = set(globs.exclude).symmetric_difference(self._globs.exclude)
        return set(globs.include) == set(self._globs.include) and all(map(self._excludes_archives, changed))

    def _likeness(self, entry: Planned) -> Likeness:
        if entry.globs not in self._alike:  # each call may go through the names of all archives
            self._alike[entry.globs] = self._chooses_alike(entry.globs)
        likeness = super()._likeness(entry)
        return likeness if self._alike[entry.globs] else Likeness.OTHER

    def _new_entries(self, names: list[str]) -> list[Planned]:
        size, archives = self._piece_size, set(self._archives)
        places = map(pack_name, itertools.count(len(self._plans.entries)))
        loose = [name for name in names if name not in archives]
        packs = [Planned(next(places), "\0".join(loose[at : at + size])) for at in range(0, len(loose), size)]
        return packs + [self._entry_anew(Planned(next(places), name)) for name in names if name in archives]

    def _entry_anew(self, entry: Planned) -> Planned:
        stamp, version = self._changes.stamp(entry.name), self._changes.version(entry.name)
        entry = Planned(entry.place, entry.name, version, globs=self._globs, stamp=stamp)
        with contextlib.suppress(UsageError):  # a worker will say why it cannot be read
            return self._fingerprinted(entry)
        return entry

    def _may_gain(self, entry: Planned) -> bool:
        """Reading an archive takes long, so a new one is searched for known files only if it may have been moved."""
        own = self._plans.entries.values()
        moved = (one for one in own if one.version and entry.version and one.version.size == entry.version.size)
        return not entry.version or any(not self._changes.stamp(one.name) for one in moved)
