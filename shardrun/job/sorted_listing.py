"""Go through a folder of millions of files a batch at a time, in OUT and IN side by side, in flat memory."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter

from shardrun.errors import ShardrunError, TempFolderError
from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Outputs, Survey, Surveyor
from shardrun.storage import Listing, RetryingStorage
from shardrun.util.external_sort import external_sort

BATCH_SIZE = 2000
"""In names. An output is never parted from its placeholders and its failure record."""

_Entry = tuple[str, str, bool]
"""The output's key, the name, and whether that is a folder's."""
_key_of_entry = itemgetter(0)


def _key_of_output(name: str) -> str:
    """The same for a long name and for its digest. HOME comes first, since it says whose the folder is."""
    return "" if name == layout.HOME else layout.checkpoint_stem(name)


class SortedListing:
    """A folder's names, grouped and ordered by the outputs that they belong to. It can be read once."""

    def __init__(self, pages: Iterable[Listing], output_of: Callable[[str], str]) -> None:
        self._groups = itertools.groupby(external_sort(_entries(pages, output_of), _key_of_entry), _key_of_entry)
        self._next = next(self._groups, None)

    def batches(self) -> Iterator[Listing]:
        """At least one, so that an empty folder is seen too."""
        while True:
            batch = Listing([], [])
            while self._next and len(batch.files) + len(batch.folders) < BATCH_SIZE:
                self._advance(batch)
            yield batch
            if not self._next:
                return

    def take(self, survey: Survey) -> Listing:
        """The names that belong to a survey's outputs. A folder's surveys must come in their order."""
        keys = set(
            map(_key_of_output, itertools.chain(survey.names, survey.failures, survey.claims, survey.checkpoints))
        )
        found, last = Listing([], []), max(keys, default="")
        while self._next and self._next[0] <= last:
            self._advance(found if self._next[0] in keys else Listing([], []))
        return found

    def _advance(self, into: Listing) -> None:
        assert self._next
        for _, name, is_folder in self._next[1]:
            (into.folders if is_folder else into.files).append(name)
        self._next = next(self._groups, None)


def sort_inputs(pages: Iterable[Listing], naming: layout.Naming) -> SortedListing | None:
    """None if the folder of IN cannot be listed."""
    try:
        return SortedListing(pages, naming.output)
    except TempFolderError:
        raise
    except (ShardrunError, OSError):
        return None


class BatchedSurveyor(Surveyor):
    """For a job of files. Each survey has some of a folder's outputs, with all that is known of them."""

    def __init__(self, storage: RetryingStorage, outputs: Outputs) -> None:
        super().__init__(storage)
        self._outputs = outputs

    def surveys(self, folder: str, fresh: bool = False) -> Iterator[Survey]:
        if fresh:
            self._storage.raw.refresh(folder)
        listing = self._storage.retry(lambda: SortedListing(self._storage.raw.list_pages(folder), _output_of))
        return (self._outputs.survey_of(folder, batch) for batch in listing.batches())


def _entries(pages: Iterable[Listing], output_of: Callable[[str], str]) -> Iterator[_Entry]:
    for files, folders in pages:
        yield from ((_key_of_output(output_of(name)), name, False) for name in files)
        yield from ((_key_of_output(output_of(name)), name, True) for name in folders)


def _output_of(name: str) -> str:
    marker = name[0] == "." and (layout.MARKER.fullmatch(name) or layout.CHECKPOINT.fullmatch(name))
    return marker["stem"] if marker else name
