"""The source in which each file or folder of IN is an item, and its output is named after it."""

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from operator import itemgetter

from shardrun.cutters.registry import Cutters
from shardrun.errors import ShardrunError
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import open_root
from shardrun.inputs.scan import Group, without_litter
from shardrun.inputs.split.splitter import WholeFile
from shardrun.job.content.file_check import FileCheck
from shardrun.job.content.records import Records
from shardrun.job.content.touched import describe_changes
from shardrun.job.protocol import layout
from shardrun.job.protocol.endings import Endings
from shardrun.job.protocol.failures import read_failures
from shardrun.job.protocol.layout import Naming
from shardrun.job.protocol.outputs import subfolders
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.selection import Selection
from shardrun.job.sinks.sink import Sink
from shardrun.job.sorted_listing import sort_inputs
from shardrun.job.sources.listings import InputListings
from shardrun.job.sources.piece import Listed, Orphan, Piece
from shardrun.job.sources.sample import RandomSample, of_file
from shardrun.job.sources.source import Planner, RunContext, Source
from shardrun.storage import Listing, Storage, join, split
from shardrun.util.disk_dict import DiskDict
from shardrun.util.external_sort import external_sort


@dataclass(eq=False)
class FileSource(Source):
    def __post_init__(self) -> None:
        self.claimed_unit = "file" if self._cutters and not self._cutters.are_joined else "item"
        self._inputs_in = lru_cache(64)(self._list_inputs)

    def planner(self, run: RunContext, sink: Sink) -> Planner:
        return _FilePlanner(run, sink, self.naming, self._cutters)

    def piece(self, output: str) -> Piece:
        name = output.removesuffix(self.naming.suffix)
        inputs = self._inputs_in(split(output)[0]).get(output, []) if self.naming.loses_endings else [name]
        return Piece(output, WholeFile(inputs[0] if inputs else name), self._cutters.place_fields, inputs=inputs)

    def has_taken(self, name: str, sink: Sink) -> bool:
        output = self.naming.output(name)
        return sink.outputs.exists(output) or self._storage.exists(layout.failure_record(output))

    def listed(self, sink: Sink, folder: str = "") -> Iterator[Listed]:
        """Yield the outputs in the order in which `sorted` would put their items' paths, in flat memory."""
        for each in external_sort(self._entries(sink, folder), key=itemgetter(0)):
            if each[0].endswith("/"):
                yield from self.listed(sink, each[0][:-1])
            else:
                yield Listed(*each)

    def _entries(self, sink: Sink, folder: str) -> Iterator[tuple]:  # type: ignore[type-arg]
        """Yield the fields of each `Listed` in the folder, and the path of each subfolder with a slash at its end."""
        suffix, inputs = self.naming.suffix, self._root and sort_inputs(self._root.list_pages(folder), self.naming)
        for survey in sink.surveyor.surveys_if(folder, sink.own_folders.has):
            yield from ((path + "/",) for path in subfolders(folder, survey))
            known = self._by_output(folder, inputs.take(survey)) if inputs else {}
            for name in survey.names.difference(survey.folders) | (survey.checkpoints.keys() - survey.failures):
                # Other hidden names may be outputs, of inputs that were named. These are macOS metadata files.
                if name.endswith(suffix) and not name.startswith("._"):
                    items = known.get(output := join(folder, name), ())
                    item = items[0] if len(items) == 1 else output.removesuffix(suffix)
                    latest = max(survey.checkpoints.get(name, [0]))
                    yield item, output, None, layout.stem(name) in survey.cut_marks, latest
            failed = sorted(join(folder, stem) for stem in survey.failures.difference(survey.finished()))
            for output, failure in zip(failed, read_failures(self._storage, failed), strict=True):
                yield failure.item, output, failure

    def orphans(self, sink: Sink, inputs: InputListings) -> Iterator[Orphan]:
        naming = self.naming
        listing_of = lru_cache(1)(lambda folder: sort_inputs(inputs.pages(folder), naming))
        for folder, survey in sink.walk(sink.surveyor):
            names = sink.names(survey)
            if not (names or survey.failures) or (listing := listing_of(folder)) is None:
                continue
            present = list(naming.outputs(itertools.chain(*listing.take(survey))))
            names.difference_update(present)
            failures = survey.failures.difference(survey.finished())
            if failures or names:  # in the names of hidden files, a digest stands for a long name
                stems = {stem(name) for name in present for stem in (layout.stem, layout.checkpoint_stem)}
                names, failures = names - stems, failures - stems
            outputs = [join(folder, name) for name in sorted(names) if layout.stem(name) not in failures]
            found = [Orphan(output, output.removesuffix(naming.suffix)) for output in outputs]
            failed = sorted(join(folder, stem) for stem in failures)
            for key, failure in zip(failed, read_failures(self._storage, failed), strict=True):
                found.append(Orphan(key, failure.item, is_failure=True))
            for each in found:
                if naming.loses_endings or not inputs.finds(each.item):
                    is_ours = (
                        each.is_failure or self._is_recorded(each.output) or split(each.output)[1] not in survey.names
                    )
                    yield each if is_ours else each._replace(is_users=True)

    def _is_recorded(self, output: str) -> bool:
        """In a job that began without records, any file that is named like an output may be one."""
        return self._manifest.first_format < 3 or os.fsencode(output) in self._recorded

    @cached_property
    def _recorded(self) -> DiskDict[bytes, None]:
        (found := DiskDict[bytes, None]()).update((os.fsencode(each.output), None) for each in Records(self._storage))
        return found

    def _changes(self, sink: Sink, selection: Selection, root: Storage) -> Iterator[str]:
        latest = Records(self._storage).latest()
        return describe_changes(root, ((each.item, each.stamp, each.content) for each in latest))

    @cached_property
    def _root(self) -> Storage | None:
        """IN, if it is within reach and the name of an output does not tell its input."""
        with contextlib.suppress(ShardrunError):
            if self.naming.loses_endings:
                return self._inputs or open_root(self._manifest.input).storage
        return None

    def _list_inputs(self, folder: str) -> dict[str, list[str]]:
        with contextlib.suppress(ShardrunError, OSError):
            return self._by_output(folder, self._root.list(folder)) if self._root else {}
        return {}

    def _by_output(self, folder: str, listing: Listing) -> dict[str, list[str]]:
        """Return the inputs of each output. The handler's file types tell if a.json is from a.jpg or from a.xml."""
        types, found = Globs(() if self.depth else self._manifest.include), dict[str, list[str]]()
        for name in sorted(without_litter(listing.folders if self.depth else listing.files)):
            found.setdefault(self.naming.output(name), []).append(name)
        return {
            join(folder, output): [join(folder, name) for name in types.select(folder, some) or some]
            for output, some in found.items()
        }


class _FilePlanner(Planner):
    def __init__(self, run: RunContext, sink: Sink, naming: Naming, cutters: Cutters) -> None:
        super().__init__()
        self._run, self._session, self._naming, self._cutters = run, run.session, naming, cutters
        self._endings = Endings(run.session.storage, run.session.id, naming, run.root.storage, self._has_rivals)
        self._check = FileCheck(run, sink, naming)
        self._names: dict[str, list[str]] = {}
        self._was_done = False

    def items(self, found: Iterable[Group]) -> Iterator[Group]:
        """Under --follow this is called for each scan. Only the first with any files is checked before its work."""
        is_first, self._was_done = not self._names, False
        groups: Iterable[Group] = map(self._take, found)
        if is_first and self._check.is_needed_first:
            groups = list(groups)
            with self._run.planning:
                self._was_done = bool(self._names) and self._check.check(self._names, is_last=False) == 0
        yield from groups

    def _take(self, group: Group) -> Group:
        self._naming.check(*group)
        if self._naming.loses_endings:
            self._endings.take(group.folder, group.names)
        if self._cutters and not self._cutters.are_joined:
            self.sizes |= dict.fromkeys(join(group.folder, name) for name in self._naming.outputs(group.names))
        if group.names:
            earlier = self._names.get(group.folder)
            self._names[group.folder] = earlier + group.names if earlier else group.names
        return group

    def population(self) -> tuple[int, str]:
        return sum(map(len, self._names.values())), "folder" if self._run.settings.folders else "file"

    def sample(self, size: int) -> RandomSample:
        items = (join(folder, name) for folder, names in self._names.items() for name in names)
        return RandomSample.draw(size, (of_file(item, (item,)) for item in items), *self.population())

    def is_current(self) -> bool:
        return self._was_done or not self._check.check(self._names, is_last=True)

    def piece_of(self, item: str) -> Piece | None:
        if not self._cutters:
            return None
        output, epoch = self._naming.output(item), (self._session.joined or self._run.manifest).epoch
        return Piece(output, WholeFile(item), self._cutters.place_fields, epoch=epoch)

    def _has_rivals(self) -> bool:
        """Whether a run with another filter is at work."""
        session = self._session
        others = Peers(session.storage, session.id, session.beat.stale_after).look_around(fresh=True)
        return any(peer.beat and peer.beat.filter != session.beat.filter for peer in others)
