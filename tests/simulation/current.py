"""Seeded schedules in which IN changes, between runs and during them."""

import itertools
import random
import re
from collections import Counter
from functools import partial

from shardrun.config.settings import Settings
from shardrun.job.content import file_check, records
from shardrun.job.content.seeding import Seeding
from shardrun.job.kind import shape_of
from shardrun.job.protocol import layout
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.sinks.file import FileSink
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources import listings
from shardrun.job.sources.planner import PiecePlanner
from shardrun.models.spec import ModelSpec
from tests.simulation import stand_ins
from tests.simulation.checking_runner import CHECKING, JUDGING, MOMENTS, RESTORING, SETTING_ASIDE, CheckingRunner
from tests.simulation.current_referee import SUFFIX, CurrentReferee, TableReferee
from tests.simulation.inputs import Files, Mount, Table
from tests.simulation.memory import Server, Weather
from tests.simulation.runners import STOPPED, TIMEOUT, Protocol
from tests.simulation.world import Broken, Process, World


class _Watched(Server):
    def set(self, key, file):
        super().set(key, file)
        if self.referee.is_output(key):
            self.referee.look()

    def remove(self, key, by):
        super().remove(key, by)
        if self.referee.is_output(key):
            self.referee.look()


class FileSchedule:
    """Runs come in waves. IN changes before each wave and during it, and a frozen runner may outlast its wave."""

    settings, inputs_type, referee_type = Settings(), Files, CurrentReferee
    filters = ((), (), (), ("0.*", "1.*"))
    steps = (400, 130, 6, 44, 12, 18)
    """About how many steps a runner spends in each of the `MOMENTS`."""
    is_crowded = False

    def __init__(self, seed):
        self.chance, self.runners, self.seen, self.computed = random.Random(seed), {}, Counter(), 0
        self.world, pick = World(self.chance), self.chance.choice
        self.weather = Weather(pick((0, 0, 0.05)), pick((0, 0, 0.005)), 0, pick((0, 0.8)), pick((0, 30)), pick((1, 4)))
        self.skew = pick((0, 0, 7200))
        self.model = ModelSpec(pick(("hf", "file")), "simulated")
        shape, facts = shape_of(self.settings, SUFFIX, None), {"model": {"text": "simulated"}}
        self.manifest = Manifest(shape, facts, include=["*.txt"], input=Mount.location)
        self._results = pick(("unique", "unique", "repeatable", "labels"))
        self.inputs = self.inputs_type(self.world, self.chance)
        self.referee = self.referee_type(self.inputs, self._answer)
        self.server = self.referee.out = _Watched(self.referee)
        self._names = (f"r{at}" for at in itertools.count())

    def _answer(self, name, text):
        """Labels are few, so that a result's digest does not tell what it was made from."""
        if self._results == "labels":
            return f"label{int(text[1:3]) % 3}"
        return text if self.model.is_built_in else f"{name}:{text}"

    def predict(self, name, text):
        self.computed += 1
        return f"{self._answer(name, text)} {self.computed if self._results == 'unique' else 0}"

    def play(self, fates=None, moments=None, changes=None):
        """Raise `Broken` unless outputs end up current, at no needless cost, and with no result lost."""
        chance, pick = self.chance, self.chance.choice
        fates = fates or pick((["kill"], ["freeze"], ["freeze"], ["kill", "freeze", "stop", "outage"]))
        moments = moments or pick((MOMENTS, chance.sample(MOMENTS, 2)))
        self._changes = changes or pick((self.inputs.changes, chance.sample(self.inputs.changes, 2), ("edit", "undo")))
        with stand_ins.installed(self.world, chance, Protocol()) as patch:
            self._adapt(patch)
            start = 1.0
            for wave in range(chance.randint(2, 4)):
                for _ in range(chance.randint(1, 2) if wave else 0):
                    self._change_in(start - chance.random())
                for _ in range(pick((0, 0, 1, 2))):
                    self._change_in(start + chance.uniform(0, TIMEOUT))
                for _ in range(chance.randint(1, 2)):
                    runner = self._runner(pick([*fates, *fates, None]), pick(moments), pick(self.filters))
                    runner.start(start + chance.uniform(0, pick((0.5, TIMEOUT))))
                start += pick((1, 2, 3)) * TIMEOUT
            self._wait()
            self._check_endings()
            self._check_end()
        return self

    def play_round_trip(self, fate, moment, change="edit"):
        """A finished job's IN is changed, the next run meets its fate, and the change is undone."""
        self._changes = ()
        with stand_ins.installed(self.world, self.chance, Protocol()) as patch:
            self._adapt(patch)
            self._run_alone()
            self._change(change)
            self._runner(fate, moment).start(1.0)
            self._wait()
            self._check_endings()
            self._change("switch_folder" if change == "switch_folder" else "undo")
            self._run_alone()
            self.referee.require_kept()
        return self

    def froze(self, seconds):
        """Often IN changes meanwhile, and another run starts, which may still be at work when this one wakes."""
        chance = self.chance
        if not self._changes:
            self._runner().start()
            return
        for _ in range(chance.randrange(3)):
            self._change_in(chance.uniform(0, chance.choice((0.1, seconds))))
        if chance.random() < 0.5:
            self._runner().start(chance.choice((0.1, max(0.1, seconds - chance.uniform(1, 2) * TIMEOUT))))

    def _runner(self, *arguments, **named):
        return CheckingRunner(self, next(self._names), *arguments, **named)

    def _adapt(self, patch):
        """Tell each runner what it is doing, and make a few files go the ways of thousands."""
        for owner, method, moment in self._moments():
            patch.setattr(owner, method, self._announced(getattr(owner, method), moment))
        patch.setattr(listings, "open_root", lambda _: self.world.process.runner.root)
        patch.setattr(file_check, "FEW_FILES", self.chance.choice((0, 2000, 2000)))
        patch.setattr(records, "_MOST_SMALL", self.chance.choice((2, 64)))

    def _moments(self):
        return [
            (file_check.FileCheck, "_mend", CHECKING),
            (file_check.FileCheck, "_age", JUDGING),
            (file_check.FileCheck, "_put_away", SETTING_ASIDE),
            (FileSink, "restore", RESTORING),
        ]

    def _announced(self, method, moment):
        def call(*arguments, **named):
            with self.world.process.runner.doing(moment):
                return method(*arguments, **named)

        return call

    def _change_in(self, seconds):
        self.world.spawn(Process(), partial(self._change, self.chance.choice(self._changes)), seconds)

    def _change(self, how):
        self.inputs.change(how)
        self.referee.edited()

    def _check_endings(self):
        for runner in self.runners.values():
            self.seen[runner.code] += 1
            # A draft is cleared once its output exists. If that then goes aside, the draft's runner has to stop.
            has_lost_a_draft = runner.name in self.referee.disturbed and "no such draft" in str(runner.error)
            if runner.error and not (runner.fate == "outage" or has_lost_a_draft or self._is_excused(runner)):
                raise Broken(f"finished: {runner.name} ended with: {runner.error}")

    def _is_excused(self, runner):
        """A runner that ended without recording an output leaves a question that only the user can answer."""
        may_be_unrecorded = any(each.code == STOPPED or each.error for each in self.runners.values() if each.fate)
        return "nothing records" in str(runner.error) and may_be_unrecorded

    def _check_end(self):
        self.weather = Weather(parallel=self.weather.parallel)
        self._run_alone()
        if computed := self._run_alone():
            raise Broken(f"once: with nothing changed, a run computed {computed}")
        self._change("edit")
        if (computed := self._run_alone()) > 1:
            raise Broken(f"once: after one edit, a run computed {computed}")
        self._change("undo")
        if computed := self._run_alone():
            raise Broken(f"once: after an edit was undone, a run computed {computed}")
        self.referee.require_kept()

    def _wait(self):
        self.world.run(limit=self.world.now + 100 * TIMEOUT)
        self.world.now += 1.0

    def _run_alone(self, recompute=False):
        """Return how many results it computed."""
        before, runner = self.computed, self._runner(recompute=recompute)
        runner.start(1.0)
        self._wait()
        if runner.error and not recompute and self._is_excused(runner):
            self.seen["refused"] += 1
            return self._run_alone(recompute=True)
        if runner.code != 0:
            failures = {key: file.data for key, file in self.server.files().items() if layout.MARKER.search(key)}
            raise Broken(f"finished: an undisturbed run exited with {runner.code}: {runner.error or failures}")
        self.referee.require_fresh()
        return self.computed - before


class TableSchedule(FileSchedule):
    settings, inputs_type, referee_type, filters = Settings(split=2), Table, TableReferee, ((),)
    steps = (400, 240, 30, 30, 34, 38)

    def _is_excused(self, runner):
        """A run stops if its table changes while it is in use."""
        says_so = re.search("while in use|while it was being read|Another run has planned", str(runner.error))
        return says_so and runner.name in self.referee.disturbed

    def _moments(self):
        return [
            (PiecePlanner, "_mend", CHECKING),
            (PiecePlanner, "_revise", JUDGING),
            (PieceOutputs, "set_aside", SETTING_ASIDE),
            (Seeding, "_give", RESTORING),
        ]
