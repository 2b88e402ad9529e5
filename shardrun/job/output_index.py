"""Which of OUT's folders are this job's, and which inputs its outputs were made from."""

import contextlib
import os
from collections.abc import Callable, Iterator

from shardrun.errors import ShardrunError
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import InputRoot, open_root
from shardrun.inputs.scan import Scan, without_litter
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.outputs import Survey, Surveyor
from shardrun.job.protocol.selection import Selection
from shardrun.job.sorted_listing import sort_inputs
from shardrun.storage import Listing, RetryingStorage, Storage, join, split


class OwnFolders:
    """OUT may also hold a later stage's OUT, and hidden folders such as `.git` or `.ipynb_checkpoints`."""

    def __init__(self, selection: Selection | None) -> None:
        self._selected = {""}
        for folder in selection.folders if selection else ():
            while folder not in self._selected:
                self._selected.add(folder)
                folder = split(folder)[0]

    def has(self, folder: str, survey: Survey) -> bool:
        return folder in self._selected or not (split(folder)[1].startswith(".") or layout.HOME in survey.folders)

    def walk(self, outputs: Surveyor) -> Iterator[tuple[str, Survey]]:
        return outputs.walk(self.has)


def input_locations(storage: RetryingStorage, manifest: Manifest) -> list[str]:
    """Every place where a run has seen IN, the latest run's first."""
    latest = selection.filter.source if (selection := Selection.read(storage)) else ""
    keys = [join(layout.OTHER_INPUTS, name) for name in sorted(storage.list(layout.OTHER_INPUTS).files)]
    others = map(os.fsdecode, filter(None, storage.map(storage.peek, keys)))
    return list(dict.fromkeys([latest or manifest.input, manifest.input, *others]))


def inputs_by_output(
    manifest: Manifest, source: InputRoot, out: RetryingStorage
) -> Iterator[tuple[str, dict[str, list[str]]]]:
    """For each folder of IN, the outputs' names that its items would have, each with its candidate inputs."""
    scan = Scan(source, out, depth=manifest.shape["folders"])
    types = scan.file_types(manifest.include)
    return ((folder, _by_output(manifest, types, folder, names)) for folder, names, _ in scan)


def _by_output(manifest: Manifest, types: Globs, folder: str, names: list[str]) -> dict[str, list[str]]:
    """Of a.jpg and the a.xml beside it, the handler's file types tell which was the input of a.json."""
    naming, found = manifest.naming, dict[str, list[str]]()
    for name in names:
        found.setdefault(naming.output(name), []).append(name)
    return {output: types.select(folder, some) or some for output, some in found.items()}


class LostNames:
    """As `lost_names`, for one folder at a time, and with none where IN is out of reach."""

    def __init__(self, manifest: Manifest, source: Storage | None = None) -> None:
        self._manifest, self._source = manifest, source if manifest.naming.loses_endings else None
        if manifest.naming.loses_endings and source is None:
            with contextlib.suppress(ShardrunError):
                self._source = open_root(manifest.input).storage

    def of(self, folder: str) -> dict[str, list[str]]:
        with contextlib.suppress(ShardrunError, OSError):
            return self._among(folder, self._source.list(folder)) if self._source else {}
        return {}

    def by_survey(self, folder: str) -> Callable[[Survey], dict[str, list[str]]]:
        """As `of`, for each of the folder's surveys in turn."""
        inputs = self._source and sort_inputs(self._source.list_pages(folder), self._manifest.naming)
        return lambda survey: self._among(folder, inputs.take(survey)) if inputs else {}

    def _among(self, folder: str, listing: Listing) -> dict[str, list[str]]:
        manifest = self._manifest
        if manifest.shape["folders"]:
            return _by_output(manifest, Globs(()), folder, sorted(without_litter(listing.folders)))
        return _by_output(manifest, Globs(manifest.include), folder, sorted(without_litter(listing.files)))


def lost_names(manifest: Manifest, out: RetryingStorage) -> dict[str, list[str]]:
    """Map outputs to their inputs, where their names drop the inputs' endings. IN must not have moved."""
    if not manifest.naming.loses_endings:
        return {}
    return {
        join(folder, output): [join(folder, name) for name in names]
        for folder, found in inputs_by_output(manifest, open_root(manifest.input), out)
        for output, names in found.items()
    }
