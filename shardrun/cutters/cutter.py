"""`Cut`: a splitter whose parts are those of another, cut further."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from shardrun.errors import ItemError, StorageError, UnavailableError, UsageError, message_of
from shardrun.formats.piece_file import Line
from shardrun.inputs.items import HeldItem
from shardrun.inputs.split.splitter import Part, Splitter
from shardrun.item import Item
from shardrun.storage import Storage


class PartCutter(ABC):
    key: tuple[str, ...]
    """The fields of a line that tell one part from the others."""
    can_skip = False
    """Whether `cut` takes a `start`."""

    @abstractmethod
    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        """Yield the parts of an item or a row. An error that is raised is the whole's."""


@dataclass(frozen=True)
class WholeFile(Splitter):
    """A file that is a piece by itself. Its lines have no "item", since the output is named after it."""

    name: str

    def parts(self, storage: Storage, stored: Callable[[str], Item], start: int = 0) -> Iterator[Part]:
        yield Part({}, stored(self.name))

    def outline(self) -> Iterator[Line]:
        yield {}

    def name_of(self, line: Line) -> str:
        return self.name


@dataclass(frozen=True)
class Cut(Splitter):
    """It is made in the worker, since a cutter may need the model's tokenizer or the user's code."""

    inner: Splitter
    cutters: Sequence[PartCutter]
    make_ready: Callable[[Any], None]
    """Called with a subject before it is read."""
    show: Callable[[int], None]
    """Called before each step, for `--timeout` and crashes: with -2 - n within the nth inner part, or else with -1."""
    doomed: Mapping[int, str]
    """By those numbers, the inner parts that kill workers, each with its error."""

    @property
    def kept_types(self) -> str:
        return self.inner.kept_types

    @property
    def has_fixed_numbers(self) -> bool:
        return isinstance(self.inner, WholeFile) and len(self.cutters) == 1 and self.cutters[0].can_skip

    def parts(self, storage: Storage, stored: Callable[[str], Item], start: int = 0) -> Iterator[Part]:
        skipped = start if self.has_fixed_numbers else 0
        return itertools.islice(self._cut_each(self.inner.parts(storage, stored), skipped), start - skipped, None)

    def _cut_each(self, wholes: Iterator[Part], skipped: int) -> Iterator[Part]:
        for index, whole in enumerate(wholes):
            number = -1 if isinstance(self.inner, WholeFile) else -2 - index
            if error := self.doomed.get(number):
                yield Part(whole.line, ItemError(error))
                continue
            if not skipped:  # or the first step may be a long one
                self.show(number)
            for part in self._cut(whole, self.cutters, skipped):
                yield part
                self.show(number)
            self.show(-1)

    def _cut(self, whole: Part, cutters: Sequence[PartCutter], start: int = 0) -> Iterator[Part]:
        line, subject = whole
        if not cutters or isinstance(subject, ItemError):
            yield whole
            return
        name, lease = subject.name if isinstance(subject, Item) else self.inner.name_of(line), _Lease(subject)
        try:
            self.make_ready(subject)
            for fields, part in cutters[0].cut(subject, name, start):
                if clash := next(filter(line.__contains__, fields), None):
                    raise UsageError(
                        f"Each part has a {clash!r}, and so has its line. For --keep, use {clash.upper()}."
                    )
                if isinstance(part, HeldItem):
                    part.whole, part.row = lease, subject.row if isinstance(subject, Item) else subject
                    part.part = (getattr(subject, "part", None) or {}) | fields
                yield from self._cut(Part(line | fields, part), cutters[1:])
        except Exception as error:
            if not line or isinstance(error, UsageError | StorageError | UnavailableError):
                raise  # the piece fails as a whole
            problem = ItemError(f"{name}: {type(error).__name__}: {message_of(error)}")
            yield Part(line, error if isinstance(error, ItemError) else problem)

    def outline(self) -> Iterator[Line]:
        return self.inner.outline()

    def name_of(self, line: Line) -> str:
        return self.inner.name_of(line)

    def key_of(self, line: Line) -> tuple[Hashable, ...]:
        return *self.inner.key_of(line), *(line[key] for cutter in self.cutters for key in cutter.key if key in line)

    def describe_error(self, line: Line) -> Line:
        return self.inner.describe_error(line)


class _Lease:
    """Parts are read lazily, so their whole's local copy is removed only when the last of them has gone."""

    def __init__(self, subject: object) -> None:
        if forget := getattr(subject, "forget", None):
            weakref.finalize(self, forget)
