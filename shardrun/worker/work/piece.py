"""Many parts, one output: gather the results of a piece's rows, files or frames, and publish them together."""

import contextlib
import itertools
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardrun.errors import ItemError, StorageError, UnavailableError, UnprovenError, UsageError
from shardrun.formats import column_types
from shardrun.formats.checkpoint_file import Seen
from shardrun.formats.piece_file import Line
from shardrun.inputs.items import HeldItem
from shardrun.inputs.split.splitter import Part
from shardrun.item import Item
from shardrun.job.protocol.failures import Failure
from shardrun.job.sinks.checkpoints import SavedLines, Tally
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.worker.messages import Done, Failed, Outcome, PartsDone, Resumed, Returned, Ticket
from shardrun.worker.tracebacks import failure_of
from shardrun.worker.work import resuming
from shardrun.worker.work.base import MOST_CHANGES, Context, Entry, StoredItem, Work
from shardrun.worker.work.piece_lines import PieceLines

_ARRAY_SUFFIXES = (".npy", ".npz", ".parquet")
_AS_MANY_AS_TELL = 8
"""Failed rows that make the failure policy look for a success before it records any."""


class PieceWork(Work):
    """It starts from the piece's saved lines, and gives an entry for each other part, then one for the piece itself.

    A result goes to the journal as soon as `predict` returns it. An error goes with the next result: until then the
    machine may be at fault, or the signal that is stopping the run. One that `retry` took back needs no such proof.
    """

    def __init__(self, context: Context, ticket: Ticket) -> None:
        super().__init__(context, ticket)
        assert isinstance(context.outputs, PieceOutputs)
        self._outputs = context.outputs
        assert context.splitters
        self._make_ready = context.splitters.make_ready
        self._splitter = context.splitters.complete(ticket)
        self._output: str = ticket.claim.output if context.settings.has_plans else ticket.piece.place
        self._plan: str = ticket.piece.plan
        self.size = self._splitter.size
        self._parts: Iterator[tuple[int, Part]] | None = None
        self._upcoming: tuple[int, Part] | None = None
        self._is_resumed = self.is_prepared = False
        self._retried: set[int] = set()
        self._starts: dict[int, Line] = {}
        self._signatures: dict[int, tuple[int, float] | None] = {}
        self._cut_files: dict[str, tuple[int, float] | None] = {}
        self._lines = PieceLines(is_bounded=self.size is not None)
        self._unproven: dict[int, Failure | None] = {}
        self._unconfirmed: deque[tuple[bytes, Line]] = deque()
        self._lock = threading.Lock()
        self._unfinished = 1
        self._began = 0.0
        self._first_failed: Entry | None = None
        self._unreadable: Failure | None = None
        self._changed: tuple[int, float] | None = None

    def prepare(self) -> None:
        if self._parts is None:
            try:
                self._parts = self._one_that_passed() if self.ticket.canary else self._parts_left(self._saved())
            except (ItemError, OSError) as error:
                self._parts = iter(())
                self._fail(error)
        self.is_prepared = not self._is_resumed
        if self._is_resumed:
            self._upcoming = self._read_part()

    def _saved(self) -> SavedLines:
        saved = self._outputs.checkpoints.read(self._output, self._plan)
        saved.add(self.ticket.unsaved)
        for part, seen in saved.seen.items():
            if not _has_changed(StoredItem(saved.lines[part]["item"], self.context), seen):
                continue
            if self.ticket.rerun:  # not before the part that is under suspicion, which needs the worker fresh
                self._changed = (seen[0] or 0, seen[1])
            else:
                del saved.lines[part]
        return saved

    def _parts_left(self, saved: SavedLines) -> Iterator[tuple[int, Part]]:
        self._retried, self._is_resumed = saved.retried, bool(saved.lines)
        if saved.lines or saved.checkpoints or self._plan != self.ticket.piece.plan:
            errors = tuple(self._splitter.describe_error(line) for line in saved.lines.values() if "error" in line)
            tally = Tally().plus(len(saved.lines) - len(errors), errors)
            self.context.journal(Resumed(self.ticket.id, tally, saved.checkpoints, self._plan))
        if self._splitter.has_fixed_numbers:
            return resuming.by_number(saved, self._lines, self._parts_from)
        parts = (part for _, part in self._parts_from(0))
        return resuming.by_key(saved, self._lines, parts, self._splitter, self._save_again)

    def _save_again(self, record: bytes) -> None:
        self.context.journal(PartsDone(self.ticket.id, record, 0))

    def _parts_from(self, start: int) -> Iterator[tuple[int, Part]]:
        return enumerate(self._splitter.parts(self.context.root.storage, self._stored, start), start)

    def _stored(self, name: str) -> StoredItem:
        item = StoredItem(name, self.context)
        if self.size is None and self.context.settings.pack:  # it is about to be cut
            self._cut_files[name] = item.signature()
        return item

    def _one_that_passed(self) -> Iterator[tuple[int, Part]]:
        file = self._outputs.file_of(self._output)
        lines = enumerate(self._outputs.lines(file)) if file else self._saved().lines.items()
        if (start := next((part for part, line in lines if "error" not in line), None)) is not None:
            yield from itertools.islice(self._parts_from(start), 1)

    def _read_part(self) -> tuple[int, Part] | None:
        assert self._parts
        try:
            return next(self._parts, None)
        except Exception as error:
            self._fail(error)
            return None

    def _fail(self, error: Exception) -> None:
        """As a whole, unless the fault is the job's or the storage's."""
        self.context.root.require_present()
        if isinstance(error, UsageError | StorageError | UnavailableError):
            raise error
        self._unreadable = failure_of(error, self.ticket.claim.item, "load")

    def next(self) -> Entry:
        if (found := self._upcoming if self._is_resumed else self._read_part()) is None:
            self.exhausted = True
            return Entry(self, self.ticket.claim.item, skip=True)
        part, (self._starts[part], subject) = found
        self.position, self.parts_given = part + 1, self.parts_given + 1
        if identify := self.context.traits.identify:
            self._starts[part] |= identify(subject)
        entry = Entry(self, self._splitter.name_of(self._starts[part]), subject, part)
        if isinstance(subject, UnprovenError):
            self._unproven[part] = None
        entry.alone = entry.single = part < self.ticket.singly
        with self._lock:
            self._unfinished += 1
        if error_text := (self.ticket.doomed or {}).get(part) or (isinstance(subject, ItemError) and str(subject)):
            self.give_up(entry, Failure(entry.name, error_text, "load"))
        return entry

    def load(self, entry: Entry) -> Any:
        subject = entry.subject
        if isinstance(subject, StoredItem):
            self._signatures[entry.part] = subject.signature()
        elif isinstance(subject, HeldItem):
            self._make_ready(subject)
            entry.nbytes = subject.nbytes
            if self._cut_files:
                self._signatures[entry.part] = self._cut_files.get(self._starts[entry.part]["item"])
        if isinstance(subject, Item):
            return self.context.handler.load(subject)
        row = dict(subject) if isinstance(subject, dict) else subject  # the handler may change it, and then fail
        return self.context.handler.load(row) if self.context.traits.has_own_load else row  # type: ignore[arg-type]

    def undo(self, entry: Entry, error: BaseException) -> bool:
        if isinstance(entry.subject, StoredItem):
            self.context.root.require_present(unless_found=entry.name)
        elif isinstance(error, UnprovenError):
            self._unproven[entry.part] = None
        return True

    def keep(self, entries: list[Entry]) -> None:
        records = []
        for entry in entries:
            try:
                records.append(self._add_result(entry))
            except Exception:  # `finish` will meet it again, and then it counts as that part's failure
                continue
            if entry.nbytes:  # a frame need not wait for a saver
                entry.subject.forget()
                entry.subject = None
        if records and not self.ticket.canary:
            confirmed = [self._unconfirmed.popleft() for _ in range(len(self._unconfirmed))]
            errors = tuple(self._splitter.describe_error(line) for _, line in confirmed)
            data = b"".join([*(record for record, _ in confirmed), *records])
            self.context.journal(PartsDone(self.ticket.id, data, len(records), errors))

    def give_up(self, entry: Entry, failure: Failure) -> None:
        super().give_up(entry, failure)
        part, line = entry.part, self._starts[entry.part] | {"error": failure.error}
        if part in self._unproven and not self.ticket.lenient and part not in self._retried:
            self._unproven[part] = failure
            return
        record = self._lines.add_error(part, line, self._signatures.get(part))
        if self.ticket.lenient or part in self._retried:
            self.context.journal(PartsDone(self.ticket.id, record, 0, (self._splitter.describe_error(line),)))
            return
        self._unconfirmed.append((record, line))
        if entry.failed_at and self._first_failed is None:
            self._first_failed = entry

    def _add_result(self, entry: Entry) -> bytes:
        mark = {"cut_off": True} if entry.is_cut_off else {}
        line = {**self._starts[entry.part], **mark, "result": entry.value}
        return self._lines.add_result(entry.part, line, self._signatures.get(entry.part))

    def finish(self, entry: Entry) -> Outcome | None:
        if entry.part >= 0:
            self._take(entry)
        with self._lock:
            self._unfinished -= 1
            if self._unfinished:
                return None
        entry.skip = True  # what goes wrong from here on is not this part's doing
        return self._conclude()

    def _take(self, entry: Entry) -> None:
        part = entry.part
        if not entry.failure:
            if part not in self._lines:
                self._add_result(entry)
            self._began = max(self._began, entry.began)
        start, subject, entry.subject = self._starts.pop(part), entry.subject, None
        before = self._signatures.pop(part, None)
        if before and _has_changed(StoredItem(start["item"], self.context), before):
            self._changed = before
        if isinstance(subject, StoredItem | HeldItem):
            subject.forget()

    def _conclude(self) -> Outcome:
        ticket, first = self.ticket, self._first_failed
        if unproven := next(filter(None, self._unproven.values()), None):
            return Failed(ticket.id, replace(unproven, item=ticket.claim.item), time.monotonic(), _AS_MANY_AS_TELL)
        if ticket.canary and not self._lines:
            return Returned(ticket.id)
        if self._unreadable:
            return Failed(ticket.id, self._unreadable, 0.0)
        if self._changed and ticket.changes < MOST_CHANGES:
            return Returned(ticket.id, self._changed, ticket.changes + 1)
        if first and first.failure and not self._began:
            failure = replace(first.failure, item=ticket.claim.item)
            return Failed(ticket.id, failure, first.failed_at or 0.0, len(self._unconfirmed))
        if ticket.canary:
            return Done(ticket.id, self._began)
        return self._publish()

    def _publish(self) -> Outcome:
        context, claim, lines, splitter = self.context, self.ticket.claim, self._lines, self._splitter
        if context.settings.has_plans:
            context.plans.require_current(self.ticket.piece)
        if not context.good_line:
            context.good_line.update(lines.first_result())
        extension = self._outputs.agree_on_format(self._suitable_format())
        data = lines.encode(extension, context.good_line, column_types.decode_types(splitter.kept_types))
        if splitter.size is None:
            self._outputs.notes.write_size(claim.output, len(lines))
        errors = [line for _, line in sorted(lines.errors.items())]
        made_from = "" if context.settings.has_plans else self._plan
        cut_off = None
        if context.traits.is_built_in:
            cut_off = [splitter.name_of(line) for _, line in sorted(lines.cut_off.items())]
        try:
            size = self._outputs.publish_piece(claim, data, errors, splitter.describe_error, made_from, cut_off)
        except OSError:
            error = "The name of its output is too long for the filesystem. Rename it, or use --drop-extension."
            return Failed(self.ticket.id, Failure(claim.item, error, "save"), 0.0)
        if self._unconfirmed:
            last = tuple(splitter.describe_error(line) for _, line in self._unconfirmed)
            context.journal(PartsDone(self.ticket.id, b"", 0, last))
        return Done(self.ticket.id, self._began, size, len(errors))

    def _suitable_format(self) -> str:
        if self.context.settings.suffix in (".json", ".jsonl"):
            return ".jsonl"
        arrays = _is_array(self.context.good_line.get("result"))
        if arrays or self.context.handler.suffix.endswith(_ARRAY_SUFFIXES):
            column_types.arrow()  # before the job is bound to a format that cannot be written here
            return ".parquet"
        return ".jsonl"


def _has_changed(item: StoredItem, seen: Seen) -> bool:
    """A file that is gone has not: the result may be all that is left of it."""
    with contextlib.suppress(OSError):
        if (now := item.signature()) and now[0] >= 0:
            return now[1] > seen[1] if seen[0] is None else now != seen
    return False


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "shape", ())) and hasattr(value, "dtype")
