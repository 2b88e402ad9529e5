"""What the sources of tables and of packs share: their pieces are fixed by plans in OUT."""

from collections.abc import Iterator
from functools import cached_property, lru_cache

from shardrun.job import migrate
from shardrun.job.content.key_files import KeyFiles
from shardrun.job.content.touched import RUN_AGAIN, describe_changes
from shardrun.job.protocol.failures import read_failures
from shardrun.job.protocol.selection import Selection
from shardrun.job.sinks.sink import Sink
from shardrun.job.sources.input_changes import InputChanges, Likeness
from shardrun.job.sources.listings import InputListings
from shardrun.job.sources.piece import Listed, Orphan, Piece
from shardrun.job.sources.plans import Planned, Plans
from shardrun.job.sources.source import Source
from shardrun.storage import Storage, split
from shardrun.util.humanize import first_few, size


class PlannedSource(Source):
    @cached_property
    def _entries(self) -> list[Planned]:
        return Plans(self._storage).read_new()

    @cached_property
    def _by_piece(self) -> dict[str, Planned]:
        return {output: entry for entry in self._entries for output in entry.pieces}

    def piece(self, output: str) -> Piece | None:
        entry = self._by_piece.get(output)
        return entry.piece(output, self._cutters)._replace(inputs=entry.inputs) if entry else None

    def current_piece(self, output: str) -> Piece | None:
        """Give the piece its input's present version, if that was only touched."""
        if (entry := self._by_piece.get(output)) and entry.version and self._inputs:
            changes = InputChanges(self._storage, self._inputs)
            if changes.compare(entry) in (Likeness.SAME, Likeness.GROWN):
                return entry.piece(output, self._cutters, now=changes.versions[entry.name])
        return self.piece(output)

    def _changes(self, sink: Sink, selection: Selection, root: Storage) -> Iterator[str]:
        changes, folders = InputChanges(self._storage, root), set(selection.folders)
        made = [entry for entry in self._entries if entry.folder and entry.folder not in folders]
        made = [entry for entry in made if folders and sink.outputs.survey(entry.folder).names]
        if others := first_few([entry.name for entry in made], 3, ", "):
            yield f"OUT also holds the results of {others}, which the latest run did not take. They are collected too."
        entries = [one for one in self._entries if one.version and one.folder in folders and root.info(one.name)]
        for entry, likeness in zip(entries, self._storage.map(changes.compare, entries), strict=True):
            assert entry.version
            if likeness is not Likeness.SAME:
                more = changes.versions[entry.name].size - entry.version.size
                change = f"grown by {size(more)}" if more else "been touched"
                change = "changed" if likeness is Likeness.OTHER else change
                yield f"{entry.name} has {change} since the job ran. {RUN_AGAIN}"
        if self._cutters.file_column or any(entry.version is None for entry in self._entries):
            key_files = KeyFiles(self._storage)
            files = (file for name in key_files.latest() for file in key_files.header(name)["files"])
            yield from describe_changes(root, files)

    def has_taken(self, name: str, sink: Sink) -> bool:
        return any(name in entry.inputs for entry in self._entries)

    def sizes(self, selections: list[Selection]) -> dict[str, int | None]:
        if all(each.sizes or (each.items and not each.total) for each in selections):
            return super().sizes(selections)
        folders = {folder for each in selections for folder in each.folders}  # a selection may not list its pieces
        entries = (entry for entry in self._entries if entry.folder in folders or not folders)
        return {piece: size for entry in entries for piece, size in entry.sizes(self._cutters).items()}

    def listed(self, sink: Sink) -> Iterator[Listed]:
        survey_of, with_results = lru_cache(1)(sink.outputs.survey), []
        for entry in sorted(self._entries, key=lambda entry: entry.name if entry.folder else ""):
            survey = survey_of(entry.folder)
            for output in entry.pieces:
                if (name := split(output)[1]) in survey.failures and name not in survey.names:
                    yield Listed(entry.name, output, read_failures(self._storage, [output])[0])
                elif (name in survey.names or name in survey.checkpoints) and output != entry.join:
                    yield Listed(entry.name, output)
            if survey.names:
                with_results.append((entry.name, entry.table))
        migrate.warn_of_stray_rows(with_results, self._manifest.input)

    def orphans(self, sink: Sink, inputs: InputListings) -> Iterator[Orphan]:
        survey_of = lru_cache(1)(sink.outputs.survey)
        for entry in self._entries:
            if not (gone := list(filter(inputs.lacks, items := entry.inputs))):
                continue
            survey = survey_of(entry.folder)
            for output in entry.pieces:
                is_failure = (name := split(output)[1]) in survey.failures and name not in survey.names
                if is_failure or name in survey.names or name in survey.checkpoints or name in survey.claims:
                    yield from (Orphan(output, item, is_failure, len(gone) < len(items)) for item in gone)
