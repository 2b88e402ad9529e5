"""Check this run against the job's manifest, or write the manifest."""

import os
import shlex
import time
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
        recompute: bool = False,
    ) -> None:
        """`has_output` says whether OUT holds any result of a job with that manifest."""
        self._has_output = has_output
        self._storage = storage
        self._peers = peers
        self._runner = runner
        self._accept_change = accept_change
        self._recompute = recompute

    def agrees(self, recorded: Manifest, own: Manifest) -> bool:
        """Compare before the model loads, and write nothing. Raise if this run could never join."""
        objection = self._objection(recorded, own)
        # A quicker runner of this same command may have replaced the manifest, and made those outputs.
        if objection and self._has_output(recorded) and self._still_says(recorded):
            raise objection
        return not (recorded.shape_change(own) or recorded.differences(own))

    def ends_a_mix(self, recorded: Manifest) -> bool:
        return self._recompute and recorded.is_mixed

    def join(self, own: Manifest, beat: Callable[[], None]) -> Manifest:
        """Make `own` the job's model and return the manifest, or raise.

        Write a heartbeat first, so that of two rivals one sees the other. `beat` writes another.
        """
        draft = layout.draft(self._runner, layout.JOB)
        # Try to publish before reading: NFS may have cached "no such file" from the read at the start.
        if self._storage.put(draft, layout.JOB, own.encode()):
            return own
        recorded, has_output = Manifest.read(self._storage) or own, True
        if self._displaces(recorded, own):
            has_output = self._make_way(recorded, own)
            recorded = Manifest.read(self._storage) or own  # a runner of this same command may have been quicker
        if not self._displaces(recorded, own):
            updated = recorded.completed_by(own)
            if differences := recorded.differences(own):
                log.warning("Mixing results, as asked: this job was made with %s.", "; ".join(differences))
                updated = recorded.followed_by(own, self._now(beat), keep=True, keep_earlier=True)
        elif has_output and (objection := self._objection(recorded, own)):
            raise objection
        elif has_output or (recorded.earlier and not recorded.shape_change(own)):
            updated = recorded.followed_by(own, self._now(beat), False, keep_earlier=has_output and not self._recompute)
        else:
            updated = replace(own, epoch=recorded.epoch, recomputed_at=recorded.recomputed_at)
        locations = {recorded.input, own.input} if has_output else {own.input}
        for location in locations - {updated.input}:  # or its outputs would pass for orphans
            key = join(layout.OTHER_INPUTS, layout.digest(location))
            update(self._storage, self._runner, key, os.fsencode(location))
        if updated != recorded:
            self._storage.put(draft, layout.JOB, updated.encode(), replace=True)
        return updated

    def _displaces(self, recorded: Manifest, own: Manifest) -> bool:
        """Whether this run could join only by rejecting what the job has made."""
        changes_model = recorded.differences(own) and not self._accept_change
        return bool(changes_model or recorded.shape_change(own) or self.ends_a_mix(recorded))

    def _objection(self, recorded: Manifest, own: Manifest) -> UsageError | None:
        start = f"{self._storage.location} was made with"
        if change := recorded.shape_change(own):
            reuse = "" if recorded.cannot_give_to(own) else f", with --reuse {shlex.quote(self._storage.location)}"
            advice = f"A job's items and output names cannot change: use another folder{reuse}."
            return UsageError(f"{start} {change}.\n{advice}")
        differences = recorded.differences(own)
        if not differences or self._accept_change or self._recompute or recorded.is_raised_by(own):
            return None
        listed = ".\nIt was also made with ".join(differences)
        folders = (fact for label, fact in own.model.items() if "kind" in fact and fact != recorded.model.get(label))
        written = "".join(f"\nIf your code writes into {fact['text']}, begin with it empty." for fact in folders)
        return UsageError(
            f"{start} {listed}.\nAdd --recompute to set its results aside and make them again, "
            f"or --accept-change to keep them and mix the two. Or use another output folder.{written}"
        )

    def _make_way(self, recorded: Manifest, own: Manifest) -> bool:
        """Drop the former model's failures, and return whether the job has results.

        A job that has none is reset, so that a typo can be corrected. No runner of another model may be alive.
        """
        joined = own if recorded.shape_change(own) else recorded.followed_by(own, 0.0, True, True)
        ours = (own.digest, joined.digest)
        if rival := next((beat for beat in self._peers.wait_for_verdicts() if beat.model not in ours), None):
            raise self._objection(recorded, own) or UsageError(
                f"A runner of another model is at work in {self._storage.location}: process {rival.pid} on "
                f"{rival.host}.\nStop it or let it finish, and then run this command again."
            )
        has_output, now = self._has_output(recorded), Manifest.read(self._storage)
        if now and not self._displaces(now, own):
            return True
        if has_output and (objection := self._objection(recorded, own)):
            raise objection
        for folder, survey in OwnFolders(Selection.read(self._storage)).walk(Outputs(self._storage, self._runner)):
            for stem in survey.failures:
                self._storage.remove(layout.failure_record(join(folder, stem)))
        self._storage.remove(layout.COMPLETE)
        if not has_output:
            for key in (layout.SELECTION, layout.PIECE_FORMAT):
                self._storage.remove(key)
            for folder in (layout.UNFINISHED, layout.OTHER_INPUTS, layout.ROW_ERRORS, layout.SIZES):
                self._storage.remove_tree(folder)
        if recorded.shape_change(own):
            self._storage.remove_tree(layout.PLANS)
        return has_output

    def _now(self, beat: Callable[[], None]) -> float:
        """Return the time on OUT's own clock: that of a new heartbeat."""
        beat()
        info = self._storage.info(layout.heartbeat(self._runner))
        return info.modified if info else time.time()

    def _still_says(self, recorded: Manifest) -> bool:
        return (Manifest.read(self._storage) or recorded).digest == recorded.digest
