"""The plans of `--split` and `--pack`: which inputs make up each piece.

A plan is published like any output, by whoever claims it, so a planner that dies is taken over. It never changes:
inputs that come later get a further plan. So does a table that has grown, or an input that changes before anything is
made from it, and its later entry then replaces the earlier.
"""

import json
import os
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple, Self

from shardrun.errors import UsageError
from shardrun.inputs.split.packs import Archive, MemberGlobs, Pack
from shardrun.inputs.split.rows import Rows
from shardrun.inputs.split.splitter import Splitter
from shardrun.inputs.split.stamp import Stamp
from shardrun.inputs.tables import Table
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claims
from shardrun.job.protocol.manifest import upgrade_format
from shardrun.job.protocol.outputs import Outputs
from shardrun.storage import RetryingStorage


def number_of(piece: str) -> int:
    return int(piece.rpartition("-")[2])


@dataclass(frozen=True)
class Planned:
    """One line of a plan: a table, an archive, or a pack of files."""

    place: str
    """Its unique name in OUT: a table's folder, or a pack's name."""
    stamp: Stamp | None = None
    table: Table | None = None
    sha256: str | None = None
    globs: MemberGlobs = field(default_factory=MemberGlobs)
    names: str = field(default="", repr=False)
    """A pack's files, joined by NUL, which takes a third of the memory of a list."""
    id: str = field(default_factory=lambda: os.urandom(8).hex())
    """A later entry has the same id if every piece that both have is the same."""
    holds_urls: bool = False
    """Whether the --from column holds URLs, not paths."""
    hosts: tuple[str, ...] | None = None
    """The web hosts that its first cells name. If the plan does not say, each run reads them from the table."""

    @property
    def folder(self) -> str:
        return self.place if self.table else ""

    @property
    def pieces(self) -> list[str]:
        """Their names in OUT, without an extension."""
        return [f"{self.place}/part-{at:05}" for at in range(len(self.table.pieces))] if self.table else [self.place]

    @property
    def sizes(self) -> dict[str, int | None]:
        """The rows or files in each piece, where the plan knows."""
        if self.table:
            return dict(zip(self.pieces, (piece.rows for piece in self.table.pieces), strict=True))
        return {self.place: None if self.stamp else self.names.count("\0") + 1}

    @property
    def inputs(self) -> list[str]:
        return [self.stamp.name] if self.stamp else self.names.split("\0")

    @property
    def is_lone_parquet(self) -> bool:
        """Whether shardrun 0.1.0 planned it, as a file that belongs to no dataset."""
        return self.table is not None and self.table.format == "parquet" and self.table.added is None

    def splitter(self, piece: str, keep: tuple[str, ...] = (), now: Stamp | None = None) -> Splitter:
        """`now` is the input's present stamp, if that is known to stand for the same content."""
        if self.stamp is None:
            return Pack(self.inputs)
        if self.table:
            return Rows(now or self.stamp, self.table.only(number_of(piece)), keep, self.holds_urls, self.hosts or ())
        return Archive(now or self.stamp, self.globs)

    def to_record(self) -> dict[str, Any]:
        record: dict[str, Any] = {"id": self.id} | ({"stamp": asdict(self.stamp)} if self.stamp else {})
        record |= {"urls": True, "hosts": self.hosts} if self.holds_urls else {}
        if self.table:
            return record | {"folder": self.place, "sha256": self.sha256, "table": self.table.to_record()}
        return record | {"pack": number_of(self.place)} | (asdict(self.globs) if self.stamp else {"names": self.inputs})

    @classmethod
    def read(cls, line: bytes) -> Self:
        record = json.loads(line)
        planned = cls(
            record["folder"] if "table" in record else pack_name(record["pack"]),
            Stamp(**record["stamp"]) if "stamp" in record else None,
            Table.from_record(record["table"]) if "table" in record else None,
            record.get("sha256"),
            MemberGlobs(tuple(record.get("include", ())), tuple(record.get("exclude", ()))),
            "\0".join(record.get("names", ())),
            record.get("id") or layout.digest(line.decode()),
            record.get("urls", False),
            None if record.get("hosts") is None else tuple(record["hosts"]),
        )
        if not all(map(layout.is_inside, (planned.place, *planned.inputs))):
            raise ValueError("it leads out of IN or OUT")
        return planned


def pack_name(number: int) -> str:
    return f"pack-{number:05}"


class Piece(NamedTuple):
    """What a worker is told of a piece."""

    splitter: Splitter
    place: str
    plan: str = ""
    """The id of its plan's entry. For a piece that is one file, that of its unsaved lines."""
    plans_read: int = 0


class Plans:
    def __init__(self, storage: RetryingStorage, runner: str = "") -> None:
        self.entries: dict[str, Planned] = {}
        """Keyed by `place`."""
        self.count = 0
        self.outputs = Outputs(storage, runner)
        self._storage = storage
        self._runner = runner
        self._placeholders: list[int] = []
        self._checking = threading.Lock()

    @property
    def _next(self) -> str:
        return f"{layout.PLANS}/{self.count:05}"

    def read_new(self, fresh: bool = False) -> list[Planned]:
        """Read the plans that have been published since the last call."""
        survey = self.outputs.survey(layout.PLANS, fresh)
        found: dict[str, Planned] = {}
        while (name := f"{self.count:05}") in survey.names:
            try:
                new = list(map(Planned.read, (self._storage.read(self._next) or b"").splitlines()))
            except (ValueError, KeyError, TypeError) as error:
                raise UsageError(f"The plan {self._storage.location}/{self._next} is damaged: {error}.") from None
            found |= {entry.place: entry for entry in new}
            self.count += 1
        self.entries |= found
        self._placeholders = survey.claims.get(name, [])
        return list(found.values())

    def has_new(self) -> bool:
        return f"{self.count:05}" in self.outputs.survey(layout.PLANS, fresh=True).names

    def try_to_add(self, claims: Claims, make: Callable[[], list[Planned]]) -> bool:
        """Make and publish the next plan, unless another runner holds it."""
        key = self._next
        claim = claims.take_over(key, key, self._placeholders)
        if claim is None:
            return False
        data = "".join(json.dumps(entry.to_record()) + "\n" for entry in make()).encode()
        upgrade_format(self._storage, self._runner)
        draft = layout.draft(self._runner, key)
        self._storage.retry(self._storage.raw.write_draft, draft, data)
        self.outputs.publish(draft, key, claim.number)
        claims.published(claim)
        return True

    def require_current(self, piece: Piece) -> None:
        """For a worker, before it publishes: another run may have planned the input again, from other content."""
        with self._checking:
            self.count = max(self.count, piece.plans_read)
            if self._storage.exists(self._next):
                self.read_new(fresh=True)
        if (entry := self.entries.get(piece.place)) and entry.id != piece.plan:
            raise UsageError(
                f"Another run has planned {entry.inputs[0]} again, since it found the file changed or chose other "
                "files in it.\nGive all runs the same IN and the same options."
            )


def by_piece(storage: RetryingStorage) -> dict[str, Planned]:
    return {piece: entry for entry in Plans(storage).read_new() for piece in entry.pieces}
