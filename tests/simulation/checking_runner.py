"""A runner whose checks, records, planner and work are real. The event loop, the scan and the model are stand-ins."""

import contextlib
import math
import queue
from collections import Counter
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

from shardrun.errors import ItemError, ShardrunError
from shardrun.inputs.globs import Globs
from shardrun.inputs.root import InputRoot
from shardrun.inputs.scan import Group
from shardrun.job.kind import Job
from shardrun.job.protocol.completion import Completion
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.selection import Filter
from shardrun.job.protocol.session import Session
from shardrun.job.sources.source import RunContext
from shardrun.models.traits import ModelTraits
from shardrun.runner import runner as real_runner
from shardrun.runner.claimer import Claimer
from shardrun.runner.discovery import ScanEvent
from shardrun.runner.events import Checked, ClaimerUpdate, JobState, ThreadFailed
from shardrun.runner.piece_tracker import PieceTracker
from shardrun.runner.recorder import Recorder
from shardrun.runner.ticket_queue import TicketQueue
from shardrun.storage import join
from shardrun.worker.messages import Done, Failed, PartsDone, Resumed, Returned, Ticket, WorkerConfig
from shardrun.worker.work.base import Context
from shardrun.worker.work.cutting import Cutting
from shardrun.worker.work.file import FileWork
from shardrun.worker.work.piece import PieceWork
from tests.simulation import stand_ins
from tests.simulation.current_referee import SUFFIX
from tests.simulation.inputs import Mount
from tests.simulation.memory import CLOCK
from tests.simulation.runners import GRACE, STOPPED, TIMEOUT, Mortal

ANYWHERE, CHECKING, JUDGING, SETTING_ASIDE, RESTORING, PUBLISHING = MOMENTS = (
    "anywhere",
    "checking",
    "judging",
    "setting aside",
    "restoring",
    "publishing",
)


class Said(NamedTuple):
    ticket: Ticket
    message: object


class CheckingRunner(Mortal):
    """Checks, claims, computes, records and checks again, in the order in which shardrun/runner/runner.py does."""

    freezes_for = (0.5 * TIMEOUT, 6 * TIMEOUT)

    def __init__(self, schedule, name, fate=None, moment=ANYWHERE, include=(), recompute=False):
        super().__init__(schedule, name, fate)
        self.error = None
        self._moment, self._doing = moment, Counter([ANYWHERE])
        self._steps_to_fate = self._chance.randrange(schedule.steps[MOMENTS.index(moment)])
        self._process.clock_offset = CLOCK + self._chance.uniform(-1, 1) * schedule.skew
        self._process.runner = self._workers.runner = self
        self._settings, self._filter = replace(schedule.settings, recompute=recompute), Filter(include=list(include))
        self.root = InputRoot(Mount(self._world, schedule.inputs, schedule.weather, self._chance, self._step))
        self._running, self._selected, self._checks = [], [], 0

    @contextlib.contextmanager
    def doing(self, moment):
        self._doing[moment] += 1
        try:
            yield
        finally:
            self._doing[moment] -= 1

    def _step(self):
        if self._doing[self._moment]:
            super()._step()
            if self.fate and self._steps_to_fate == -1:
                self._schedule.seen[self.fate, self._moment] += 1
                if self.fate == "freeze":
                    self._froze()

    def _froze(self):
        self._schedule.froze(self._process.frozen_until - self._world.now)
        if self._chance.random() < 0.3:  # it is killed soon after it wakes
            self.fate, self._moment, self._steps_to_fate = "kill", ANYWHERE, self._chance.randrange(20)

    def _run(self):
        self._referee.began(self.name)
        self._on_error = lambda error: self._events.put(ThreadFailed(error))
        self._session = session = Session(self._storage, self.name, TIMEOUT, False, self._on_error)
        session.peers.is_crowded = self._schedule.is_crowded
        self._tickets = tickets = TicketQueue(lambda item: self._planner.piece_of(item))
        self._recorder = Recorder(session, tickets, self._on_error)
        stopped, planning = stand_ins.Event(self._world), stand_ins.Lock(self._world)
        model, manifest = self._schedule.model, self._schedule.manifest
        self._context = RunContext(self.root, self._settings, session, model, stopped, planning, manifest)
        try:
            code = self._work()
        except ShardrunError as error:
            code, self.error = error.exit_code, error
            self._stop_workers(GRACE)
        stopped.set()
        if self._claimer:
            self._claimer.stop(wait=0.1)
        if tickets.pieces:
            tickets.pieces.stop()
        self._recorder.take(self._context.model_id, is_idle=True)
        self._recorder.stop()
        session.release()
        session.leave()
        self.code = code
        self._schedule.seen["reused"] += bool(self._context.reused)
        self._world.sleep(self._chance.uniform(0, 0.5))  # daemon threads run on until the interpreter has shut down
        self._process.dead = True

    def _work(self):
        session, manifest = self._session, self._schedule.manifest
        self._completion = Completion(self._storage, session.peers, self.name, self._filter)
        session.beat.filter, session.beat.reads = self._filter.digest, self.root.storage.location
        if recorded := Manifest.read(self._storage):
            session.beat.model = recorded.digest
        session.joined, session.manifest = recorded, manifest
        self._start_claiming()
        while not (self._signalled or self._check_state == "passed"):
            self._handle_next(0.2)
            self._record_and_check()
            self._dispatch()
        was_stopped = self._signalled
        self._stop_workers(GRACE if was_stopped else math.inf)
        self._claimer.stop(wait=0.3 if self._signalled else math.inf)
        if was_stopped:
            return STOPPED
        self._claimer.finalise(settled=True, is_new_job=recorded is None)
        if not self._job_state.failed:
            self._referee.exited(self.name, self._selected)
        return int(bool(self._job_state.failed))

    def _scan(self):
        self._selected = selected = []
        for folder in ("", "sub"):
            names = Globs(self._filter.include or ["*"]).select(folder, sorted(self.root.storage.list(folder).files))
            selected += [join(folder, name) for name in names]
            if names:
                yield Group(folder, names)

    def _start_claiming(self):
        if self._claimer:
            self._claimer.stop(wait=math.inf)
        session, tickets = self._session, self._tickets
        job = Job(self._storage, self._schedule.manifest, self.name)
        self._planner = planner = job.source.planner(self._context, job.sink)

        def items():
            yield from planner.items(self._scan())
            yield ScanEvent.END

        if tickets.pieces:
            tickets.pieces.stop()
        if job.sink.writer:
            tickets.pieces = PieceTracker(job.sink.writer)
            tickets.pieces.start(self._on_error)
        self._job_state, self._check_state, self._received = JobState(), "due", 0
        place, post = self._chance.choice((0.0, 0.5)), self._events.put
        self._claimer = Claimer(session, self._completion, job.sink.outputs, job.source.naming, place, post)
        tickets.claimer = self._claimer
        self._claimer.start(items())

    def _record_and_check(self):
        job, claimer, tickets = self._job_state, self._claimer, self._tickets
        self._recorder.take(self._context.model_id, is_idle=not (tickets.held or job.claimable))
        self._session.beat.held, self._session.beat.done = tickets.held, tickets.done
        if self._check_state != "due" or not job.settled or tickets.held:
            return

        def check():
            self._recorder.writer.flush()
            self._events.put(Checked(claimer, self._planner.is_current()))

        self._checks += 1
        self._check_state = "running" if job.total and self._checks <= real_runner._MOST_CHECKS else "passed"
        if self._check_state == "running":
            stand_ins.start_thread(self._world, "check", check, self._on_error)

    def _handle_next(self, timeout):
        try:
            event = self._events.get(timeout=timeout)
        except queue.Empty:
            return
        match event:
            case ClaimerUpdate(claimer, claims, job_state) if claimer is self._claimer:
                self._job_state, self._received = job_state, self._received + len(claims)
                self._tickets.waiting += self._tickets.issue(claims)
            case Checked(claimer, is_current) if claimer is self._claimer and not self._finishing:
                self._check_state = "passed"
                if not is_current:
                    self._schedule.seen["claimed again"] += 1
                    self._start_claiming()
            case Said(ticket, Resumed() as message):
                self._tickets.pieces.resume(ticket, message)
            case Said(ticket, PartsDone(_, lines, count)):
                self._tickets.pieces.add(ticket, lines, count)
            case Said(ticket, outcome):
                self._running.remove(ticket)
                self._conclude(ticket, outcome)
            case ThreadFailed(error) if not (self._finishing and isinstance(error, ShardrunError)):
                raise error

    def _conclude(self, ticket, outcome):
        match outcome:
            case Done():
                self._tickets.mark_done([(ticket, outcome)])
            case Failed(failure=failure):
                self._tickets.record_failure(ticket, failure, "cpu")
            case Returned(_, seen, changes):
                self._tickets.postpone(replace(ticket, seen=seen, changes=changes))
            case _:
                self._on_error(outcome)

    def _dispatch(self):
        tickets = self._tickets
        tickets.requeue_postponed(self._world.clock())
        while tickets.waiting and len(self._running) < self._worker_count:
            self._running.append(ticket := tickets.waiting.popleft())
            self._world.spawn(self._workers, partial(self._compute, ticket))
        self._claimer.aim_for(self._received + max(0, self._appetite - tickets.held))

    def _stop_workers(self, grace):
        self._finishing = True
        if self._claimer:
            self._claimer.aim_for(0)
        kill_at = self._world.now + grace
        while self._running and self._world.now < kill_at:
            self._handle_next(kill_at - self._world.now)
        self._workers.dead = True

    def _compute(self, ticket):
        """Take a ticket through its real `Work`, as a worker's pipeline does."""
        schedule, tell = self._schedule, lambda message: self._events.put(Said(ticket, message))
        job, config = Job(self._storage, schedule.manifest, self.name), WorkerConfig("", "", "", schedule.model)
        config = replace(config, runner=self.name, settings=self._settings)
        handler = SimpleNamespace(load=lambda item: (item.name, item.read_bytes().decode()), suffix=SUFFIX)
        traits = ModelTraits("simulated", (), "batches", has_own_load=False, has_own_save=False)
        cutting = ticket.piece and Cutting(job, config, handler, traits, self.root.storage, None, None)
        context = Context(config, handler, traits, self.root, self._storage, job.sink.outputs, tell, cutting)
        work, outcome = (PieceWork if ticket.piece else FileWork)(context, ticket), None
        schedule.inputs.readers.add(work)
        try:
            while outcome is None:
                if not work.is_prepared:
                    work.prepare()
                if not (entry := work.next()).skip:
                    self._predict(work, entry)
                work.begin_saving(entry)
                with self.doing(PUBLISHING):
                    outcome = work.finish(entry)
        except ShardrunError as error:
            outcome = error
        schedule.inputs.readers.remove(work)
        tell(outcome)

    def _predict(self, work, entry):
        try:
            given = work.load(entry)
        except (ItemError, OSError) as error:
            if work.undo(entry, error):
                work.give_up(entry, Failure(entry.name, str(error)))
            return
        luck = self._chance.random
        self._world.sleep(luck() * (2 * TIMEOUT if luck() < 0.1 else 0.3))
        entry.take_result(self._schedule.predict(*(("", given["text"]) if isinstance(given, dict) else given)))
        work.keep([entry])
