"""`--split` on parts: the source whose pieces are stretches of files, so that one long file is shared."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from shardrun.cutters.registry import Cutters
from shardrun.errors import UsageError
from shardrun.inputs.scan import Group
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.selection import Filter
from shardrun.job.sinks.sink import Sink
from shardrun.job.sources.input_changes import Likeness
from shardrun.job.sources.part_counts import count_parts
from shardrun.job.sources.piece import piece_name
from shardrun.job.sources.planned import PlannedSource
from shardrun.job.sources.planner import PiecePlanner
from shardrun.job.sources.plans import Planned, Plans, Stretches
from shardrun.job.sources.source import Planner, RunContext
from shardrun.util.humanize import counted
from shardrun.util.logs import log


class StretchSource(PlannedSource):
    flag, unit, claimed_unit = "--split", "file", "piece"

    def planner(self, run: RunContext, sink: Sink) -> Planner:
        return _StretchPlanner(run, self._cutters, self.piece_size, self._manifest.include)

    def needs_folder(self, name: str, chosen: Filter) -> bool:
        return self.would_take(name, chosen)

    def reopen(self, outputs: Iterable[str], runner: str) -> None:
        """Have their files counted again. A cutter may read other files too, and those may have changed."""
        entries = {entry.place: entry for each in outputs if (entry := self._by_piece.get(each)) and each != entry.join}
        marked = [
            replace(entry, stretches=entry.stretches._replace(counted_for="no model"))
            for entry in entries.values()
            if entry.stretches and (self._cutters.has_user_cut or entry.stretches.parts is None)
        ]
        if marked:
            (plans := Plans(self._storage, runner)).read_new(fresh=True)
            plans.add([entry for entry in marked if plans.entries[entry.place].id == entry.id])


class _StretchPlanner(PiecePlanner):
    def __init__(self, run: RunContext, cutters: Cutters, piece_size: int, file_types: list[str]) -> None:
        super().__init__(run, cutters, piece_size, file_types)
        self._shape = shape = run.manifest.shape
        self._folder_naming = Naming("", shape["drop_extension"], shape["strip"])
        self._joined_naming = replace(self._folder_naming, suffix=shape["suffix"]) if shape.get("join") else None

    def items(self, found: Iterable[Group]) -> Iterator[Group]:
        for group in (groups := list(found)):
            self._folder_naming.check(*group)
            if self._joined_naming:
                folders = [*group.subfolders, *self._folder_naming.outputs(group.names)]
                self._joined_naming.check(group.folder, group.names, folders)
        return super().items(groups)

    def _new_entries(self, names: list[str]) -> list[Planned]:
        changes, entries = self._changes, []
        seen = [(changes.stamp(name), changes.version(name)) for name in names]
        for name, (stamp, version), count in zip(names, seen, self._count(names), strict=True):
            folder, joined = self._folder_naming.output(name), self._joined_naming and self._joined_naming.output(name)
            if (other := self._plans.entries.get(folder)) and other.name != name:
                raise UsageError(f"{other.name} and {name} would both become {folder}. Rename the second.")
            stretches = Stretches(count, self._piece_size, joined or "", self._counted_for)
            self._hashed_bytes = 0  # counting has read the file anyway
            entries.append(self._fingerprinted(Planned(folder, name, version, stamp=stamp, stretches=stretches)))
            changes.require_unmoved(name, version)
        return entries

    def _count(self, names: list[str]) -> list[int | None]:
        unit = self._cutters.splitting[0].name
        if names:
            log.info(
                "Counting the %ss of %s.",
                unit,
                counted(len(names), "file") if names[1:] else names[0],
                extra={"once": True},
            )
        counts = count_parts(self._run, self._shape, names, self._checks.pause)
        for name, count in zip(names, counts, strict=True):
            if isinstance(count, str):
                log.warning("The %ss of %s cannot be counted, so it is one piece: %s", unit, name, count)
        return [None if isinstance(count, str) else count for count in counts]

    def _entry_anew(self, entry: Planned) -> Planned:
        return self._new_entries([entry.name])[0]

    def _likeness(self, entry: Planned) -> Likeness:
        """A file with stretches left to make is counted again if its cutter may now give other parts."""
        assert entry.stretches
        if (likeness := super()._likeness(entry)) is Likeness.SAME and entry.stretches.counted_for != self._counted_for:
            survey = self._outputs.survey(entry.folder, fresh=True)
            if not survey.names.issuperset(map(piece_name, range(entry.stretches.pieces))):
                return Likeness.GROWN
        return likeness

    def _carry_over(self, entry: Planned) -> Planned | None:
        assert entry.stretches
        if self._count([entry.name]) != [entry.stretches.parts]:
            return None
        return replace(entry, stretches=entry.stretches._replace(counted_for=self._counted_for))

    @property
    def _counted_for(self) -> str:
        return self._run.model_id if self._run.model.cut_code else ""
