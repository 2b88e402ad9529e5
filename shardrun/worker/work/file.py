"""One input, one output: write the result as a draft, check it, and publish it."""

import contextlib
import os
import re
from dataclasses import replace
from typing import Any

from shardrun.errors import ItemError
from shardrun.inputs.content import Reading
from shardrun.inputs.version import MISSING, Version
from shardrun.models.user.command import CommandError
from shardrun.worker.messages import Done, Failed, Outcome, Returned, Ticket
from shardrun.worker.work.base import Context, Entry, InputItem, Work
from shardrun.worker.work.draft import Draft

_EXTENSION = re.compile(r"(\.[A-Za-z0-9]{1,8}){1,2}\Z")


class FileWork(Work):
    def __init__(self, context: Context, ticket: Ticket) -> None:
        super().__init__(context, ticket)
        own = None if context.handler.suffix else _EXTENSION.search(ticket.claim.output)  # programs go by it
        self._draft = Draft(context, ticket.claim.output, own[0] if own else context.handler.suffix)
        self._version: Version | None = None
        self._early: Outcome | None = None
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
        entry.subject = item = InputItem(entry.name, self.context, self._draft.path)
        self._version = None  # in case looking raises
        self._version = item.version()
        if self._version == MISSING:
            link = os.path.islink(item.path)
            raise ItemError(f"{entry.name} is {'a link to a file that does not exist' if link else 'no longer in IN'}.")
        item.reading = Reading(self.context.root.storage, entry.name)
        return self.context.handler.load(item)

    def undo(self, entry: Entry, error: BaseException) -> bool:
        try:
            if fault := self._draft.storage_fault(error):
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
        if isinstance(entry.value, CommandError):  # under --debug, where no predictor has looked at it
            raise entry.value
        return self._draft.fill(entry.value, entry.subject)

    def flush(self, entry: Entry) -> None:
        self._draft.flush()

    def finish(self, entry: Entry) -> Outcome:
        if self._early:
            return self._early
        if entry.failure:
            failure = replace(entry.failure, input_changed=self._input_changed)
            return Failed(self.ticket.id, failure, entry.failed_at or 0.0)
        stamp, content = entry.subject.reading.content()
        outcome = (None if content else self._changed(entry)) or Done(self.ticket.id, entry.began, self._draft.size)
        if isinstance(outcome, Done) and not self.ticket.canary:
            made = stamp, content, self._digest(), bool(entry.is_cut_off)
            if self._publish(entry):
                outcome = Done(self.ticket.id, entry.began, self._draft.size, 0, made)
        self._clear(entry)
        return outcome

    def _changed(self, entry: Entry) -> Returned | None:
        return self._version and self.changed_meanwhile(self._version, entry.subject.version())

    def _digest(self) -> str:
        return self._draft.digest()

    def _publish(self, entry: Entry) -> bool:
        """Return False if another runner's result was there first."""
        cut_off = None if entry.is_cut_off is None else [entry.name] * bool(entry.is_cut_off)
        try:
            return self._draft.publish(self.ticket.claim, cut_off)
        except OSError:
            raise ItemError(name_is_too_long(self.ticket.claim.item)) from None

    def _clear(self, entry: Entry) -> None:
        self._draft.discard()
        if entry.subject:
            entry.subject.forget()


def name_is_too_long(item: str) -> str:
    return f"The name of {item}'s output is too long for the filesystem. Rename it, or use --drop-extension."
