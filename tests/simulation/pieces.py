"""A schedule whose items are pieces. The checkpoints, their writer, the notes and `retry` are real."""

import contextlib
import json
from functools import partial
from typing import NamedTuple

from shardrun.errors import StorageError, UsageError
from shardrun.formats.piece_file import write_piece
from shardrun.inputs.globs import Globs
from shardrun.job.ops.reset import Reset
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.sinks import checkpoint_writer
from shardrun.job.sinks.checkpoint_file import decode_lines, encode_line
from shardrun.job.sinks.checkpoints import Tally
from shardrun.job.sinks.outputs import PieceOutputs
from shardrun.job.sources.plans import Planned, pack_name
from shardrun.runner.events import ThreadFailed
from shardrun.storage import split
from tests.simulation import stand_ins
from tests.simulation.memory import Client, File, Patient, Server, Weather
from tests.simulation.referee import RETRY, Referee
from tests.simulation.runners import TIMEOUT, Outcome, Protocol, Runner, Schedule
from tests.simulation.world import Broken, Process

ROWS, PLAN = 6, "plan"
MANIFEST = Manifest({"pack": ROWS, "placeholder": "hidden", "folders": None}, {"model": {"text": "simulated"}})


def line_of(output, row, is_bad=False):
    return {"item": f"{output}-{row}"} | ({"error": "bad"} if is_bad else {"result": f"{output} {row}"})


def piece_of(key):
    return (found := layout.CHECKPOINT.fullmatch(key)) and found["stem"]


def results_in(checkpoint):
    return {saved.part for saved in decode_lines(checkpoint.partition(b"\n")[2]) if "result" in (saved.line or ())}


class PieceReferee(Referee):
    """To the promises for items it adds `saved`: a row that is in a checkpoint is not computed again, or lost."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.checkpoints, self.pieces, self.unsaved = {}, {}, {}
        self.good_before_retry = None
        self._saved_when_claimed = {}

    def saved(self, output):
        return {
            row for key, file in self.checkpoints.items() if piece_of(key) == output for row in results_in(file.data)
        }

    def named(self, key, file, replaced):
        if (output := key.removesuffix(".jsonl")) in self.outputs:
            lines = list(map(json.loads, file.data.splitlines()))
            if replaced:
                raise Broken(f"kept: {file.maker} replaced {key}")
            if len(lines) != ROWS or any(each != line_of(output, at, "error" in each) for at, each in enumerate(lines)):
                raise Broken(f"whole: {key} holds {lines}")
            self.pieces[output], self.published[output] = lines, (file.maker, self._world.now)
            self._unsettled.discard(output)
        elif piece_of(key):
            if replaced and file.maker != RETRY:
                raise Broken(f"saved: {file.maker} replaced {key}")
            self.checkpoints[key] = file
        else:
            super().named(key, file, replaced)
            if file in self._tenures:
                output = self._tenures[file][0]
                self._saved_when_claimed[file.maker, output] = self.saved(output)

    def removed(self, key, file, by):
        if (output := key.removesuffix(".jsonl")) in self.outputs:
            good = {at for at, line in enumerate(self.pieces.pop(output)) if "result" in line}
            if by != RETRY or good - self.saved(output):
                raise Broken(f"saved: {by} removed {key}, whose results are in no checkpoint")
        elif output := piece_of(key):
            del self.checkpoints[key]
            if output not in self.pieces:
                raise Broken(f"saved: {by} removed {key} while the piece had no output")
        else:
            super().removed(key, file, by)

    def computing(self, runner, output, row):
        if output not in self.pieces and row in self._saved_when_claimed[runner, output]:
            raise Broken(f"saved: {runner} computes row {row} of {output}, which was in a checkpoint")
        if (output, row) in (self.good_before_retry or ()):
            raise Broken(f"saved: row {row} of {output} is computed again after retry")

    def require_saved(self, runner, older_than):
        for (holder, output, row), since in self.unsaved.items():
            is_lost = output not in self.published and row not in self.saved(output)
            if holder == runner and is_lost and self._world.now - since >= older_than:
                raise Broken(f"saved: {runner} has lost row {row} of {output}, {self._world.now - since:.1f} s old")

    def came_too_late(self, key, file, finishers):
        return super().came_too_late(key, file, finishers) or (piece_of(key) and file.maker not in finishers)

    def _belongs_to(self, key):
        return piece_of(key) or super()._belongs_to(key)


class Finished(NamedTuple):
    claim: Claim
    row: int
    line: dict


class Began(NamedTuple):
    claim: Claim
    checkpoints: int


class PieceRunner(Runner):
    """Its workers do as `PieceWork` does, and it does as `PieceTracker` does."""

    def _work(self):
        self._tending = stand_ins.start_thread(self._world, "", self._tend, lambda e: self._events.put(ThreadFailed(e)))
        return super()._work()

    def _tend(self):
        while not self._finishing:
            self._world.sleep(0.1)
            self._outputs.writer.tend()
            if self.fate is None and self._schedule.is_calm:
                self._check(self._referee.require_saved, self.name, checkpoint_writer.INTERVAL + 1)

    def _check(self, call, *arguments):
        try:
            call(*arguments)
        except Broken as error:
            self._world.abort(error)

    def _release(self):
        self._tending.join()
        with contextlib.suppress(StorageError):
            self._outputs.writer.remove_void()
        super()._release()
        if not (self._client.cut_off or self._schedule.weather.errors):
            self._check(self._referee.require_saved, self.name, 0)

    def _handle(self, event):
        writer = self._outputs.writer
        match event:
            case Began(claim, checkpoints):
                writer.resume(claim.output, PLAN, Tally(), checkpoints)
            case Finished(claim, row, line):
                writer.add(claim.output, PLAN, encode_line(row, line)[0], 1)
                if "result" in line:
                    self._referee.unsaved[self.name, claim.output, row] = self._world.now
            case Outcome(claim, _):
                writer.published(claim.output)
        super()._handle(event)

    def _compute(self, claim):
        luck, output = self._chance.random, claim.output
        self._referee.computed[output].append(self.name)
        try:
            saved = self._outputs.checkpoints.read(output, PLAN)
            self._schedule.seen["resumed"] += bool(saved.lines)
            self._events.put(Began(claim, saved.checkpoints))
            for row in sorted(set(range(ROWS)) - saved.lines.keys()):
                self._check(self._referee.computing, self.name, output, row)
                self._world.sleep(luck() * self._schedule.row_time)
                saved.lines[row] = line_of(output, row, luck() < self._schedule.bad_rows)
                self._events.put(Finished(claim, row, saved.lines[row]))
            lines = [saved.lines[row] for row in range(ROWS)]
            data = write_piece(lines, self._outputs.agree_on_format(".jsonl"))
            self._outputs.publish_piece(claim, data, [line for line in lines if "error" in line], dict)
        except StorageError as error:
            self._events.put(ThreadFailed(error))
        else:
            self._events.put(Outcome(claim, None))


class PieceSchedule(Schedule):
    manifest, naming, runner = MANIFEST, layout.Naming(""), PieceRunner

    def __init__(self, seed, **classes):
        super().__init__(seed, Protocol(**{"outputs": PieceOutputs} | classes))
        pick = self.chance.choice
        self.row_time, self.bad_rows, self.filters, self.retries = pick((0.5, 6, 6)), pick((0, 0.2)), [()], 0
        self.inputs = {"": [pack_name(at) for at in range(self.chance.randint(1, 3))]}
        self.is_calm = not (self.weather.slow or self.weather.errors)
        self.referee = PieceReferee(self.world, set(self.inputs[""]), TIMEOUT)
        self.server = Server(self.referee)
        packs = [
            Planned(name, names="\0".join(f"{name}-{at}" for at in range(ROWS)), id=PLAN) for name in self.inputs[""]
        ]
        plan = "".join(json.dumps(pack.to_record()) + "\n" for pack in packs)
        self.server.set(f"{layout.PLANS}/00000", File(plan.encode(), "planner", 0.0))

    def play(self, fates=None):
        weather = self.weather
        super().play(fates)
        self.weather = weather
        with stand_ins.installed(self.world, self.chance, self.protocol):
            self._check_notes()
            if any("error" in line for lines in self.referee.pieces.values() for line in lines):
                self._play_retry()
        return self

    def _play_retry(self):
        """`retry` is killed at some step while a run starts beside it. After another of each, every row is good."""
        referee, self.bad_rows = self.referee, 0
        lines = ((output, row, line) for output, some in referee.pieces.items() for row, line in enumerate(some))
        referee.good_before_retry = {(output, row) for output, row, line in lines if "result" in line}
        for name, steps in (("beside", self.chance.randint(10, 150)), ("last", -1)):
            self.world.spawn(process := Process(3), partial(self._retry_for, process, steps))
            if name == "last":
                self.world.run(limit=self.world.now + 100 * TIMEOUT)
            PieceRunner(self, name).start(self.chance.uniform(0, 3))
            self.world.run(limit=self.world.now + 100 * TIMEOUT)
            self.weather = Weather()
        if any(referee.pieces.get(output) != [line_of(output, at) for at in range(ROWS)] for output in referee.outputs):
            raise Broken(f"finished: after retry there are {referee.pieces}")
        if left := referee.leftovers(self.server):
            raise Broken(f"tidy: {left}")

    def _retry_for(self, process, steps):
        def step():
            nonlocal steps
            steps -= 1
            process.dead |= steps == 0
            self.seen["retry killed"] += steps == 0

        storage = Patient(Client(self.world, self.server, RETRY, self.weather, self.chance, step), self.world)
        with contextlib.suppress(StorageError, UsageError):  # the run beside it may be first
            self.seen["retry"] += bool(Reset(storage).retry(Globs(())).rows)

    def _check_notes(self):
        """Unless a runner was lost as it published, the notes say what the pieces hold."""
        if any(runner.code not in (0, 1) for runner in self.runners.values()):
            return
        files = {key: file for key, file in self.server.files().items() if split(key)[0] == layout.ROW_ERRORS}
        sizes = {output: len(self.server.get(f"{output}.jsonl").data) for output in self.referee.pieces}
        notes = [note for file in files.values() if (note := json.loads(file.data))["size"] == sizes[note["output"]]]
        noted = {line["item"] for note in notes for line in note["lines"]}
        if noted != {line["item"] for lines in self.referee.pieces.values() for line in lines if "error" in line}:
            raise Broken(f"notes: they name {noted}")
