"""Find the outputs and failures whose inputs are no longer in IN. In any doubt, an input counts as being there."""

import itertools
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from shardrun.errors import ShardrunError, UsageError
from shardrun.inputs.root import open_root
from shardrun.job.ops.own_outputs import OwnOutputs
from shardrun.job.ops.status import read_failures
from shardrun.job.output_index import input_locations
from shardrun.job.output_kinds import surveyor_of
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.sorted_listing import sort_inputs
from shardrun.job.sources.plans import Plans
from shardrun.storage import Listing, RetryingStorage, Storage, join, split


class Orphan(NamedTuple):
    output: str
    item: str
    """As far as it can be told from the output's name."""
    is_failure: bool = False
    is_shared: bool = False
    """Its output is a pack which also holds the results of files that are there."""


def open_inputs(storage: RetryingStorage, manifest: Manifest, moved_to: str | None = None) -> list[Storage]:
    """Every IN that the job has had. One that is away may hold any input, unless the user says that it has moved."""
    found = [] if moved_to is None else [_open(moved_to, storage)]
    for location in input_locations(storage, manifest):
        try:
            found.append(_open(location, storage))
        except UsageError:
            if moved_to is None:
                raise
    return found


def _open(location: str, out: RetryingStorage) -> Storage:
    try:
        source = open_root(location).storage
        names = (name for page in source.list_pages("") for name in itertools.chain(*page))
        is_empty = all(join(source.location, name) == out.location for name in names)
    except (ShardrunError, OSError) as error:
        raise UsageError(str(error)) from None
    if is_empty:
        raise UsageError(f"IN is empty: {source.location}. Is it not mounted?")
    return source


def find_orphans(storage: RetryingStorage, manifest: Manifest, sources: list[Storage]) -> Iterator[Orphan]:
    find = _of_plans if manifest.has_plans else _of_files
    return find(storage, manifest, _Listings(sources))


class _Listings:
    def __init__(self, sources: list[Storage]) -> None:
        self._sources = sources
        self.names = lru_cache(16)(self._names)

    def _names(self, folder: str) -> set[str] | None:
        """All that is in a folder of IN, whatever a run would select. None if that cannot be known."""
        try:
            return {name for page in self.pages(folder) for name in itertools.chain(*page)}
        except (ShardrunError, OSError):
            return None

    def pages(self, folder: str) -> Iterator[Listing]:
        for source in self._sources:
            is_empty = True
            for page in source.list_pages(folder):
                is_empty = is_empty and not any(page)
                yield page
            if is_empty and _is_cut_off(source, folder):
                raise FileNotFoundError(folder)

    def lacks(self, item: str) -> bool:
        folder, name = split(item)
        return (names := self.names(folder)) is not None and name not in names and not self.finds(item)

    def finds(self, item: str) -> bool:
        """A web server's index may leave a file out, and a filesystem may list it in another letter case."""
        try:
            return any(source.info(item) for source in self._sources)
        except (ShardrunError, OSError):
            return True


def _is_cut_off(source: Storage, folder: str) -> bool:
    """Whether the folder lies behind a link to something that is away, which is listed as a file."""
    while folder and source.info(folder) is None:
        folder, name = split(folder)
        if name in source.list(folder).files:
            return True
    return False


def _of_files(storage: RetryingStorage, manifest: Manifest, inputs: _Listings) -> Iterator[Orphan]:
    own, naming = OwnOutputs(storage, manifest), manifest.naming
    listing_of = lru_cache(1)(lambda folder: sort_inputs(inputs.pages(folder), naming))
    for folder, survey in own.walk(surveyor_of(storage, manifest)):
        names = own.names(survey)
        if not (names or survey.failures) or (listing := listing_of(folder)) is None:
            continue
        present = list(itertools.chain(*listing.take(survey)))
        names.difference_update(naming.outputs(present))
        failures = survey.failures.difference(survey.finished())
        if failures or (names and manifest.has_pieces):  # in hidden files' names, a digest stands for a long one
            stems = {stem(name) for name in naming.outputs(present) for stem in (layout.stem, layout.checkpoint_stem)}
            names, failures = names - stems, failures - stems
        outputs = [join(folder, name) for name in sorted(names) if layout.stem(name) not in failures]
        found = [Orphan(output, output.removesuffix(naming.suffix)) for output in outputs]
        failed = sorted(join(folder, stem) for stem in failures)
        found += (
            Orphan(key, each.item, True) for key, each in zip(failed, read_failures(storage, failed), strict=True)
        )
        yield from (each for each in found if naming.loses_endings or not inputs.finds(each.item))


def _of_plans(storage: RetryingStorage, manifest: Manifest, inputs: _Listings) -> Iterator[Orphan]:
    own = OwnOutputs(storage, manifest)
    survey_of = lru_cache(1)(own.outputs.survey)
    for entry in Plans(storage).read_new():
        if not (gone := list(filter(inputs.lacks, items := entry.inputs))):
            continue
        survey = survey_of(entry.folder)
        for output in entry.pieces:
            is_failure = (name := split(output)[1]) in survey.failures and name not in survey.names
            if is_failure or name in survey.names or name in survey.checkpoints or name in survey.claims:
                yield from (Orphan(output, item, is_failure, len(gone) < len(items)) for item in gone)
