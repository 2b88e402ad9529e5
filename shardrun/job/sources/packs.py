"""`--pack`: the source whose pieces are packs of files, or archives."""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from shardrun.errors import ItemError
from shardrun.inputs.archives import ARCHIVE_GLOBS
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import InputRoot
from shardrun.inputs.split.packs import Archive, MemberGlobs
from shardrun.job.sources.input_changes import reading
from shardrun.job.sources.planned import PlannedSource
from shardrun.job.sources.planner import PiecePlanner
from shardrun.job.sources.plans import Planned, pack_name
from shardrun.job.sources.source import Planner, RunContext

_ARCHIVES = Globs(ARCHIVE_GLOBS)


class PackSource(PlannedSource):
    flag, unit, claimed_unit = "--pack", "file", "pack"

    def planner(self, run: RunContext) -> Planner:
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

    def _select(self, names: list[str]) -> list[str]:
        self._archives = Globs(self._file_types).select("", _ARCHIVES.select("", names), matching=False)
        include = tuple(glob for glob in self._run.settings.include if not self._chooses_archives(glob))
        self._globs = MemberGlobs(include or tuple(self._file_types), self._run.settings.exclude)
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

    def _outdated(self, entries: list[Planned]) -> list[Planned]:
        chooses_alike = cache(self._chooses_alike)  # each call may go through the names of all archives
        return [entry for entry in entries if not (self._changes.is_unchanged(entry) and chooses_alike(entry.globs))]

    def _new_entries(self, names: list[str]) -> list[Planned]:
        size, archives = self._piece_size, set(self._archives)
        places = map(pack_name, itertools.count(len(self._plans.entries)))
        loose = [name for name in names if name not in archives]
        packs = [Planned(next(places), "\0".join(loose[at : at + size])) for at in range(0, len(loose), size)]
        return packs + [self._entry_anew(Planned(next(places), name)) for name in names if name in archives]

    def _entry_anew(self, entry: Planned) -> Planned:
        return Planned(entry.place, entry.name, self._changes.version(entry.name), globs=self._globs)

    def _carry_over(self, entry: Planned, is_begun: bool) -> Planned:
        if entry.globs != self._globs and (member := self._first_difference(entry) if is_begun else "*"):
            flags = (("--include", entry.globs.include), ("--exclude", entry.globs.exclude))
            words = shlex.join(word for flag, some in flags for glob in some[:6] for word in (flag, glob))
            problem = f"was begun with {words or 'all its files'}, and this run chooses otherwise for {member}"
            raise self._changes.refusal(entry.name, problem, "Choose the same files in it. Or else")
        return replace(entry, globs=self._globs)

    def _first_difference(self, entry: Planned) -> str | None:
        assert entry.version
        with reading(entry.name):
            try:
                archive = Archive(entry.name, entry.version, entry.globs)
                return archive.first_difference(self._run.root.storage, self._globs)
            except ItemError:  # what can be read of it is chosen alike
                return None
