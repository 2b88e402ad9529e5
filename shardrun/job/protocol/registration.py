"""Check this run against the job's manifest, or write the manifest."""

import os
from collections.abc import Callable
from dataclasses import replace

from shardrun.errors import UsageError
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.own_folders import OwnFolders
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.selection import Selection, update
from shardrun.storage import RetryingStorage, join
from shardrun.util.logs import log


class Registration:
    def __init__(
        self,
        storage: RetryingStorage,
        peers: Peers,
        runner: str,
        accept_change: bool,
        has_output: Callable[[Manifest], bool],
    ) -> None:
        """`has_output` says whether OUT holds any result of a job with that manifest."""
        self._has_output = has_output
        self._storage = storage
        self._peers = peers
        self._runner = runner
        self._accept_change = accept_change

    def agrees(self, recorded: Manifest, own: Manifest) -> bool:
        """Compare before the model loads, and write nothing. Raise if this run could never join."""
        if recorded.shape_change(own) or recorded.model_change(own):
            objection = self._objection(recorded, own)
            # A quicker runner of this same command may have replaced the manifest, and made those outputs.
            if objection and self._has_output(recorded) and self._still_says(recorded):
                raise objection
            return False
        if recorded.source != own.source:
            log.warning("The source of %s has changed since this job began. Its outputs so far are kept.", own.title)
        return True

    def join(self, own: Manifest) -> None:
        """Make `own` the manifest, or raise. Write a heartbeat first, so that of two rivals one sees the other."""
        draft = layout.draft(self._runner, layout.JOB)
        # Try to publish before reading: NFS may have cached "no such file" from the read at the start.
        if self._storage.put(draft, layout.JOB, own.encode()):
            return
        recorded = Manifest.read(self._storage) or own
        locations = {recorded.input, own.input}
        if recorded.shape_change(own) or recorded.model_change(own):
            if objection := self._objection(recorded, own):
                self._start_afresh(recorded, own, objection)
                locations = {own.input}
            else:
                log.warning("Mixing results, as asked: this job was made with %s.", recorded.model_change(own))
            updated = own
        else:
            format = max(recorded.format, own.format)
            updated = replace(recorded, source=own.source, suffix=own.suffix, include=own.include, format=format)
        for location in locations - {updated.input}:  # or its outputs would pass for orphans
            key = join(layout.OTHER_INPUTS, layout.digest(location))
            update(self._storage, self._runner, key, os.fsencode(location))
        if updated != recorded:
            self._storage.put(draft, layout.JOB, updated.encode(), replace=True)

    def _objection(self, recorded: Manifest, own: Manifest) -> UsageError | None:
        start = f"{self._storage.location} was made with"
        if change := recorded.shape_change(own):
            return UsageError(f"{start} {change}.\nA job's items and output names cannot change: use another folder.")
        if (change := recorded.model_change(own)) and not self._accept_change:
            return UsageError(f"{start} {change}.\nUse another output folder, or --accept-change to mix the two.")
        return None

    def _start_afresh(self, recorded: Manifest, own: Manifest, objection: UsageError) -> None:
        """Reset a job that has no output and no live runner, so that a typo can be corrected."""
        if any(beat.model != own.digest for beat in self._peers.wait_for_verdicts()):
            raise objection
        has_output, now = self._has_output(recorded), Manifest.read(self._storage)
        if now and not self._objection(now, own):  # a runner of this same command was quicker
            return
        if has_output:
            raise objection
        for folder, survey in OwnFolders(Selection.read(self._storage)).walk(Outputs(self._storage, self._runner)):
            for stem in survey.failures:
                self._storage.remove(layout.failure_record(join(folder, stem)))
        for key in (layout.COMPLETE, layout.SELECTION, layout.PIECE_FORMAT):
            self._storage.remove(key)
        for folder in (layout.UNFINISHED, layout.OTHER_INPUTS, layout.ROW_ERRORS, layout.SIZES):
            self._storage.remove_tree(folder)
        if recorded.shape_change(own):
            self._storage.remove_tree(layout.PLANS)

    def _still_says(self, recorded: Manifest) -> bool:
        return (Manifest.read(self._storage) or recorded).digest == recorded.digest
