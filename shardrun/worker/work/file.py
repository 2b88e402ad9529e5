"""One input, one output: write the result as a draft, check it, and publish it."""

import contextlib
import errno
import os
import re
import stat
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from shardrun.errors import ItemError
from shardrun.formats.encode import encode
from shardrun.inputs.content import Reading
from shardrun.inputs.globs import Globs
from shardrun.inputs.version import MISSING, Version
from shardrun.job.content.aside import digest_of_result
from shardrun.job.protocol import layout
from shardrun.job.protocol.cut_marks import publish_marked
from shardrun.models.user.command import CommandError
from shardrun.storage import FAULTS
from shardrun.worker.messages import Done, Failed, Outcome, Returned, Ticket
from shardrun.worker.work.base import Context, Entry, InputItem, Work

_EXTENSION = re.compile(r"(\.[A-Za-z0-9]{1,8}){1,2}\Z")


class FileWork(Work):
    def __init__(self, context: Context, ticket: Ticket) -> None:
        super().__init__(context, ticket)
        self._draft: str | None = None
        self._path: Path | None = None
        self._version: Version | None = None
        self._early: Outcome | None = None
        self._encoded: bytes | None = None
        self._needs_flush = False
        self._size = 0
        self._input_changed: float | None = None

    def next(self) -> Entry:
        self.exhausted = True
        ticket = self.ticket
        entry = Entry(self, ticket.claim.item, attempts=ticket.attempts)
        if ticket.canary:
            self.context.root.require_present(unless_found=entry.name)
            self._early = None if self.context.root.storage.info(entry.name) else Returned(ticket.id)
        elif (ticket.alone or ticket.rerun) and self.context.outputs.exists(ticket.claim.output):
            self._early = Done(ticket.id, 0.0)  # the last worker published it, and died before it could say so
        elif ticket.seen:
            self._early = self.still_changing(InputItem(entry.name, self.context).version())
        entry.skip = self._early is not None
        return entry

    def load(self, entry: Entry) -> Any:
        entry.subject = item = InputItem(entry.name, self.context, self._out)
        self._version = None  # in case looking raises
        self._version = item.version()
        if self._version == MISSING:
            link = os.path.islink(item.path)
            raise ItemError(f"{entry.name} is {'a link to a file that does not exist' if link else 'no longer in IN'}.")
        item.reading = Reading(self.context.root.storage, entry.name)
        return self.context.handler.load(item)

    def undo(self, entry: Entry, error: BaseException) -> bool:
        try:
            if fault := self._storage_fault(error):
                raise self.context.storage.explain(fault)
            self.context.root.require_present(unless_found=entry.name)
            with contextlib.suppress(OSError, ItemError):
                found = self.context.root.storage.info(entry.name)
                self._input_changed = 0.0 if not found else None if found.is_folder else found.changed
                self._early = self._changed(entry)  # half a file is not a bad file
        finally:
            self._clear(entry)
        entry.skip = self._early is not None
        return not entry.skip

    def begin_saving(self, entry: Entry) -> float:
        if entry.skip:
            return 0.0
        context, result, started = self.context, entry.value, time.monotonic()
        written = self._path is not None and os.path.lexists(self._path)
        if isinstance(result, CommandError):  # under --debug, where no predictor has looked at it
            raise result
        if written and (result is None or (isinstance(result, Path) and result == self._path)):
            self._size = self._check_written()
        elif context.traits.has_own_save:
            self._save(entry)
            self._size = self._check_written()
        elif written:
            raise ItemError("The handler wrote to item.out and also returned a result. Return None for such an item.")
        else:
            self._encoded = encode(result, context.handler.suffix)
            self._size = len(self._encoded)
            self._check_expected(None)
        seconds = time.monotonic() - started
        self._needs_flush = self._encoded is None or context.storage.retry(
            context.storage.raw.start_draft, self._draft_key(), self._encoded
        )
        return seconds

    def flush(self) -> None:
        storage, draft = self.context.storage, self._draft
        if draft is None or not self._needs_flush:
            return
        try:
            storage.raw.flush_draft(draft)
        except OSError as error:
            if self._encoded is not None:
                storage.retry(storage.raw.write_draft, draft, self._encoded)
            elif error.errno != errno.ENOENT:  # cleared because the output is there, as publishing will find
                raise storage.explain(error) from None

    def finish(self, entry: Entry) -> Outcome:
        if self._early:
            return self._early
        if entry.failure:
            failure = replace(entry.failure, input_changed=self._input_changed)
            return Failed(self.ticket.id, failure, entry.failed_at or 0.0)
        stamp, content = entry.subject.reading.content()
        outcome = (None if content else self._changed(entry)) or Done(self.ticket.id, entry.began, self._size)
        if isinstance(outcome, Done) and not self.ticket.canary:
            made = stamp, content, self._digest(), bool(entry.is_cut_off)
            if self._publish(entry):
                outcome = Done(self.ticket.id, entry.began, self._size, 0, made)
        self._clear(entry)
        return outcome

    def _save(self, entry: Entry) -> None:
        def attempt() -> Exception | None:
            try:
                self.context.handler.save(entry.value, entry.subject, self._out())
            except Exception as error:
                if fault := self._storage_fault(error):
                    self._discard()
                    raise fault from None
                return error
            return None

        if (error := self.context.storage.retry(attempt)) is not None:
            raise error

    def _check_written(self) -> int:
        path = self._out()
        try:
            found = path.stat()
        except FileNotFoundError:
            raise ItemError("save() wrote nothing at the path that it was given.") from None
        if not stat.S_ISDIR(found.st_mode):
            self._check_expected(None)
            return found.st_size
        files = [Path(at, name) for at, _, names in os.walk(path) for name in names]
        if not files:
            raise ItemError("The result is an empty folder.")
        self._check_expected([file.relative_to(path).as_posix() for file in files])
        return sum(file.lstat().st_size for file in files)

    def _check_expected(self, files: list[str] | None) -> None:
        for glob in self.context.settings.expect:
            if files is None:
                raise ItemError(f"--expect {glob} needs the result to be a folder, and it is a file.")
            if not any(map(Globs([glob]).match, files)):
                raise ItemError(f"The result has no file like {glob} (--expect). It has: {', '.join(files[:5])}.")

    def _changed(self, entry: Entry) -> Returned | None:
        return self._version and self.changed_meanwhile(self._version, entry.subject.version())

    def _digest(self) -> str:
        with contextlib.suppress(OSError):  # publishing will find what has become of the draft
            return digest_of_result(self._encoded, self._out)
        return ""

    def _publish(self, entry: Entry) -> bool:
        """Return False if another runner's result was there first."""
        claim, context = self.ticket.claim, self.context
        cut_off = None
        if entry.is_cut_off is not None:
            cut_off = [entry.name] if entry.is_cut_off else []
        publish = partial(context.outputs.publish, self._draft_key(), claim.output, claim.number)
        try:
            is_first = publish_marked(context.storage, context.config.runner, claim.output, cut_off, publish)
        except OSError:
            raise ItemError(
                f"The name of {claim.item}'s output is too long for the filesystem. Rename it, or use --drop-extension."
            ) from None
        self._draft = self._path = None
        return is_first

    def _storage_fault(self, error: BaseException) -> OSError | None:
        """Return the error of OUT's behind a handler's exception, if any. Its words are no evidence: ask the disk."""
        if self._path is None:  # the handler was given nowhere to write
            return None
        drafts = str(self._path.parent)
        if (
            isinstance(error, OSError)
            and error.errno in FAULTS
            and str(error.filename2 or error.filename).startswith(drafts)
        ):
            return error
        raw, probe = self.context.storage.raw, layout.draft(self.context.config.runner, self.ticket.claim.output)
        try:
            raw.write_draft(probe, os.urandom(65536))  # while the half-written result still takes its room
        except OSError as fault:
            return fault
        finally:
            with contextlib.suppress(OSError):
                raw.discard_draft(probe)
        return None

    def _draft_key(self, extension: str = "") -> str:
        self._draft = self._draft or layout.draft(self.context.config.runner, self.ticket.claim.output, extension)
        return self._draft

    def _out(self) -> Path:
        """The path for the user's code to write at. Only such a draft has an extension, which programs go by."""
        if self._path is None:
            own = _EXTENSION.search(self.ticket.claim.output)
            draft = self._draft_key(self.context.handler.suffix or (own[0] if own else ""))
            self._path = self.context.storage.retry(self.context.storage.raw.draft_path, draft)
        return self._path

    def _discard(self) -> None:
        if self._draft:
            with contextlib.suppress(OSError):  # the runner clears its drafts when it leaves
                self.context.storage.raw.discard_draft(self._draft)
        self._draft = self._path = None

    def _clear(self, entry: Entry) -> None:
        self._discard()
        if entry.subject:
            entry.subject.forget()
        self._encoded = None
