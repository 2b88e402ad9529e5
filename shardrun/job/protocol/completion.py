"""Whether a job is complete, when its runs select different items and failures are retried meanwhile.

A run that finds work leaves a record of its selection in `unfinished/`, before it claims anything. A run that has
settled all its items removes the records that it covers. The job is complete if it is marked so and no record has work.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import groupby

from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Outputs, Surveyor
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.selection import Filter, Selection, update
from shardrun.storage import RetryingStorage, join, split
from shardrun.util.logs import log


@dataclass(frozen=True)
class Unfinished:
    key: str
    selection: Selection
    awaited: list[str] | None = None
    """The selection's only items without outputs. It is unfinished whenever one of them is not settled."""

    def write(self, storage: RetryingStorage, runner: str) -> None:
        update(storage, runner, self.key, layout.dump(asdict(self.selection) | {"awaited": self.awaited}))

    def explain(self, out: str) -> str:
        what = "work left" if self.awaited is None else "items to do again"
        return (
            f"The run over {self.selection.filter.words} has {what}. Let it finish, or start it again. "
            f"To give it up, remove {join(out, self.key)} and repeat a finished run."
        )

    def has_work(self, outputs: Surveyor, fresh: bool) -> bool:
        if self.awaited is None:
            return True
        by_folder: dict[str, set[str]] = {}
        for folder, name in map(split, self.awaited):
            by_folder.setdefault(folder, set()).add(name)
        for folder, surveys in groupby(outputs.survey_each(list(by_folder), fresh), key=lambda pair: pair[0]):
            left = by_folder[folder]
            for _, survey in surveys:
                left = {name for name in left - survey.names if layout.stem(name) not in survey.failures}
            if left:
                return True
        return False


def unfinished(storage: RetryingStorage, outputs: Surveyor, fresh: bool = False) -> list[Unfinished]:
    return [record for record in _read_all(storage, fresh) if record.has_work(outputs, fresh)]


def is_complete(storage: RetryingStorage, outputs: Outputs) -> bool:
    return storage.exists(layout.COMPLETE) and not unfinished(storage, outputs, fresh=True)


def mark_incomplete(storage: RetryingStorage) -> None:
    storage.remove(layout.COMPLETE)


def await_outputs(storage: RetryingStorage, runner: str, outputs: list[str]) -> None:
    """Call this before removing outputs, so that a run which does not select them cannot complete the job."""
    key = join(layout.UNFINISHED, layout.digest("\0".join(outputs)))
    Unfinished(key, Selection.read(storage) or Selection(), outputs).write(storage, runner)
    mark_incomplete(storage)


def stop_awaiting(storage: RetryingStorage, runner: str, outputs: list[str]) -> None:
    """Call this before removing outputs for good. A failure's output may be given by its stem."""
    gone = set(map(layout.failure_record, outputs))
    for record in _read_all(storage, fresh=True):
        if (
            record.awaited
            and (left := [o for o in record.awaited if layout.failure_record(o) not in gone]) != record.awaited
        ):
            replace(record, awaited=left).write(storage, runner)


class Completion:
    """Records whether this run's items are all settled. Make it before the scan of IN begins."""

    def __init__(self, storage: RetryingStorage, peers: Peers, runner: str, filter: Filter) -> None:
        self.filter = filter
        self._storage = storage
        self._peers = peers
        self._runner = runner
        self._earlier = {join(layout.UNFINISHED, name) for name in storage.list(layout.UNFINISHED).files}
        self._own: str | None = None

    def announce(self, selection: Selection) -> None:
        """Say that this selection has work left. Runs of one selection share the record."""
        key = join(layout.UNFINISHED, layout.digest(self.filter.digest + selection.items))
        if split(key)[1] not in self._storage.list(layout.UNFINISHED, fresh=True).files:
            Unfinished(key, selection).write(self._storage, self._runner)
        if self._own and self._own != key:  # the record from before our scan ended
            self._storage.remove(self._own)
        self._own = key
        mark_incomplete(self._storage)

    def finish(self, selection: Selection, failed: list[str], outputs: Outputs) -> list[Unfinished]:
        """Say that all of this selection is settled. Mark the job complete, or return what is left of other runs."""
        storage = self._storage
        key = join(layout.UNFINISHED, f"{selection.items or self.filter.digest}.failed")
        if failed:  # `retry` may take these back at any moment, and may have since our last listing
            Unfinished(key, selection, failed).write(storage, self._runner)
        for record in _read_all(storage, fresh=True):
            if not (failed and record.key == key) and self._covers(selection, record):
                storage.remove(record.key)
        # Read again, so that of two runs that finish together, one sees that the other's record has gone.
        left = [record for record in unfinished(storage, outputs, fresh=True) if record.key != key]
        if not left:
            update(storage, self._runner, layout.COMPLETE, b"%d\n" % selection.total)
        return left

    def _covers(self, own: Selection, record: Unfinished) -> bool:
        other = record.selection
        if record.key == self._own or (other.items and other.items == own.items):
            return True
        if other.filter == self.filter:  # an earlier scan found no more than ours; one that goes on will announce again
            return record.key in self._earlier or not other.items
        if record.key not in self._earlier or not self.filter.corrects(other.filter) or self._overlapped(other.filter):
            return False
        if record.awaited is None and (self.filter.exclude or self.filter.source != other.filter.source):
            log.info("An earlier run did not finish: %s. This run's items are now the whole job.", other.filter.words)
        return True

    def _overlapped(self, other: Filter) -> bool:
        """Whether a runner with that filter has beaten during this run, or may live and have items that we lack."""
        self._peers.look_around(fresh=True)
        takes_all = self.filter == Filter(other.source) and not other.follow
        peers = (peer for peer in self._peers.known.values() if peer.beat and peer.beat.filter == other.digest)
        return any(peer.has_beaten or not (peer.gone or takes_all) for peer in peers)


def _read_all(storage: RetryingStorage, fresh: bool) -> Iterator[Unfinished]:
    for again in (False, True, True):
        keys = [join(layout.UNFINISHED, name) for name in storage.list(layout.UNFINISHED, fresh or again).files]
        keys = sorted(key for key in keys if not split(key)[1].startswith("."))
        found = storage.map(storage.read, keys)
        if None not in found:  # otherwise, the run that removed it may have put another in its place
            break
    for key, data in zip(keys, found, strict=True):
        if data is not None:
            record = layout.parse(data) or {}
            yield Unfinished(key, Selection.decode(record) or Selection(), record.get("awaited"))
