"""The parts of a piece: the rows or files that its splitter gives, passed through the job's cutters."""

import itertools
import weakref
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from typing import TYPE_CHECKING, Any

from shardrun.cutters.cutter import Cutter
from shardrun.cutters.stretches import Cursors, WithinStretch
from shardrun.errors import ItemError, StorageError, UnavailableError, UsageError, message_of
from shardrun.formats.piece_file import Line
from shardrun.inputs.items import HeldItem
from shardrun.inputs.split.splitter import NAME_COPY, Part, WholeFile
from shardrun.inputs.split.stretch import FileStretch
from shardrun.item import Item
from shardrun.job.content.wholes import whole_of
from shardrun.worker.messages import Position, Ticket
from shardrun.worker.work.keying import Subject

if TYPE_CHECKING:
    from shardrun.worker.work.cutting import Cutting


class LeftOutError(ItemError):
    """A row or file is not for this run. As with one that cannot be read, its saved lines stay."""


_LEFT_OUT = LeftOutError()


class PieceParts:
    """Reads the parts of one ticket's piece."""

    def __init__(
        self, cutting: "Cutting", ticket: Ticket, stored: Callable[[str], Item], cursors: Cursors | None
    ) -> None:
        """`stored` makes the item for a file in IN. `cursors` are those of a stretch's file."""
        assert ticket.piece
        self._cutting, self._ticket, self._stored = cutting, ticket, stored
        self._splitter, self._kinds = ticket.piece.splitter, cutting.job.cutters
        self._is_one_file = isinstance(self._splitter, WholeFile)
        self._cursors = cursors
        self._whole, self._model = -1, ticket.piece.model
        self._subjects: dict[Hashable, Subject] = {}
        self.wholes: list[Line] = []
        self.only = None if ticket.canary else ticket.piece.only
        splitting = self._kinds.splitting
        self.can_seek = not splitting or (self._is_one_file and len(splitting) == 1 and splitting[0].can_seek)
        """Whether a part has the same number in every run. If not, a file that failed before may have many now."""

    def key_of(self, line: Line) -> tuple[Hashable, ...]:
        """Return what tells a part from all others of its piece. The first element is the key of its whole."""
        return (self._splitter.name_of(line), line.get(NAME_COPY)), *self._kinds.key_of(line)

    def read(self, start: int = 0) -> Iterator[Part]:
        """Yield the parts from number `start` on."""
        sought, splitting = start if self.can_seek else 0, self._kinds.splitting
        parts = self._splitter.parts(self._cutting.root, self._stored, first := 0 if splitting else sought)
        if self.only is not None or self._ticket.most:
            parts = self._chosen(parts, first)
        for kind, cutter in zip(self._kinds, self._cutting.cutters_for(self._splitter), strict=True):
            first = sought if kind.key else 0
            if splitting and kind is splitting[0]:
                if self._cursors and isinstance(stretch := self._splitter, FileStretch):
                    cutter, first = WithinStretch(cutter, stretch, self._cursors), stretch.first
                parts = self._watched(self._keyed(self._told_apart(parts)), shows=not first)  # a seek may take long
            parts = self._cut_each(cutter, kind.key, parts, first)
            if cutter.ahead:
                parts = _read_ahead(parts, cutter)
        return itertools.islice(self._shown(parts) if splitting else parts, start - sought, None)

    def subject_of(self, line: Line, subject: Any) -> Subject | None:
        """Return the row or file that a part is from. A file that is a piece by itself has a record instead."""
        if self._kinds.splitting:
            return None if self._is_one_file else self._subjects[whole_of(line)]
        return Subject(self._cutting.given.of(subject, self._splitter), self._model)

    def files_cut(self) -> list[tuple[str, str, str]]:
        """Return the files that were cut, each as in a `Basis`."""
        return list(filter(None, (each.basis(is_final=True).file for each in self._subjects.values())))

    def _chosen(self, wholes: Iterator[Part], first: int) -> Iterator[Part]:
        for number, whole in enumerate(wholes, first):
            yield whole if self.only is None or number in self.only else Part(whole.line, _LEFT_OUT)

    def _keyed(self, wholes: Iterator[Part]) -> Iterator[Part]:
        for line, whole in wholes:
            if not self._is_one_file:
                self._subjects[whole_of(line)] = subject = Subject(
                    self._cutting.given.of(whole, self._splitter), self._model
                )
                subject.begin(self._cutting.root, whole)
                self.wholes.append(line)
            yield Part(line, whole)

    def _told_apart(self, wholes: Iterator[Part]) -> Iterator[Part]:
        seen = Counter[str]()
        for line, subject in wholes:
            seen[name := self._splitter.name_of(line)] += 1
            yield Part(line | {NAME_COPY: seen[name]} if seen[name] > 1 else line, subject)

    def _watched(self, wholes: Iterator[Part], shows: bool) -> Iterator[Part]:
        """Show the runner which row or file is being cut, so that it can blame that for a crash or a timeout."""
        for number, whole in enumerate(wholes):
            self._whole = -1 if self._is_one_file or self._cursors else number
            if error := (self._ticket.fatal or {}).get(Position(whole=self._whole)):
                whole = Part(whole.line, ItemError(error))
            elif shows:
                self._show()
            yield whole
            self._whole = -1
            self._show()

    def _shown(self, parts: Iterator[Part]) -> Iterator[Part]:
        """Show each step of cutting as a new call, so that `--timeout` applies to each."""
        for part in parts:
            yield part
            self._show()

    def _show(self) -> None:
        self._cutting.board.show(self._ticket.id, -1, "load", self._whole)

    def _cut_each(self, cutter: Cutter, key: tuple[str, ...], wholes: Iterator[Part], start: int) -> Iterator[Part]:
        for whole in wholes:
            yield from [whole] if isinstance(whole.subject, ItemError) else self._cut(cutter, key, *whole, start)

    def _cut(self, cutter: Cutter, key: tuple[str, ...], line: Line, subject: Any, start: int) -> Iterator[Part]:
        is_item, lease = isinstance(subject, Item), _Lease(subject)
        name = subject.name if is_item else self._splitter.name_of(line)
        try:
            self._cutting.make_ready(subject)
            for number, (fields, part) in enumerate(cutter.cut(subject, name, start), start):
                for field in key:
                    if field not in fields:  # a resumed run would take the part for another
                        raise UsageError(
                            f"The cutter {cutter.name} must give each part a {field!r}, to tell them apart."
                        )
                if clash := next(filter(line.__contains__, fields), None):
                    raise UsageError(
                        f"Each part has a {clash!r}, and so has its line. For --keep, use {clash.upper()}."
                    )
                if isinstance(part, HeldItem):
                    part.whole, part.row = lease, subject.row if is_item else subject
                    part.part = (getattr(subject, "part", None) or {}) | fields or None
                    part.numbers = (*getattr(subject, "numbers", ()), number) if key else ()
                yield Part(line | fields, part)
        except Exception as error:
            if not line or isinstance(error, UsageError | StorageError | UnavailableError):
                raise  # the piece fails as a whole, or the run ends
            problem = ItemError(f"{name}: {type(error).__name__}: {message_of(error)}")
            yield Part(line, error if isinstance(error, ItemError) else problem)


def _read_ahead(parts: Iterator[Part], cutter: Cutter) -> Iterator[Part]:
    ahead = deque[Part]()
    for part in parts:
        ahead.append(part)
        while len(ahead) > cutter.ahead:
            yield ahead.popleft()
    while ahead:
        yield ahead.popleft()


class _Lease:
    """Parts are read lazily, so their whole's local copy is removed only when the last of them has gone."""

    def __init__(self, subject: object) -> None:
        if forget := getattr(subject, "forget", None):
            weakref.finalize(self, forget)
