"""Which items a run selected, kept so that `status` can count them without reading IN."""

import shlex
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Self

from shardrun.job.protocol import layout
from shardrun.job.protocol.outputs import Survey
from shardrun.storage import RetryingStorage, join, split


@dataclass(frozen=True)
class Filter:
    """The arguments that chose a run's items."""

    source: str = ""
    """IN, or its folder if it is one file."""
    only: str | None = None
    """That file's name."""
    include: list[str] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    files: str | None = None
    """The path of `--files`, or for a list from a pipe its digest."""
    listed: str | None = None
    """A digest of that list."""
    follow: bool = False

    @property
    def digest(self) -> str:
        return layout.digest(repr(self))

    @property
    def words(self) -> str:
        flags = [("--include", self.include), ("--exclude", self.exclude), ("--files", [self.files or ""])]
        words = [word for flag, values in flags for value in values if value for word in (flag, value)]
        source = join(self.source, self.only) if self.only else self.source
        return shlex.join(["--follow"] * self.follow + words + [source or "IN"])

    def corrects(self, earlier: Self) -> bool:
        """Whether a run with this filter means all that the earlier one did, less what it excludes on purpose."""
        parts = (self.only, self.include, self.files)
        return not any(parts) or parts == (earlier.only, earlier.include, earlier.files)


@dataclass(frozen=True)
class Selection:
    total: int = 0
    folders: list[str] = field(default_factory=list)
    """The folders that hold selected items."""
    mirrors: list[str] = field(default_factory=list)
    """Folders that mirror one in IN, although their names end like an output's."""
    strangers: int = 0
    """How many outputs in `folders` belong to no selected item."""
    strange_failures: list[str] = field(default_factory=list)
    """Failure records in `folders` of unselected items, as folder/stem."""
    items: str = ""
    """A digest of the items' names. Empty while more may come."""
    filter: Filter = Filter()
    sizes: dict[str, int | None] = field(default_factory=dict)
    """The selected pieces, each with its number of rows or files if the plan knows that."""

    @classmethod
    def read(cls, storage: RetryingStorage) -> Self | None:
        return cls.decode(layout.parse(storage.read(layout.SELECTION)) or {})

    @classmethod
    def decode(cls, record: dict[str, Any]) -> Self | None:
        if not {"total", "folders"} <= record.keys():
            return None
        return replace(cls(**_fields_of(cls, record)), filter=Filter(**_fields_of(Filter, record.get("filter", {}))))

    def is_like(self, other: Self) -> bool:
        return self.items == other.items if self.items and other.items else self.filter == other.filter

    def without(self, outputs: set[str], failures: set[str], pieces: Iterable[str]) -> Self:
        """Once these are removed with their items. Which outputs were strangers is not kept, so they count first."""
        folders, sizes = set(self.folders), dict(self.sizes)
        counted = {output for output in outputs if split(output)[0] in folders}
        strangers = max(0, min(self.strangers, len(counted - sizes.keys())))
        for piece in pieces:
            sizes.pop(piece, None)
        own_failures = [each for each in failures.difference(self.strange_failures) if split(each)[0] in folders]
        selected = len(self.sizes) - len(sizes) if self.sizes else len(counted) - strangers + len(own_failures)
        strange = [each for each in self.strange_failures if each not in failures]
        total = max(0, self.total - selected)
        left = sorted({split(piece)[0] for piece in sizes}) if self.sizes else self.folders
        return replace(
            self, total=total, folders=left, strangers=self.strangers - strangers, strange_failures=strange, sizes=sizes
        )

    def write(self, storage: RetryingStorage, runner: str) -> None:
        update(storage, runner, layout.SELECTION, layout.dump(asdict(self)))


def count_outputs(survey: Survey, suffix: str, mirrors: Iterable[str]) -> int:
    looks_like_one = sum(1 for name in survey.names if name.endswith(suffix) and name[0] != ".")
    return looks_like_one - len(survey.names.intersection(mirrors))


def update(storage: RetryingStorage, runner: str, key: str, data: bytes) -> None:
    """Replace one of the job's records, unless it says that already."""
    if storage.peek(key) != data:
        storage.put(layout.record_draft(runner), key, data, replace=True)


def _fields_of(kind: type[Filter | Selection], record: dict[str, Any]) -> dict[str, Any]:
    return {each.name: record[each.name] for each in fields(kind) if each.name in record}
