"""Give items that have no output the results that were made from the same content before."""

import contextlib
import os
from collections.abc import Container, Iterator
from typing import NamedTuple

from shardrun.errors import UsageError
from shardrun.inputs.content import content_of, size_of, stamps
from shardrun.job.content.aside import list_shelved
from shardrun.job.content.checks import Checks, read_each
from shardrun.job.content.records import Record, Records, last_word
from shardrun.job.protocol import layout
from shardrun.job.sinks.sink import Sink
from shardrun.job.sources.listings import InputListings
from shardrun.job.sources.source import RunContext
from shardrun.util.disk_dict import DiskDict

_MOST_SPARES = 8


class _Spare(NamedTuple):
    record: Record
    job: int
    """0 for this job, and from 1 the folders of `--reuse`."""
    places: list[str]
    """Where the result may be: aside, or under its output's name."""


class FileReuse:
    """The results that are looked at are those set aside, those of outputs not `selected`, and other jobs'."""

    def __init__(self, run: RunContext, sink: Sink, checks: Checks, selected: Container[str]) -> None:
        self._run, self._sink, self._checks, self._selected = run, sink, checks, selected
        self._storage, self._root = run.session.storage, run.root.storage
        self._records = Records(self._storage, run.session.id)
        self._jobs = [(self._storage, run.manifest), *run.reuse]
        self._moved: dict[str, str] = {}
        """The outputs whose results have been given to another item, each with its own input."""

    def restore(self, wanted: dict[str, str]) -> Iterator[str]:
        """Yield the outputs that are there now. An input is read only if some result's input was like it."""
        found = dict(zip(wanted, stamps(self._root, list(wanted.values())), strict=True))
        sought = {self._likeness(wanted[output], stamp) for output, stamp in found.items()}
        spares, digests, offered = DiskDict[bytes, list[_Spare]](), DiskDict[bytes, str](), set[object]()
        for spare in self._spares(sought) if wanted else ():
            record = spare.record
            offered.add(self._likeness(record.item, record.stamp))
            digests[os.fsencode(f"{record.stamp}\0{record.item}")] = record.content
            key = self._key(record.item, record.content)
            others = [each for each in spares.get(key, []) if each.places != spare.places]
            spares[key] = [*others[-_MOST_SPARES:], spare]
        likely = [output for output, stamp in found.items() if self._likeness(wanted[output], stamp) in offered]
        histories = self._records.histories(set(likely)) if likely else {}

        def restore(output: str) -> Record | None:
            item, stamp = wanted[output], found[output]
            if not (content := digests.get(os.fsencode(f"{stamp}\0{item}"))):
                stamp, content = content_of(self._root, item)
            alike = spares.get(self._key(item, content), []) if content else []
            for record, job, places in alike:
                source, known = self._jobs[job][0], (record.result, record.is_cut_off)
                if result := next(filter(None, (self._sink.restore(output, source, at, *known) for at in places)), ""):
                    ours = (each.record for each in alike if not each.job)
                    self._moved |= {each.output: each.item for each in ours if each.output not in self._selected}
                    after = len(histories.get(output, ()))
                    return record._replace(output=output, item=item, stamp=stamp, result=result, after=after)
            return None

        for some in self._checks.steps(likely):
            self._records.add(restored := list(filter(None, read_each(self._storage, restore, some))))
            yield from (record.output for record in restored)

    def superseded(self) -> list[Record]:
        """Return the outputs outside the selection whose inputs have moved, or whose model has been given up."""
        manifest, outputs = self._run.manifest, set[str]()
        with contextlib.suppress(UsageError):  # an IN that is out of reach may hold them
            inputs = InputListings(self._storage, manifest) if self._moved else None
            outputs.update(output for output, item in sorted(self._moved.items()) if inputs and inputs.lacks(item))
        usable = manifest.usable(manifest)
        others = (record for record in (self._records if manifest.epoch else ()) if record.output not in self._selected)
        suspects = {record.output for record in others if record.result and not usable(record.model, record.is_cut_off)}
        found = []
        for output, history in (self._records.histories(outputs | suspects) if outputs or suspects else {}).items():
            last = last_word(history)
            made = [record for record in ([last] if last else history) if record.result]
            if made and (output in outputs or not any(usable(each.model, each.is_cut_off) for each in made)):
                found.append(made[0]._replace(after=len(history)))
        return found

    def _spares(self, sought: set[object]) -> Iterator[_Spare]:
        for job, (storage, manifest) in enumerate(self._jobs):
            usable, shelved = self._run.manifest.usable(manifest), list_shelved(storage)
            with_sides = set(storage.list(layout.SIDES).files)
            for record in Records(storage):
                model = usable(record.model, record.is_cut_off)
                if model and record.content and record.result and self._likeness(record.item, record.stamp) in sought:
                    name = layout.digest(record.output)
                    places = [each.key() for each in shelved.get(name, ()) if each.result == record.result]
                    if (job or record.output not in self._selected) and name not in with_sides:
                        places += self._sink.files_named(record.output) if layout.is_inside(record.output) else []
                    if places:
                        yield _Spare(record._replace(model=model), job, places)

    def _likeness(self, item: str, stamp: str) -> object:
        return (item, size_of(stamp)) if self._run.model.knows_names else size_of(stamp)

    def _key(self, item: str, content: str) -> bytes:
        """A handler or a command may use its input's name too."""
        return os.fsencode(content + item if self._run.model.knows_names else content)
