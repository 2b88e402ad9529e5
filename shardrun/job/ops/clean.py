"""`clean`: delete what was set aside, and the records and keys that only described it."""

from itertools import chain, groupby
from operator import attrgetter

from shardrun.inputs.content import size_of, stamps
from shardrun.job.content.key_files import VOID, KeyFiles
from shardrun.job.content.records import Records, last_word
from shardrun.job.ops.reset import Reset
from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage
from shardrun.util.external_sort import external_sort


class Cleaning(Reset):
    def __init__(self, storage: RetryingStorage) -> None:
        super().__init__(storage)
        self.require_no_runner()
        self._key_files = KeyFiles(storage)
        self._keys = [each.key() for each in chain(*self._key_files.aside.values())]
        self.count = len(self._keys)

    def size(self) -> int:
        return sum(max(0, size_of(stamp)) for stamp in stamps(self._storage.raw, self._keys))

    def delete(self) -> None:
        key_files, records = self._key_files, Records(self._storage, self._id)
        with self._changing([]):
            needed = {name for digest in key_files.by_output for name in key_files.in_place(digest)}
            key_files.remove([name for name in key_files if name not in needed and name.result != VOID])
            self._storage.map(self._storage.remove_tree, self._keys)
            self._storage.map(self._storage.remove_tree, (layout.CHECKS, layout.SCANS, layout.REVIEWS))
            batches, histories = records.names(), groupby(external_sort(records, _output), _output)
            unique = (list(dict.fromkeys(history)) for _, history in histories)
            # A history with no last word stays whole, since only the output itself can tell which record is its own.
            kept = ([last._replace(after=0)] if (last := last_word(history)) else history for history in unique)
            records.add(chain.from_iterable(kept))
            records.remove(batches)


_output = attrgetter("output")
