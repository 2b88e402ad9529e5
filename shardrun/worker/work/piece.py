"""Many parts, one output: gather the results of a piece's rows, files or frames, and publish them together."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

from shardrun.cutters.stretches import Cursors
from shardrun.errors import BlankPageError, ItemError, StorageError, UnavailableError, UnprovenError, UsageError
from shardrun.formats.encode import encode, is_a
from shardrun.formats.joined_text import text_in
from shardrun.formats.piece_file import Line
from shardrun.inputs.content import Content
from shardrun.inputs.items import BytesItem, HeldItem, one_word
from shardrun.inputs.split.splitter import Part
from shardrun.inputs.version import Version
from shardrun.item import Item
from shardrun.job.content.keys import Basis
from shardrun.job.protocol.failures import Failure, may_fit
from shardrun.job.sinks.checkpoints import SavedLines, Tally
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sinks.part_files import file_in
from shardrun.job.sinks.piece_lines import PieceLines
from shardrun.storage import split
from shardrun.worker.messages import Done, Failed, Outcome, PartFailed, PartsDone, Position, Resumed, Returned, Ticket
from shardrun.worker.tracebacks import failure_of
from shardrun.worker.work.base import MOST_CHANGES, Context, Entry, InputItem, Work
from shardrun.worker.work.choosing import ChosenParts
from shardrun.worker.work.file import name_is_too_long
from shardrun.worker.work.keying import SharedAnswer, Subject
from shardrun.worker.work.part_drafts import PartDrafts
from shardrun.worker.work.piece_format import measure_part, suitable_format
from shardrun.worker.work.piece_parts import PieceParts
from shardrun.worker.work.resuming import parts_left


class PieceWork(Work):
    """The work on one piece. It gives an entry for each part that has no saved line, then one for the piece itself.

    Each result and each error goes to the journal at once. The failure policy decides which errors are saved.
    """

    def __init__(self, context: Context, ticket: Ticket, cursors: Cursors | None = None) -> None:
        super().__init__(context, ticket)
        assert context.cutting and ticket.piece
        self._cutting, self._outputs = context.cutting, cast(PieceOutputs, context.outputs)
        self._piece, self._plan, self.size = ticket.piece, ticket.piece.plan, ticket.piece.size
        self._source = PieceParts(context.cutting, ticket, self._stored, cursors)
        self._chosen = ChosenParts(ticket, self._source)
        files = None if context.cutting.job.cutters.are_joined else self._outputs.files
        self._drafts = PartDrafts(context, ticket.piece, files, self._may_replace)
        self._parts: Iterator[tuple[int, Part]] | None = None
        self._upcoming: tuple[int, Part] | None = None
        self._is_resumed = self.is_prepared = False
        self._retried: set[int] = set()
        self._starts: dict[int, Line] = {}
        self._versions: dict[int, Version | None] = {}
        """Of the files that the parts in hand are from."""
        self._subjects: dict[int, Subject | None] = {}
        self._answers: dict[int, tuple[SharedAnswer, bool]] = {}
        """For a row that may have equals: the answer, and whether this row is the one to find it."""
        self._shares_answers = context.cutting.given.is_fixed and not (
            context.cutting.job.cutters.splitting or context.cutting.writes_files or ticket.alone
        )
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
        self._too_large: list[Failure] = []
        """Of the parts that ran out of GPU memory."""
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
                saved.bases.pop(part, None)
        gib = self.context.config.gpu_gib
        too_large = [part for part, line in saved.lines.items() if may_fit(line, lambda: gib)] if gib else []
        for part in too_large + self._with_lost_files(saved):
            del saved.lines[part]
        return saved

    def _with_lost_files(self, saved: SavedLines) -> list[int]:
        """A run on another version of the input may have displaced the files of saved lines."""
        if not saved.lines or self._cutting.job.cutters.are_joined or not self._outputs.files.are_used:
            return []
        files, folder, levels = self._outputs.files, self._piece.folder, len(self._cutting.job.cutters.splitting)
        lines = [(part, line) for part, line in saved.lines.items() if file_in(line)]
        found = self.context.storage.map(lambda pair: files.bring(pair[1], folder, levels), lines)
        return [part for (part, _), line in zip(lines, found, strict=True) if line is None]

    def _starts_late(self, saved: SavedLines) -> bool:
        """Whether it may take long to reach the next part."""
        return bool(saved.lines or self._piece.only)

    def _has_changed(self, line: Line, version: Version) -> bool:
        with contextlib.suppress(OSError):
            return bool((now := InputItem(line["item"], self.context).version()) and now.replaces(version))
        return False

    def _parts_left(self, saved: SavedLines) -> Iterator[tuple[int, Part]]:
        self._retried, self._is_resumed, journal = saved.retried, self._starts_late(saved), self.context.journal
        if saved.lines or saved.checkpoints or self._plan != self._piece.plan:
            errors = tuple(self._piece.describe_error(line) for line in saved.lines.scan() if "error" in line)
            tally = Tally().plus(len(saved.lines) - len(errors), errors)
            journal(Resumed(self.ticket.id, tally, saved.checkpoints, self._plan))
        parts = parts_left(saved, self._lines, self._source, lambda data: journal(PartsDone(self.ticket.id, data, 0)))
        return self._chosen.among(parts, bool(saved.lines))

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
        self._subjects[part] = keyed = self._source.subject_of(self._starts[part], subject)
        entry = Entry(self, self._piece.splitter.name_of(self._starts[part]), subject, part)
        entry.blocks_next = entry.unbatched = part < self.ticket.unbatched_below
        with self._lock:
            self._unfinished += 1
        if self.ticket.fatal and (error := self.ticket.fatal.get(Position(part))):
            self.give_up(entry, Failure(entry.name, error, "load"))
        elif isinstance(subject, ItemError):
            self.undo(entry, subject)
            self.give_up(entry, Failure(entry.name, str(subject), "load"))
        elif self._shares_answers and keyed and keyed.given:
            self._answers[part] = _, is_first = self.context.answers.find(keyed.given)
            entry.skip = not is_first
        return entry

    def load(self, entry: Entry) -> Any:
        if self.context.settings.command and not isinstance(entry.subject, Item):
            entry.subject = BytesItem(one_word(entry.name), encode(entry.subject, ".json"), ".json")
        subject = entry.subject
        if (keyed := self._subjects[entry.part]) and not self._cutting.job.cutters.splitting:
            keyed.begin(self.context.root.storage, subject)
        if isinstance(subject, InputItem):
            self._versions[entry.part] = subject.version()
        elif isinstance(subject, HeldItem):
            self._cutting.make_ready(subject)
            entry.nbytes = subject.nbytes
            if self._cutting.job.source.allows_files:
                subject.make_out = partial(self._drafts.path, entry.part)
            if self._cut_files:
                self._versions[entry.part] = self._cut_files.get(self._starts[entry.part]["item"])
        if isinstance(subject, Item):
            return self.context.handler.load(subject)
        row = dict(subject) if isinstance(subject, dict) else subject  # the handler may change it, and then fail
        return self.context.handler.load(row) if self.context.traits.has_own_load else row  # type: ignore[arg-type]

    def undo(self, entry: Entry, error: BaseException) -> bool:
        self._drafts.discard(entry, error)
        if self._cutting.joins_texts and isinstance(error, BlankPageError) and error.page is entry.subject:
            entry.skip = True
            self._keep(entry, {"result": ""})
            return False
        if isinstance(entry.subject, InputItem):
            self.context.root.require_present(unless_found=entry.name)
        elif isinstance(error, UnprovenError):
            self._doubting.add(entry.part)
        return True

    def keep(self, entries: list[Entry]) -> None:
        records = []
        for entry in itertools.filterfalse(self._drafts.is_file, entries):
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
        record = self._lines.add_error(part, line, self._versions.get(part), self._basis(part, False))
        if failure.gpu_gib:
            self._too_large.append(failure)
            if ticket.may_wait:
                return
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

    def _add_result(self, entry: Entry, end: Line | None = None) -> bytes:
        """`end` is the end of its line, unless that is the entry's value."""
        if self._cutting.joins_texts and not end:
            text_in(entry.value)  # so that a wrong kind of result shows at the first part, and not after the last
        elif self._cutting.join and not end and is_a(entry.value, "PIL.Image", "Image"):
            raise ItemError("An image cannot wait for the join as it is. Return np.asarray(image).")
        mark = {"cut_off": True} if entry.is_cut_off else {}
        line = {**self._starts[entry.part], **mark, **(end or {"result": entry.value})}
        record = self._lines.add_result(entry.part, line, self._versions.get(entry.part), self._basis(entry.part))
        if self._answers and (shared := self._answers.get(entry.part)):
            shared[0].size = len(record)
        return record

    def _basis(self, part: int, is_result: bool = True) -> Basis | None:
        if keyed := self._subjects[part]:
            basis = keyed.basis(is_final=self.context.root.storage.whole_files)
            return basis if is_result else Basis("", basis.file)
        return None

    def _share_answer(self, entry: Entry) -> bool:
        """Give the outcome of the first of some equal rows to the others. Return False if this one must wait for it."""
        (answer, is_first), answers = self._answers[entry.part], self.context.answers
        if is_first:
            keyed, answer.began = self._subjects[entry.part], entry.began
            outcome = entry.failure or (entry.value, entry.is_cut_off)
            assert keyed
            answer.basis = keyed.basis(is_final=True)
            entry.followers = answers.settle(keyed.given, answer, outcome, None if entry.failure else answer.size)
            return True
        if answers.must_wait(answer, entry):
            self.parts_waiting += 1
            return False
        self.parts_waiting = max(0, self.parts_waiting - 1)
        del self._answers[entry.part]
        if isinstance(answer.outcome, Failure):
            entry.failed_at = time.monotonic()
            self.give_up(entry, answer.outcome)
        else:
            entry.value, entry.is_cut_off = answer.outcome
            entry.began = answer.began
            if keyed := self._subjects[entry.part]:
                keyed.share(answer)
            self.context.traits.counts["cut_off"] += bool(entry.is_cut_off)
            self.keep([entry])
        return True

    def begin_saving(self, entry: Entry) -> float:
        return self._drafts.fill(entry) if not entry.skip and self._drafts.is_file(entry) else 0.0

    def flush(self, entry: Entry) -> None:
        self._drafts.flush(entry)

    def _keep(self, entry: Entry, end: Line) -> None:
        record = self._add_result(entry, end)
        if not self.ticket.canary:
            self.context.journal(PartsDone(self.ticket.id, record, 1))

    def _may_replace(self) -> bool:
        """Whether a file that is in the way is a leftover, and not the work of a runner that took this one for dead."""
        self._require_current()
        self.context.storage.raw.refresh(split(self._piece.output)[0])
        return not self._outputs.exists(self._piece.output)

    def finish(self, entry: Entry) -> Outcome | None:
        if entry.part >= 0:
            if not entry.failure and not entry.skip and entry.part not in self._lines:
                if self._drafts.is_file(entry):
                    self._keep(entry, self._drafts.publish(entry, self._starts[entry.part], self.ticket.canary))
                else:
                    self._add_result(entry)
            self._drafts.discard(entry)
            if entry.part in self._answers and not self._share_answer(entry):
                return None
            self._take(entry)
        with self._lock:
            self._unfinished -= 1
            if self._unfinished:
                return None
        entry.skip = True  # what goes wrong from here on is not this part's doing
        return self._conclude()

    def measure(self, entry: Entry, outcome: Outcome | None) -> None:
        measure_part(self.context, self._piece, self._lines, entry, outcome)

    def _take(self, entry: Entry) -> None:
        part = entry.part
        if not entry.failure:
            self._began = max(self._began, entry.began)
        del self._subjects[part]
        self._answers.pop(part, None)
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
        if self._too_large and ticket.may_wait:
            begun = max(0, (self._chosen.begun or 0) - len(self._too_large))
            return Failed(ticket.id, self._too_large[0], 0.0, begun=begun)
        if failed and not self._began:
            return failed._replace(parts=self._new_errors)
        if ticket.canary:
            return Done(ticket.id, self._began)
        if self._chosen.is_partial:
            outcome: Outcome = Done(ticket.id, self._began, bad_rows=len(self._lines.errors), is_partial=True)
        else:
            outcome = self._publish()
        return outcome._replace(begun=self._chosen.begun) if isinstance(outcome, Done) else outcome

    def _require_current(self) -> str:
        """Raise if the piece is no longer planned as it was read. Return what its note must say it is made from."""
        self.context.plans.require_current(self._piece)
        return ""

    def _publish(self) -> Outcome:
        context, claim, lines, piece = self.context, self.ticket.claim, self._lines, self._piece
        made_from = self._require_current()
        self._drafts.set_aside_others(lines)
        if files := self._source.files_cut():
            lines.note_files(files)
        lines.wholes = self._source.wholes
        if not context.good_line:
            context.good_line.update(lines.first_result())
        self._outputs.agree_on_format(suitable_format(context))
        try:
            like, marks_cuts = context.good_line, context.traits.is_built_in
            size, result = self._outputs.publish_lines(claim, piece, lines, like, marks_cuts, made_from)
        except OSError:
            return Failed(self.ticket.id, Failure(claim.item, name_is_too_long(claim.item), "save"), 0.0)
        context.spend("save", lines.seconds_encoding)
        context.spend("storage", -lines.seconds_encoding)  # the saver counts all of `finish` as publishing
        made = (*content, result, bool(lines.cut_off)) if result and (content := self._content()) else None
        return Done(self.ticket.id, self._began, size + self._drafts.size, len(lines.errors), made)

    def _content(self) -> Content | None:
        """Return that of the piece's input, if it is to have a record."""
        return None
