"""The pool of `pool.py` for pieces, with the real piece tracker, checkpoints and resuming.

A piece's script is a list of wholes. Each is the natures of its parts, and any fault in cutting after those.
A part is `good`, `bad`, `crash`, `hang`, `sticky`, `leak` (kills a process that has worked before) or `offline`
(its download fails while the network is in doubt).
"""

import itertools
import json
from collections import defaultdict
from types import SimpleNamespace

from shardrun.errors import ItemError
from shardrun.inputs.split.splitter import Part, WholeFile
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.failures import Failure
from shardrun.job.sinks.checkpoint_file import decode_lines
from shardrun.job.sinks.checkpoint_writer import INTERVAL, CheckpointWriter
from shardrun.job.sinks.checkpoints import Checkpoints, Tally
from shardrun.job.sinks.piece_lines import PieceLines
from shardrun.job.sources.piece import Piece
from shardrun.runner.evidence import PROBES
from shardrun.runner.piece_tracker import PieceTracker
from shardrun.runner.ticket_queue import TicketQueue
from shardrun.worker.activity import Activity
from shardrun.worker.messages import (
    DeviceFault,
    Done,
    Failed,
    PartFailed,
    PartsDone,
    Position,
    Report,
    Resumed,
    Returned,
)
from shardrun.worker.work.resuming import parts_left
from tests.runner.pool import BATCH, Pool, ScriptedWorker, require

PLAN = "plan"


def key_of(line):
    return (line["whole"], line["part"]) if "part" in line else (line["whole"],)


class CuttingStopped(Exception):
    """Its arguments are the number of the whole, and whether it crashes or hangs."""


class PieceRun:
    """One ticket in one worker. It is also the source of its parts for `parts_left`."""

    can_seek, key_of = False, staticmethod(key_of)

    def __init__(self, pool, ticket, post):
        self.pool, self.ticket, self.post, self.item = pool, ticket, post, ticket.claim.item
        self.lines, self.errors, self.began, self.failed = PieceLines(is_bounded=True), [], 0.0, None
        saved = pool.checkpoints.read(self.item, PLAN)
        saved.add(ticket.unsaved)
        if ticket.canary:
            lines = pool.files.get(self.item) or saved.lines.values()
            passed = [] if self.item in pool.deleted else [key_of(line) for line in lines if "result" in line]
            self.parts = iter([(0, Part({"whole": whole, "part": part}, "good")) for whole, part in passed[:1]])
            return
        if saved.lines or saved.checkpoints:
            errors = tuple(line for line in saved.lines.values() if "error" in line)
            post(Resumed(ticket.id, Tally().plus(len(saved.lines) - len(errors), errors), saved.checkpoints, PLAN))
        self.parts = parts_left(saved, self.lines, self, lambda records: post(PartsDone(ticket.id, records, 0)))

    def read(self, start):
        for whole, (natures, end) in enumerate(self.pool.scripts[self.item]):
            if error := self.given_up(Position(whole=whole), (whole,)):
                yield Part({"whole": whole}, ItemError(error))
                continue
            yield from (Part({"whole": whole, "part": at}, nature) for at, nature in enumerate(natures))
            if end == "bad":
                yield Part({"whole": whole}, ItemError("It cannot be cut."))
            elif end:
                raise CuttingStopped(whole, end)

    def given_up(self, position, key):
        error = (self.ticket.fatal or {}).get(position)
        has_proof = (self.item, key) in self.pool.died_fresh
        require(not error or has_proof, f"fresh: {key} of {self.item} never died by itself in a fresh worker")
        return error

    def next_batch(self):
        """Return the next parts to predict. Those that cannot be loaded fail on the way."""
        batch = []
        for number, (line, nature) in self.parts:
            if error := self.given_up(Position(number), key_of(line)):
                self.fail(number, line, error)
            elif isinstance(nature, ItemError):
                self.fail(number, line, str(nature))
            else:
                is_new = self.ticket.canary or key_of(line) not in self.pool.saved[self.item]
                require(is_new, f"again: {key_of(line)} of {self.item} is saved, and runs again")
                batch.append((number, line, nature))
                if number < self.ticket.unbatched_below or len(batch) == BATCH:
                    break
        return batch

    def succeed(self, number, line):
        self.began, self.pool.has_worked = self.pool.clock(), True
        record = self.lines.add_result(number, line | {"result": 1}, None)
        if not self.ticket.canary:
            self.pool.proven += [error.record for error in self.errors if not error.doubts_network]
            self.post(PartsDone(self.ticket.id, record, 1))

    def fail(self, number, line, text, has_run=False, doubts_network=False):
        line = line | {"error": text}
        record = self.lines.add_error(number, line, None)
        self.post(
            error := PartFailed(
                self.ticket.id,
                record,
                {"item": self.item, "error": text, "key": key_of(line)},
                doubts_network=doubts_network,
            )
        )
        if self.ticket.errors_stand:
            self.pool.proven.append(record)
            return
        self.errors.append(error)
        if doubts_network or (has_run and not self.failed):
            failure = Failure(self.item, text, "predict")
            self.failed = Failed(self.ticket.id, failure, self.pool.clock(), doubts_network=doubts_network)

    def conclude(self):
        ticket, failed, pool = self.ticket, self.failed, self.pool
        if failed and (failed.doubts_network or not self.began):
            if failed.doubts_network:
                failed = failed._replace(at=pool.clock())
            elif len(self.errors) < PROBES:
                pool.too_few_to_tell.add(ticket.id)
            return failed._replace(parts=len(self.errors))
        if ticket.canary:
            return Done(ticket.id, self.began) if self.lines else Returned(ticket.id)
        pool.proven += [error.record for error in self.errors]
        pool.publish(self.item, [json.loads(line) for line in self.lines.encode(".jsonl", {}, {}).splitlines()])
        return Done(ticket.id, self.began, bad_rows=len(self.lines.errors))


class PieceWorker(ScriptedWorker):
    """It works on one piece at a time. One step loads a batch of parts, and the next predicts it."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.run, self.batch, self.activity, self.keys = None, [], [], []
        self.is_fresh, self.hangs, self.serials = True, False, itertools.count(1)

    def give(self, tickets):
        for ticket in tickets:  # the policy takes any published piece, even one of errors, to show that the job works
            is_tested = self.pool.has_worked or self.pool.done or ticket.id in self.pool.too_few_to_tell
            require(is_tested or not ticket.errors_stand, f"untested: nothing clears the machine of {ticket.claim}")
        super().give(tickets)

    def read(self):
        return self.activity

    def in_calls(self):
        return {self.run.ticket.id: self.batch[-1][0] if self.batch else -1} if self.activity else {}

    def exit(self, status):
        if not self.gone and self.is_fresh and not self.queued and len(self.keys) == 1:
            self.pool.died_fresh.add((self.run.item, self.keys[0]))
        super().exit(status)

    def _work(self, machine):
        if self.hangs:
            return
        if self.batch:
            self._predict(machine)
        elif self.in_call or self.queued:
            self._load()

    def _show(self, keys, stage, part=-1, whole=-1):
        self.keys, self.activity = keys, [Activity(next(self.serials), self.run.ticket.id, part, stage, whole)]

    def _load(self):
        if not self.in_call:
            self.in_call = [self.queued.pop(0)]
            self.run = PieceRun(self.pool, self.in_call[0], self.post)
        try:
            self.batch = self.run.next_batch()
        except CuttingStopped as stopped:
            whole, how = stopped.args
            self._show([(whole,)], "load", whole=whole)
            self.hangs = True
            if how == "crash":
                self.exit(-11)
            return
        if self.batch:
            self._show([key_of(line) for _, line, _ in self.batch], "predict", part=self.batch[0][0])
        else:
            self.post(Report([self.run.conclude()], BATCH))
            self.in_call = []

    def _predict(self, machine):
        run, natures = self.run, {nature for _, _, nature in self.batch}
        self.pool.runs.update(key_of(line) for _, line, _ in self.batch if not run.ticket.canary)
        if "crash" in natures or machine == "crashes" or ("leak" in natures and not self.is_fresh):
            self.exit(-11)
        elif "sticky" in natures:
            failure = Failure(run.item, "CUDA error: device-side assert", "predict")
            self.post(DeviceFault(failure, self.batch[0][0], self.in_calls()))
            self.exit(1)
        elif "hang" in natures:
            self.hangs = True
        else:
            for number, line, nature in self.batch:
                if machine == "raises" or nature in ("bad", "offline"):
                    run.fail(number, line, f"RuntimeError: {nature}", has_run=True, doubts_network=nature == "offline")
                else:
                    run.succeed(number, line)
                    self.is_fresh &= run.ticket.canary
            self.batch, self.activity, self.keys = [], [], []


class HeldFiles(dict):
    """As much of a storage as checkpoints need."""

    raw, read = SimpleNamespace(parallel=1), dict.get

    def map(self, call, each):
        return list(map(call, each))

    def put(self, draft, key, data):
        return self.setdefault(key, data) is data

    def remove_if_allowed(self, key):
        self.pop(key, None)


class WatchedTracker(PieceTracker):
    def __init__(self, pool):
        super().__init__(pool.writer)
        self.pool = pool

    def add(self, ticket, records, done, errors=()):
        self.pool.saved[ticket.claim.item].update(key_of(each.line) for each in decode_lines(records))
        super().add(ticket, records, done, errors)

    def add_errors(self, ticket, errors):
        for error in errors:
            is_proven = any(error.record is record for record in self.pool.proven)
            require(is_proven, f"early: {error.description} is saved, and the machine may be at fault")
        super().add_errors(ticket, errors)


class PiecePool(Pool):
    worker_class = PieceWorker

    def __init__(self, scripts, gpus=1, per_gpu=1, done_before=(), *more, **settings):
        self.scripts, self.saved = scripts, defaultdict(set)
        self.files = {item: [{"whole": 0, "part": 0, "result": 1}] for item in done_before}
        self.proven, self.died_fresh, self.too_few_to_tell, self.has_worked = [], set(), set(), False
        self.stored, self.now = HeldFiles(), 0.0
        self.checkpoints = Checkpoints(self.stored, "me")
        self.writer = CheckpointWriter(self.stored, self.checkpoints, self.files.__contains__, lambda: self.now)
        super().__init__(scripts, gpus, per_gpu, done_before, *more, **settings)

    def _make_queue(self):
        return TicketQueue(lambda item: Piece(item, WholeFile(item), plan=PLAN), WatchedTracker(self))

    def write_checkpoints(self):
        self.now += INTERVAL
        self.writer.tend()

    def publish(self, item, lines):
        require(item not in self.files, f"canary: {item} is published again")
        for whole, (natures, end) in enumerate(self.scripts[item]):
            keys = [key_of(line) for line in lines if line["whole"] == whole]
            is_complete = not end and keys == [(whole, part) for part in range(len(natures))]
            require(is_complete or (whole,) in keys, f"lost: {item} lacks parts of whole {whole}, and has no error")
        self.files[item] = lines
        self.outputs.append(item)

    def published(self, claims):
        super().published(claims)
        for claim in claims:
            uncounted = set(map(key_of, self.files[claim.item])) - self.saved[claim.item]
            require(not uncounted, f"counted: the runner was never told of {uncounted} in {claim.item}")

    def _hold(self, item):
        super()._hold(item)
        return Claim(item, item)

    def _settle(self, claim):
        super()._settle(claim)
        self.writer.close(claim.output)
