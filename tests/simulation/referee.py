"""The promises, checked against what truly happened on the server, and never against what a runner believes."""

import math
from collections import defaultdict

from shardrun.job.protocol import layout
from shardrun.storage import join, split
from tests.simulation.world import Broken

RETRY = "retry"


def result_of(output, runner):
    return f"{output} by {runner}, to its end.".encode()


def marked_output(key):
    """The output that a placeholder or failure record belongs to."""
    folder, name = split(key)
    return (
        not folder.startswith(layout.HOME)
        and (marker := layout.MARKER.fullmatch(name))
        and join(folder, marker["stem"])
    )


class Referee:
    def __init__(self, world, outputs, timeout):
        self.outputs = outputs
        self.selections = {}
        self.published = {}
        self.failed = set()
        self.computed = defaultdict(list)
        self.takeovers = 0
        self._world, self._timeout = world, timeout
        self._by_digest = {layout.digest(output): output for output in outputs}
        self._tenures = {}
        self._beats = defaultdict(list)
        self._deaths = {}
        self._stalls = defaultdict(list)
        self._has_manifest = False
        self._begun, self._failed_now, self._unsettled = set(), set(), set()

    def died(self, runner):
        self._deaths[runner] = self._world.now

    def stalled(self, runner):
        """It was frozen, or a write of its heartbeat was lost. Nothing else excuses a silence."""
        self._stalls[runner].append(self._world.now)

    def interrupted(self, output, runner):
        """A stop came before the output or the failure record, so that one attempt does not count."""
        if runner in self.computed[output]:
            self.computed[output].remove(runner)

    def named(self, key, file, replaced):
        if key in self.outputs:
            if replaced:
                raise Broken(f"kept: {file.maker} replaced {key}")
            if file.data != result_of(key, file.maker):
                raise Broken(f"whole: {key} holds {file.data!r}")
            self.published[key] = (file.maker, self._world.now)
            self._unsettled.discard(key)
        elif key.startswith(layout.RUNNERS):
            self._beats[file.maker].append(self._world.now)
        elif key == layout.JOB:
            if not self._beats[file.maker]:
                raise Broken(f"order: {file.maker} published the manifest before its first heartbeat")
            self._has_manifest = True
        elif key == layout.COMPLETE:
            self.exited(file.maker, 1)
        elif key.endswith(".failed"):
            self.failed.add(output := marked_output(key))
            self._failed_now.add(output)
            self._unsettled.discard(output)
        elif output := marked_output(key):
            if not (self._beats[file.maker] and self._has_manifest):
                raise Broken(f"order: {file.maker} made {key} before its first heartbeat, or before the manifest")
            self._tenures[file] = [output, math.inf]
            self._begun |= self.selections[file.maker]
            self.takeovers += not key.endswith(".claim")

    def removed(self, key, file, by):
        if key in self.outputs:
            raise Broken(f"kept: {by} removed {key}")
        if file in self._tenures:
            self._tenures[file][1] = self._world.now
        output = self._belongs_to(key)
        if key.endswith(".failed") and output:
            self._failed_now.discard(output)
        if by == RETRY and output and key.endswith(".failed"):
            self.interrupted(output, file.maker)
        elif by == RETRY and file.maker in self._deaths:
            pass
        elif output and by != file.maker and output not in self.published:
            raise Broken(f"kept: {by} removed {file.maker}'s {key} while the item had no output")

    def exited(self, runner, code):
        unsettled = self.selections[runner] - self.published.keys() - (self.failed if code else set())
        if unsettled:
            raise Broken(f"finished: {runner} exited with {code} before {sorted(unsettled)}")

    def question_asked(self):
        self._unsettled = self._begun - self.published.keys() - self._failed_now

    def answered_complete(self):
        """Each item of each run that had claimed any must have been settled at some moment since the question."""
        if self._unsettled:
            raise Broken(f"complete: said so without {sorted(self._unsettled)}")

    def check_once(self):
        """Only an item that a runner held as it died, or stalled past the timeout, is computed again."""
        for output, runners in self.computed.items():
            tenures = [(file, until) for file, (held, until) in self._tenures.items() if held == output]
            if len(runners) > 1 and not any(self._lapsed(file.maker, file.made, until) for file, until in tenures):
                raise Broken(f"once: {output} was computed by {runners}")

    def leftovers(self, server):
        """Placeholders, failure records and drafts of items that have outputs."""
        return {key: file for key, file in server.files().items() if self._belongs_to(key) in self.published}

    def came_too_late(self, key, file, finishers):
        """Whether it became rubbish when everyone else may have looked for the last time, and its maker left early."""
        output = self._belongs_to(key)
        publisher, when = self.published[output]
        outranked_a_failure = output in self.failed and publisher not in finishers
        return (file.made > when and file.maker not in finishers) or outranked_a_failure

    def _belongs_to(self, key):
        if key.startswith(layout.DRAFTS):
            return self._by_digest.get(split(key)[1].partition("-")[0])
        return marked_output(key)

    def _lapsed(self, runner, start, end):
        if runner in self._deaths and self._deaths[runner] <= end:
            return True
        beats = self._beats[runner]
        gaps = zip(beats, [*beats[1:], math.inf], strict=True)
        return any(
            max(last + self._timeout, start) <= min(following, end)
            and any(last <= when <= following for when in self._stalls[runner])
            for last, following in gaps
        )
