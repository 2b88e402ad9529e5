"""What is known of outputs that have one input each. Runners publish it in batches, which never change.

A record states a fact, and needs no order: this input had this content, and this model made this result of it. Only
the *last word* on an output, the record that was written in view of all its others, spares it a closer look.
"""

import contextlib
import itertools
import json
import os
import threading
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from shardrun.errors import ShardrunError
from shardrun.job.protocol import layout
from shardrun.storage import RetryingStorage, join
from shardrun.util.external_sort import external_sort

INTERVAL = 5.0
"""The longest that a record waits, while its runner has work."""
_FULL_BATCH, _MOST_SMALL = 1000, 64

Usable = Callable[[str, bool], str | None]
"""Given a result's model and whether it was cut off, it returns the model under which this job may have it."""


class Record(NamedTuple):
    output: str
    item: str
    stamp: str = ""
    content: str = ""
    """The digest of the input."""
    result: str = ""
    """The digest of the output. A record without one says that the output has gone, or is about to."""
    is_cut_off: bool = False
    model: str = ""
    after: int = 0
    """How many records the output had when this one was written."""


def last_word(history: Sequence[Record]) -> Record | None:
    return next((record for record in history if record.after == len(history) - 1), None)


class Records:
    def __init__(self, storage: RetryingStorage, runner: str = "") -> None:
        self._storage = storage
        self._runner = runner

    def names(self) -> list[str]:
        return [name for name in self._storage.list(layout.RECORDS, fresh=True).files if name[0] != "."]

    def __iter__(self) -> Iterator[Record]:
        """A record may come twice, since a batch is removed only once another holds its records."""
        return (record for batch in self.batches() for record in map(Record, *batch))

    def histories(self, outputs: Container[str]) -> dict[str, list[Record]]:
        found: dict[str, list[Record]] = {}
        for batch in self.batches():
            for row in itertools.compress(zip(*batch, strict=True), map(outputs.__contains__, batch[0])):
                if (record := Record(*row)) not in (history := found.setdefault(record.output, [])):
                    history.append(record)
        return found

    def latest(self) -> Iterator[Record]:
        """Yield the last record of each output that has not gone, in flat memory."""
        for _, history in itertools.groupby(external_sort(self, attrgetter("output")), attrgetter("output")):
            if (record := max(history, key=attrgetter("after"))).result:
                yield record

    def add(self, records: Iterable[Record]) -> list[str]:
        """Publish these, and return the names of their batches."""
        records, names = iter(records), []
        while batch := list(itertools.islice(records, _FULL_BATCH)):
            names.append(name := f"{len(batch)}-{os.urandom(8).hex()}")
            data = json.dumps(dict(zip(Record._fields, zip(*batch, strict=True), strict=True))).encode()
            self._storage.put(layout.record_draft(self._runner), join(layout.RECORDS, name), data)
        return names

    def remove(self, names: Iterable[str]) -> None:
        self._storage.map(self._storage.remove_if_allowed, [join(layout.RECORDS, name) for name in names])

    def merge(self) -> None:
        """Put small batches together, if there are many. It is safe beside any other reader, writer or merger."""
        small = [name for name in self.names() if name.find("-") < 3]  # fewer than 100 records
        if len(small) > _MOST_SMALL:
            self.add(record for batch in self._read(small) if batch for record in map(Record, *batch))
            self.remove(small)

    def batches(self) -> Iterator[list[list[Any]]]:
        read, is_whole = set[str](), False
        while not is_whole:
            names, is_whole = [name for name in self.names() if name not in read], True
            read.update(names)
            for batch in self._read(names):
                is_whole &= batch is not None  # otherwise another has taken its place
                if batch:
                    yield batch

    def _read(self, names: list[str]) -> Iterator[list[list[Any]] | None]:
        """Yield each batch's columns, or None if it has gone. A damaged one, as a power cut can leave, has none."""
        storage = self._storage
        for at in range(0, len(names), step := storage.raw.parallel):
            for data in storage.map(storage.read, [join(layout.RECORDS, name) for name in names[at : at + step]]):
                columns = layout.parse(data) or {}
                yield None if data is None else [columns[name] for name in Record._fields if columns]


class RecordWriter:
    """Publishes a runner's records. Until a batch is full, each takes the place of the last, so that few files stay."""

    def __init__(self, records: Records, clock: Callable[[], float] = time.monotonic) -> None:
        self._records = records
        self._clock = clock
        self._waiting: list[Record] = []
        self._saved = 0
        """How many of those are in the batch that is not full."""
        self._open: list[str] = []
        self._due = 0.0
        self._saving = threading.Lock()

    def add(self, records: Iterable[Record]) -> None:
        if len(self._waiting) == self._saved:
            self._due = self._clock() + INTERVAL
        self._waiting.extend(list(records))

    def tend(self, is_idle: bool) -> None:
        if is_idle or self._clock() >= self._due or len(self._waiting) >= _FULL_BATCH:
            self.flush()

    def flush(self) -> None:
        with self._saving:
            if len(batch := self._waiting[:]) > self._saved:
                self._due = self._clock() + INTERVAL
                names, replaced, self._saved = self._records.add(batch), self._open, len(batch) % _FULL_BATCH
                self._open = names[-1:] if self._saved else []
                del self._waiting[: len(batch) - self._saved]
                self._records.remove(replaced)

    def close(self) -> None:
        """If OUT takes no more, the next check adopts those outputs."""
        with contextlib.suppress(ShardrunError):
            self.flush()
