"""The plans of `--split` and `--pack`: which inputs make up each piece.

A plan is made in a check of IN, and published like any output. It never changes: inputs that come later get a further
plan. So does an input that has changed, and its later entry then replaces the earlier.
"""

import json
import os
import threading
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from shardrun.cutters.registry import Cutters
from shardrun.errors import UsageError
from shardrun.inputs.split.packs import Archive, MemberGlobs, Pack
from shardrun.inputs.split.rows import Rows
from shardrun.inputs.split.splitter import Splitter
from shardrun.inputs.split.stretch import FileStretch, Joining
from shardrun.inputs.tables import Table
from shardrun.inputs.version import Version
from shardrun.job import migrate
from shardrun.job.protocol import layout
from shardrun.job.sources.piece import Piece, piece_name
from shardrun.job.sources.sample import Candidate, of_file, of_rows
from shardrun.storage import RetryingStorage, split


def new_plan_id() -> str:
    return os.urandom(8).hex()


def number_of(piece: str) -> int:
    return int(piece.rpartition("-")[2])


class Stretches(NamedTuple):
    """How a file is split on its parts."""

    parts: int | None
    """None if they could not be counted."""
    each: int
    joined: str
    """The name in OUT of the file that their results are joined into, if they are."""
    counted_for: str = ""
    """With --cut, the id of the model that they were counted for. Other code may give other parts."""

    @property
    def pieces(self) -> int:
        return max(1, -(-(self.parts or 0) // self.each))


@dataclass(frozen=True)
class Planned:
    """One line of a plan: a table, a file in stretches, an archive, or a pack of files."""

    place: str
    """Its unique name in OUT: a table's folder, or a pack's name."""
    names: str = field(repr=False)
    """Its inputs, joined by NUL, which takes a third of the memory of a list."""
    version: Version | None = None
    """The version of its table or archive. A pack of files has none."""
    table: Table | None = None
    sha256: str | None = None
    globs: MemberGlobs = field(default_factory=MemberGlobs)
    id: str = field(default_factory=new_plan_id)
    """A later entry has the same id if every piece that both have is the same."""
    holds_urls: bool = False
    """Whether the --from column holds URLs, not paths."""
    hosts: tuple[str, ...] | None = None
    """The web hosts that its first cells name. If the plan does not say, each run reads them from the table."""
    stamp: str = ""
    """That of its table or archive, on the machine that planned it."""
    ends: str = ""
    """Without a `sha256`, the digest of that file's first and last bytes."""
    epoch: int = 0
    seeded: tuple[str, ...] = ()
    """Digests of the earlier results that its pieces have been offered."""
    stretches: Stretches | None = None

    @property
    def folder(self) -> str:
        return self.place if self.table or self.stretches else ""

    @property
    def join(self) -> str:
        """The name of the piece that joins the others, if there is one."""
        return f"{self.place}/join-{self.stretches.pieces:05}" if self.stretches and self.stretches.joined else ""

    @property
    def pieces(self) -> list[str]:
        """The names of its pieces in OUT, without an extension."""
        if not self.folder:
            return [self.place]
        count = self.stretches.pieces if self.stretches else len(self.table.pieces if self.table else ())
        return [f"{self.place}/{piece_name(at)}" for at in range(count)] + [self.join] * bool(self.join)

    @property
    def name(self) -> str:
        """The name of its first input."""
        return self.names.partition("\0")[0]

    @property
    def inputs(self) -> list[str]:
        return self.names.split("\0")

    def sizes(self, cutters: Cutters) -> dict[str, int | None]:
        """Return the number of lines in each piece, where the plan knows it."""
        if self.stretches:
            return {output: self._size_of(self._stretch(output), cutters) for output in self.pieces}
        if cutters.splitting:
            return dict.fromkeys(self.pieces)
        if self.table:
            return dict(zip(self.pieces, (piece.rows for piece in self.table.pieces), strict=True))
        return {self.place: None if self.version else self.names.count("\0") + 1}

    @property
    def count(self) -> int | None:
        """How many rows, files or parts its pieces hold, unless only reading them tells."""
        if self.stretches:
            return self.stretches.parts
        return self.table.rows if self.table else None if self.version else len(self.inputs)

    def candidates(self) -> Iterator[Candidate]:
        """Yield what a sample may take of it. A file in stretches is taken whole."""
        if self.stretches:
            yield of_file(self.name, self.pieces)
        elif self.table:
            for output, piece in zip(self.pieces, self.table.pieces, strict=True):
                yield from of_rows(self.name, piece.first_row, piece.rows, output)
        elif self.version:
            raise UsageError(f"--sample cannot choose among the files of an archive, such as {self.name}. Use --limit.")
        else:
            yield from (of_file(name, self.pieces, number) for number, name in enumerate(self.inputs))

    def piece(
        self, output: str, cutters: Cutters, keep: tuple[str, ...] = (), now: Version | None = None, stamp: str = ""
    ) -> Piece:
        """`now` is the input's present version, if that is known to stand for the same content."""
        splitter: Splitter
        if self.stretches:
            splitter = self._stretch(output, now)
            return Piece(output, splitter, cutters.place_fields, self._size_of(splitter, cutters), self.id)
        if self.version is None:
            splitter = Pack(self.inputs)
        elif self.table:
            table = self.table.only(number_of(output))
            splitter = Rows(
                self.name, now or self.version, table, keep, self.holds_urls, self.hosts or (), stamp or self.stamp
            )
        else:
            splitter = Archive(self.name, now or self.version, self.globs)
        return Piece(output, splitter, cutters.place_fields, None if cutters.splitting else splitter.size, self.id)

    def _stretch(self, output: str, now: Version | None = None) -> FileStretch:
        assert self.stretches and self.version
        (parts, each, joined, _), pieces = self.stretches, self.stretches.pieces
        content = self.sha256 or f"{self.name} {self.version.id} {self.ends}"
        file = self.name, now or self.version, f"{content} in {parts} parts"
        if output == self.join:
            return Joining(*file, 0, 0, False, pieces, joined)
        first = (number := number_of(output)) * each
        return FileStretch(*file, first, None if parts is None else min(each, parts - first), number == pieces - 1)

    @staticmethod
    def _size_of(stretch: FileStretch, cutters: Cutters) -> int | None:
        return stretch.count if len(cutters.splitting) == 1 or isinstance(stretch, Joining) else None

    def to_record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"id": self.id, "seen": self.stamp, "epoch": self.epoch, "seeded": self.seeded}
        if self.version:
            record["stamp"] = {"name": self.name} | self.version._asdict()
        if self.ends:
            record["ends"] = self.ends
        if self.holds_urls:
            record |= {"urls": True, "hosts": self.hosts}
        if self.stretches:
            return record | {"folder": self.place, "sha256": self.sha256, "stretches": self.stretches._asdict()}
        if self.table:
            return record | {"folder": self.place, "sha256": self.sha256, "table": self.table.to_record()}
        members = asdict(self.globs) | {"sha256": self.sha256} if self.version else {"names": self.inputs}
        return record | {"pack": number_of(self.place)} | members

    @classmethod
    def read(cls, line: bytes) -> Self:
        record = migrate.upgrade_plan_entry(json.loads(line), line)
        stamp = record.get("stamp")
        planned = cls(
            place=record["folder"] if "folder" in record else pack_name(record["pack"]),
            names=stamp["name"] if stamp else "\0".join(record.get("names", ())),
            version=stamp and Version(stamp["size"], stamp["modified"]),
            table=Table.from_record(record["table"]) if "table" in record else None,
            sha256=record.get("sha256"),
            globs=MemberGlobs(tuple(record.get("include", ())), tuple(record.get("exclude", ()))),
            id=record["id"],
            holds_urls=record.get("urls", False),
            hosts=None if record.get("hosts") is None else tuple(record["hosts"]),
            stamp=record.get("seen", ""),
            ends=record.get("ends", ""),
            epoch=record.get("epoch", 0),
            seeded=tuple(record.get("seeded", ())),
            stretches=Stretches(**record["stretches"]) if "stretches" in record else None,
        )
        joined = planned.stretches.joined if planned.stretches else ""
        if not all(map(layout.is_inside, (planned.place, *planned.inputs, joined))):
            raise ValueError("it leads out of IN or OUT")
        return planned


def pack_name(number: int) -> str:
    return f"pack-{number:05}"


class Plans:
    def __init__(self, storage: RetryingStorage, runner: str = "") -> None:
        self.entries: dict[str, Planned] = {}
        """Keyed by `place`."""
        self.count = 0
        self._storage = storage
        self._runner = runner
        self._checking = threading.Lock()

    @property
    def _next(self) -> str:
        return f"{layout.PLANS}/{self.count:05}"

    def read_new(self, fresh: bool = False) -> list[Planned]:
        """Read the plans that have been published since the last call."""
        names = set(self._storage.list(layout.PLANS, fresh).files)
        found: dict[str, Planned] = {}
        while f"{self.count:05}" in names:
            try:
                new = list(map(Planned.read, (self._storage.read(self._next) or b"").splitlines()))
            except (ValueError, KeyError, TypeError) as error:
                raise UsageError(f"The plan {self._storage.location}/{self._next} is damaged: {error}.") from None
            found |= {entry.place: entry for entry in new}
            self.count += 1
        self.entries |= found
        return list(found.values())

    def add(self, entries: list[Planned]) -> None:
        """Publish the next plan, unless another runner has, which took this one for dead."""
        data = "".join(json.dumps(entry.to_record()) + "\n" for entry in entries).encode()
        self._storage.put(layout.draft(self._runner, self._next), self._next, data)
        self.read_new(fresh=True)

    def require_current(self, piece: Piece) -> None:
        """Raise if another run has planned the piece's input again. A worker asks this before it publishes."""
        with self._checking:
            self.count = max(self.count, piece.plans_read)
            if self._storage.exists(self._next):
                self.read_new(fresh=True)
        entry = self.entries.get(split(piece.output)[0] or piece.output)
        if entry and entry.id != piece.plan:
            raise UsageError(
                f"Another run has planned {entry.name} again, since it found the file changed, chose other "
                "files in it or has another model.\nRun this again, with the same IN and options as that run."
            )
