"""The promise that outputs are current, and that no result is lost, checked against the true IN and OUT."""

import json

from shardrun.job.protocol import layout
from shardrun.storage import split
from tests.simulation.inputs import TABLE
from tests.simulation.world import Broken

SUFFIX = ".txt"


class CurrentReferee:
    """A result is an answer, which depends on what the model was given, and then a word that may make it unique.

    A frozen runner may publish an old result at any time, even between another's last check and its exit. So a run
    that exits with 0 promises only that each of its outputs was current at some moment since the run began: it was in
    place, and made from a content that its input has had since then. The next run must mend what came later.
    """

    def __init__(self, inputs, answer):
        self.out = None
        self._inputs, self._answer = inputs, answer
        self._versions, self._current = {}, {}
        """For each run at work: all that IN has held since it began, and the inputs whose outputs have been current."""
        self._published = []
        self.disturbed = set()
        """The runs during which IN has changed."""

    def began(self, runner):
        self._versions[runner], self._current[runner] = [self._inputs.contents()], set()
        self.look()

    def edited(self):
        self.disturbed.update(self._versions)
        for versions in self._versions.values():
            versions.append(self._inputs.contents())
        self.look()

    def look(self):
        """Call this after every change."""
        for runner, versions in self._versions.items():
            current = self._current[runner]
            for name in {name for version in versions for name in version} - current:
                # The output of an input that is away may be all that is left of it, so it stays as it is.
                if any(name not in version or self.is_made_from(name, version[name]) for version in versions):
                    current.add(name)

    def exited(self, runner, selected):
        if stale := sorted(set(selected) - self._current[runner]):
            raise Broken(f"current: {runner} exited with 0, and {stale} never were: {self._describe()}")

    def died(self, runner):
        """No fate excuses an old or a lost result."""

    stalled = died

    def require_fresh(self):
        if stale := [name for name, text in self._inputs.contents().items() if not self.is_made_from(name, text)]:
            raise Broken(f"current: after an undisturbed run, {stale} are not: {self._describe()}")

    def require_kept(self):
        kept = {file for key, file in self.out.files().items() if self.is_output(key) or key.startswith(layout.ASIDE)}
        if lost := [file.data for file in self._published if file not in kept]:
            raise Broken(f"kept: {lost} are neither in place nor aside")

    def named(self, key, file, replaced):
        if self.is_output(key):
            if replaced:
                raise Broken(f"kept: {file.maker} replaced {key}")
            self._published.append(file)

    def removed(self, key, file, by):
        if self.is_output(key) or key.startswith(layout.ASIDE):
            self.require_kept()

    def is_output(self, key):
        return not key.startswith(layout.HOME) and split(key)[1][0] != "."

    def is_made_from(self, name, text):
        file = self.out.get(name + SUFFIX)
        return bool(file) and file.data.decode().split()[0] == self._answer(name, text)

    def _describe(self):
        outputs = {key: file.data for key, file in self.out.files().items() if self.is_output(key)}
        return f"IN holds {self._inputs.contents()}, and OUT {outputs}"


class TableReferee(CurrentReferee):
    """A table is current if the pieces in its folder hold a line for each row, in order, and no other."""

    def is_made_from(self, name, text):
        answers = [(row, self._answer("", cell)) for row, cell in enumerate(text.split()[1:])]
        pieces = [file for key, file in sorted(self.out.under(TABLE).items()) if self.is_output(key)]
        lines = (json.loads(line) for piece in pieces for line in piece.data.splitlines())
        return answers == [(line["row"], line["result"].split()[0]) for line in lines]
