"""Many parts, one output: gather the results of a piece's rows, files or frames, and publish them together."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from shardrun.errors import ItemError, StorageError, UnavailableError, UnprovenError, UsageError
from shardrun.formats import column_types
from shardrun.formats.piece_file import Line
from shardrun.inputs.items import HeldItem
from shardrun.inputs.split.splitter import Part
from shardrun.inputs.version import Version
from shardrun.item import Item
from shardrun.job.protocol.failures import Failure
from shardrun.job.sinks.checkpoints import SavedLines, Tally
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.worker.messages import Done, Failed, Outcome, PartFailed, PartsDone, Position, Resumed, Returned, Ticket
from shardrun.worker.tracebacks import failure_of
from shardrun.worker.work.base import MOST_CHANGES, Context, Entry, InputItem, Work
from shardrun.worker.work.piece_lines import PieceLines
from shardrun.worker.work.piece_parts import PieceParts
from shardrun.worker.work.resuming import parts_left

_ARRAY_SUFFIXES = (".npy", ".npz", ".parquet")


class PieceWork(Work):
    """The work on one piece. It gives an entry for each part that has no saved line, then one for the piece itself.

    Each result and each error goes to the journal at once. The failure policy decides which errors are saved.
    """

    def __init__(self, context: Context, ticket: Ticket) -> None:
        super().__init__(context, ticket)
        assert context.cutting and ticket.piece
        self._cutting, self._outputs = context.cutting, cast(PieceOutputs, context.outputs)
        self._piece, self._plan, self.size = ticket.piece, ticket.piece.plan, ticket.piece.size
        self._source = PieceParts(context.cutting, ticket, self._stored)
        self._parts: Iterator[tuple[int, Part]] | None = None
        self._upcoming: tuple[int, Part] | None = None
        self._is_resumed = self.is_prepared = False
        self._retried: set[int] = set()
        self._starts: dict[int, Line] = {}
        self._versions: dict[int, Version | None] = {}
        """Of the files that the parts in hand are from."""
        self._cut_files: dict[str, Version | None] = {}
        self._lines = PieceLines(is_bounded=self.size is not None)
        self._lock = threading.Lock()
        self._unfinished = 1
        self._began = 0.0
        self._doubting: set[int] = set()
        """The parts whose downloads failed while nothing showed that the network works."""
        self._failed: Failed | None = None
        """What is reported of the piece if its errors cannot be published yet."""
        self._new_errors = 0
        self._unreadable: Failure | None = None
        self._changed: Version | None = None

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
        saved = self._outputs.checkpoints.read(self._piece.output, self._plan)
        saved.add(self.ticket.unsaved)
        for part, version in saved.versions.items():
            if not self._has_changed(saved.lines[part], version):
                continue
            if self.ticket.rerun:  # not before the part that is under suspicion, which needs the worker fresh
                self._changed = version
            else:
                del saved.lines[part]
        return saved

    def _has_changed(self, line: Line, version: Version) -> bool:
        with contextlib.suppress(OSError):
            return bool((now := InputItem(line["item"], self.context).version()) and now.replaces(version))
        return False

    def _parts_left(self, saved: SavedLines) -> Iterator[tuple[int, Part]]:
        self._retried, self._is_resumed, journal = saved.retried, bool(saved.lines), self.context.journal
        if saved.lines or saved.checkpoints or self._plan != self._piece.plan:
            errors = tuple(self._piece.describe_error(line) for line in saved.lines.scan() if "error" in line)
            tally = Tally().plus(len(saved.lines) - len(errors), errors)
            journal(Resumed(self.ticket.id, tally, saved.checkpoints, self._plan))
        return parts_left(saved, self._lines, self._source, lambda data: journal(PartsDone(self.ticket.id, data, 0)))

    def _stored(self, name: str) -> InputItem:
        item = InputItem(name, self.context)
        if self.size is None:  # it is about to be cut
            self._cut_files[name] = item.version()
        return item

    def _one_that_passed(self) -> Iterator[tuple[int, Part]]:
        file = self._outputs.file_of(self._piece.output)
        lines = enumerate(self._outputs.lines(file)) if file else self._saved().lines.items()
        if (start := next((part for part, line in lines if "error" not in line), None)) is not None:
            yield from enumerate(itertools.islice(self._source.read(start), 1), start)

    def _read_part(self) -> tuple[int, Part] | None:
        assert self._parts
        try:
            return next(self._parts, None)
        except Exception as error:
            self._fail(error)
            return None

    def _fail(self, error: Exception) -> None:
        """Fail the piece as a whole, unless the fault is the job's or the storage's."""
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
        entry = Entry(self, self._piece.splitter.name_of(self._starts[part]), subject, part)
        entry.blocks_next = entry.unbatched = part < self.ticket.unbatched_below
        with self._lock:
            self._unfinished += 1
        if self.ticket.fatal and (error := self.ticket.fatal.get(Position(part))):
            self.give_up(entry, Failure(entry.name, error, "load"))
        elif isinstance(subject, ItemError):
            self.undo(entry, subject)
            self.give_up(entry, Failure(entry.name, str(subject), "load"))
        return entry

    def load(self, entry: Entry) -> Any:
        subject = entry.subject
        if isinstance(subject, InputItem):
            self._versions[entry.part] = subject.version()
        elif isinstance(subject, HeldItem):
            self._cutting.make_ready(subject)
            entry.nbytes = subject.nbytes
            if self._cut_files:
                self._versions[entry.part] = self._cut_files.get(self._starts[entry.part]["item"])
        if isinstance(subject, Item):
            return self.context.handler.load(subject)
        row = dict(subject) if isinstance(subject, dict) else subject  # the handler may change it, and then fail
        return self.context.handler.load(row) if self.context.traits.has_own_load else row  # type: ignore[arg-type]

    def undo(self, entry: Entry, error: BaseException) -> bool:
        if isinstance(entry.subject, InputItem):
            self.context.root.require_present(unless_found=entry.name)
        elif isinstance(error, UnprovenError):
            self._doubting.add(entry.part)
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
            self.context.journal(PartsDone(self.ticket.id, b"".join(records), len(records)))

    def give_up(self, entry: Entry, failure: Failure) -> None:
        super().give_up(entry, failure)
        ticket, part, line = self.ticket, entry.part, self._starts[entry.part] | {"error": failure.error}
        record = self._lines.add_error(part, line, self._versions.get(part))
        error = PartFailed(
            ticket.id, record, self._piece.describe_error(line), part in self._retried, part in self._doubting
        )
        self.context.journal(error)
        if ticket.errors_stand or error.is_repeat:
            return
        with self._lock:
            self._new_errors += 1
            if error.doubts_network or (entry.failed_at and not self._failed):
                whole, at = replace(failure, item=ticket.claim.item), entry.failed_at or time.monotonic()
                self._failed = Failed(ticket.id, whole, at, doubts_network=error.doubts_network)

    def _add_result(self, entry: Entry) -> bytes:
        mark = {"cut_off": True} if entry.is_cut_off else {}
        line = {**self._starts[entry.part], **mark, "result": entry.value}
        return self._lines.add_result(entry.part, line, self._versions.get(entry.part))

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
        if (version := self._versions.pop(part, None)) and self._has_changed(start, version):
            self._changed = version
        if isinstance(subject, InputItem | HeldItem):
            subject.forget()

    def _conclude(self) -> Outcome:
        """Publish the piece. If nothing in it has passed, or the network is in doubt, leave it to the policy."""
        ticket, failed = self.ticket, self._failed
        if failed and failed.doubts_network:
            return failed._replace(at=time.monotonic(), parts=self._new_errors)
        if ticket.canary and not self._lines:
            return Returned(ticket.id)
        if self._unreadable:
            return Failed(ticket.id, self._unreadable, 0.0)
        if self._changed and ticket.changes < MOST_CHANGES:
            return Returned(ticket.id, self._changed, ticket.changes + 1)
        if failed and not self._began:
            return failed._replace(parts=self._new_errors)
        return Done(ticket.id, self._began) if ticket.canary else self._publish()

    def _require_current(self) -> str:
        """Raise if the piece is no longer planned as it was read. Return what its note must say it is made from."""
        self.context.plans.require_current(self._piece)
        return ""

    def _publish(self) -> Outcome:
        context, claim, lines, piece = self.context, self.ticket.claim, self._lines, self._piece
        made_from = self._require_current()
        if not context.good_line:
            context.good_line.update(lines.first_result())
        extension = self._outputs.agree_on_format(self._suitable_format())
        data = lines.encode(extension, context.good_line, column_types.decode_types(piece.splitter.kept_types))
        if self.size is None:
            self._outputs.notes.write_size(claim.output, len(lines))
        errors = [line for _, line in sorted(lines.errors.items())]
        cut_off = None
        if context.traits.is_built_in:
            cut_off = [piece.splitter.name_of(line) for _, line in sorted(lines.cut_off.items())]
        try:
            size = self._outputs.publish_piece(claim, data, errors, piece.describe_error, made_from, cut_off)
        except OSError:
            error = "The name of its output is too long for the filesystem. Rename it, or use --drop-extension."
            return Failed(self.ticket.id, Failure(claim.item, error, "save"), 0.0)
        return Done(self.ticket.id, self._began, size, len(errors))

    def _suitable_format(self) -> str:
        if self.context.settings.suffix in (".json", ".jsonl"):
            return ".jsonl"
        arrays = _is_array(self.context.good_line.get("result"))
        if arrays or self.context.handler.suffix.endswith(_ARRAY_SUFFIXES):
            column_types.arrow()  # before the job is bound to a format that cannot be written here
            return ".parquet"
        return ".jsonl"


def _is_array(value: Any) -> bool:
    return bool(getattr(value, "shape", ())) and hasattr(value, "dtype")
