"""The finished lines of unfinished pieces: hidden files beside the outputs, numbered from 1 without a gap.

Each is published like an output, and never changes. Whoever claims a piece reads until a number is missing, so a piece
that has none costs one look, and no listing.
"""

import itertools
import json
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardrun.formats.piece_file import Line
from shardrun.inputs.version import Version
from shardrun.job.content.aside import CHECKPOINTS, Shelved
from shardrun.job.content.keys import Basis
from shardrun.job.protocol import layout
from shardrun.job.sinks.checkpoint_file import decode_lines
from shardrun.job.sinks.notes import ERRORS_NOTED
from shardrun.storage import Info, RetryingStorage
from shardrun.util.disk_dict import DiskDict


class Tally(NamedTuple):
    """How far a piece has come."""

    done: int = 0
    failed: int = 0
    errors: tuple[Line, ...] = ()
    """The first of them, as in an `ErrorNote`."""

    def plus(self, done: int, errors: tuple[Line, ...]) -> "Tally":
        noted = (self.errors + errors)[:ERRORS_NOTED] if errors else self.errors
        return Tally(self.done + done, self.failed + len(errors), noted)


@dataclass
class SavedLines:
    lines: DiskDict[int, Line] = field(default_factory=DiskDict)
    versions: dict[int, Version] = field(default_factory=dict)
    bases: dict[int, Basis] = field(default_factory=dict)
    retried: set[int] = field(default_factory=set)
    """Parts that have been errors, and are to be tried again."""
    older: set[int] = field(default_factory=set)
    """Parts that were saved earlier than the part before them, and so perhaps under another numbering."""
    checkpoints: int = 0

    def add(self, records: bytes) -> None:
        """Add a checkpoint's records. A later one replaces an earlier, but only a result replaces a result."""
        for part, line, version, moved_from, basis in decode_lines(records):
            if "result" not in (line or ()) and "result" in self.lines.get(part, ()):
                continue
            self.versions.pop(part, None)
            self.bases.pop(part, None)
            if line is None:
                self.lines.pop(part, None)
                self.retried.add(part)
            else:
                self.lines[part] = line
                self.older.discard(part)
                if part + 1 in self.lines:
                    self.older.add(part + 1)
            if version:
                self.versions[part] = version
            if basis:
                self.bases[part] = basis
            if moved_from is not None and _place_of(self.lines.get(moved_from)) == _place_of(line):
                del self.lines[moved_from]
                self.versions.pop(moved_from, None)
                self.bases.pop(moved_from, None)


class Checkpoints:
    def __init__(self, storage: RetryingStorage, runner: str) -> None:
        self._storage = storage
        self._runner = runner

    def read(self, output: str, plan: str, listed: int = sys.maxsize) -> SavedLines:
        """Read a piece's saved lines. NFS remembers a missing name, so claim it first, or read only those `listed`."""
        saved, storage = SavedLines(), self._storage
        while ahead := range(1, min(saved.checkpoints + 1, storage.raw.parallel, listed - saved.checkpoints) + 1):
            for data in storage.map(storage.read, [layout.checkpoint(output, saved.checkpoints + at) for at in ahead]):
                if data is None:
                    return saved
                saved.checkpoints += 1
                header, _, records = data.partition(b"\n")
                if (layout.parse(header) or {}).get("plan") == plan:
                    saved.add(records)
        return saved

    def numbers(self, output: str) -> list[int]:
        """Return the numbers of a piece's checkpoints, without listing its folder."""
        return list(
            itertools.takewhile(lambda at: self._storage.exists(layout.checkpoint(output, at)), itertools.count(1))
        )

    def lines_of(self, output: str, numbers: Iterable[int]) -> Iterator[Line]:
        """Yield every line in these checkpoints, whichever plan it is of."""
        for number in numbers:
            records = (self._storage.read(layout.checkpoint(output, number)) or b"").partition(b"\n")[2]
            yield from filter(None, (saved.line for saved in decode_lines(records)))

    def plan_of(self, output: str, number: int) -> str:
        return str(self._header(output, number).get("plan", ""))

    def tally(self, output: str, number: int) -> Tally:
        header = self._header(output, number)
        return Tally(header.get("done", 0), header.get("failed", 0), tuple(header.get("errors", ())))

    def add(self, output: str, plan: str, tally: Tally, records: bytes, after: int) -> int:
        """Publish one under the first free number `after` that one, and return it. `tally` is the whole piece's."""
        data, number = _encode(plan, tally, records), after + 1
        while not self._storage.put(layout.draft(self._runner, output), layout.checkpoint(output, number), data):
            number += 1  # a runner that was taken for dead is writing too
        return number

    def start_from(self, published: Info, output: str, plan: str, tally: Tally, records: bytes) -> None:
        """Keep lines of a published piece that is about to be removed. Until it is, `are_void` spares them."""
        data = _encode(plan, tally, records, copy_of=[published.size, published.modified])
        self._storage.put(layout.draft(self._runner, output), layout.checkpoint(output, 1), data, replace=True)

    def are_void(self, output: str, file: str) -> bool:
        """Whether the checkpoints of a piece that was listed as published may go. `retry` may be taking it back."""
        copy_of, published = self._header(output, 1).get("copy_of"), self._storage.info(file)
        return published is not None and copy_of != [published.size, published.modified]

    def set_aside(self, output: str, numbers: list[int]) -> None:
        """Keep the records of each plan in one file, without the headers."""
        by_plan: dict[object, list[bytes]] = {}
        for data in self._storage.map(self._storage.read, [layout.checkpoint(output, at) for at in sorted(numbers)]):
            header, _, records = (data or b"").partition(b"\n")
            by_plan.setdefault((layout.parse(header) or {}).get("plan"), []).append(records)
        for records in map(b"".join, by_plan.values()):
            self._storage.put(layout.draft(self._runner, output), Shelved.new(output, CHECKPOINTS).key(), records)
        self.remove(output, numbers)

    def remove(self, output: str, numbers: Iterable[int]) -> None:
        keys = [layout.checkpoint(output, number) for number in sorted(numbers, reverse=True)]
        self._storage.map(self._storage.remove_if_allowed, keys)

    def _header(self, output: str, number: int) -> dict[str, Any]:
        return layout.parse(self._storage.first_line(layout.checkpoint(output, number))) or {}


def _place_of(line: Line | None) -> str:
    """Return what tells a line from the others of its piece, in a form that compares whatever its values are."""
    return repr({name: value for name, value in (line or {}).items() if name != "result"})


def _encode(plan: str, tally: Tally, records: bytes, **more: object) -> bytes:
    return json.dumps({"plan": plan, **more, **tally._asdict()}).encode() + b"\n" + records
