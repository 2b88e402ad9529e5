"""One seeded schedule. The claimer and the session are real; the event loop and the workers are stand-ins."""

import contextlib
import math
import queue
import random
from collections import Counter, deque
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from shardrun.errors import NoJobError, StorageError
from shardrun.inputs.globs import Globs
from shardrun.inputs.scan import Group
from shardrun.job.ops.reset import Reset
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claim, Claims
from shardrun.job.protocol.completion import Completion, is_complete
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.selection import Filter
from shardrun.job.protocol.session import Session
from shardrun.runner.claimer import Claimer
from shardrun.runner.discovery import ScanEvent
from shardrun.runner.events import ClaimerUpdate, JobState, ProbesClaimed, Signalled, ThreadFailed
from shardrun.storage import join
from tests.simulation import stand_ins
from tests.simulation.memory import Client, Patient, Server, Weather
from tests.simulation.referee import RETRY, Referee, result_of
from tests.simulation.world import Broken, Process, World

TIMEOUT = 6.0
GRACE = 1.0
MANIFEST = Manifest(
    {"suffix": ".json", "drop_extension": False, "strip": "", "placeholder": "hidden", "folders": None},
    {"model": {"text": "simulated"}},
)
STOPPED, CUT_OFF = "stopped", "cut off"


@dataclass(frozen=True)
class Protocol:
    """The classes under test, so that a sabotaged one can stand in."""

    claims: type = Claims
    outputs: type = Outputs
    peers: type = Peers
    claimer: type = Claimer
    session: type = Session
    completion: type = Completion


class ModelLoaded(NamedTuple):
    pass


class Outcome(NamedTuple):
    claim: Claim
    failure: Failure | None


class Mortal:
    """A runner's processes and its mount of OUT. It meets its fate at one of its requests."""

    freezes_for = (0, 3 * TIMEOUT)

    def __init__(self, schedule, name, fate):
        self.name, self.fate, self.code = name, fate, None
        self._schedule, self._world, self._referee = schedule, schedule.world, schedule.referee
        self._chance = chance = schedule.chance
        self._process = Process(chance.randrange(3), chance.uniform(-7200, 7200))
        self._workers = replace(self._process)
        self._steps_to_fate = int(chance.expovariate(1 / 70))
        self._appetite, self._worker_count = chance.randint(1, 4), chance.randint(1, 2)
        self._client = Client(self._world, schedule.server, name, schedule.weather, chance, self._step)
        self._storage = Patient(self._client, self._world)
        self._events = stand_ins.Queue(self._world)
        self._claimer, self._job_state, self._received = None, JobState(), 0
        self._signalled = self._finishing = False

    def start(self, delay=0.0):
        self._schedule.runners[self.name] = self
        self._world.spawn(self._process, self._run, delay)

    @property
    def is_alive(self):
        return not self._process.dead

    def _step(self):
        self._steps_to_fate -= 1
        if self._steps_to_fate != -1:
            return
        if self.fate == "kill":
            self._process.dead = self._workers.dead = True
            self._referee.died(self.name)
        elif self.fate == "outage":
            self._client.cut_off = True
            self._referee.died(self.name)
        elif self.fate == "freeze":
            until = self._world.now + self._chance.uniform(*self.freezes_for)
            self._process.frozen_until = self._workers.frozen_until = until
            self._referee.stalled(self.name)
        elif self.fate == "stop":
            self._signalled = True
            self._events.put(Signalled())


class Runner(Mortal):
    """Calls the claimer and the session in the order in which shardrun/runner/runner.py does."""

    def __init__(self, schedule, name, fate=None, include=()):
        super().__init__(schedule, name, fate)
        self._filter = Filter(include=list(include))
        self._inputs = schedule.select(include)
        schedule.referee.selections[name] = schedule.outputs_of(self._inputs)
        self._waiting, self._running, self._failed = deque(), [], []

    def _run(self):
        protocol, post = self._schedule.protocol, self._events.put
        self._session = protocol.session(self._storage, self.name, TIMEOUT, False, lambda e: post(ThreadFailed(e)))
        self._session.peers.is_crowded = self._schedule.is_crowded(self.name)
        self._outputs = protocol.outputs(self._storage, self.name)
        try:
            code = self._work()
        except StorageError:
            code = CUT_OFF
            self._stop_workers(GRACE)
        if self._claimer:
            self._claimer.stop(wait=0.1)
        if code in (STOPPED, CUT_OFF):  # only then may the claimer get too little time to record a failure
            for output in set(self._failed) - self._referee.failed:
                self._referee.interrupted(output, self.name)
        self._release()
        self._session.leave()
        self.code = code
        self._world.sleep(self._chance.uniform(0, 0.5))  # daemon threads run on until the interpreter has shut down
        self._process.dead = True

    def _release(self):
        self._session.release()

    def _work(self):
        self._completion = self._schedule.protocol.completion(
            self._storage, self._session.peers, self.name, self._filter
        )
        self._session.beat.filter = self._filter.digest
        recorded = Manifest.read(self._storage)
        if recorded and self._session.registration.agrees(recorded, self._schedule.manifest):
            self._session.beat.model = recorded.digest
            self._start_claiming()
        self._world.spawn(self._workers, partial(self._events.put, ModelLoaded()), self._chance.uniform(0, 0.5))
        while not (self._signalled or self._job_state.settled):
            self._dispatch()
            self._handle(self._events.get())
        stopped = self._signalled
        self._stop_workers(GRACE if stopped else math.inf)
        if self._claimer:
            self._claimer.stop(wait=0.3 if self._signalled else math.inf)
        if stopped:
            return STOPPED
        code = int(bool(self._job_state.failed))
        self._referee.exited(self.name, code)
        self._claimer.finalise(settled=True, is_new_job=recorded is None)
        return code

    def _start_claiming(self):
        def items():
            for folder, names in self._inputs.items():
                self._world.sleep(self._chance.uniform(0, 0.2))
                yield Group(folder, list(names))
            yield ScanEvent.END

        if self._claimer:
            self._claimer.stop(wait=math.inf)
        self._job_state, place = JobState(), self._chance.choice((0.0, 0.0, 0.5))
        make, naming = self._schedule.protocol.claimer, self._schedule.naming
        self._claimer = make(self._session, self._completion, self._outputs, naming, place, self._events.put)
        self._claimer.start(items())

    def _handle(self, event):
        match event:
            case ModelLoaded() if not self._finishing:
                self._session.manifest = self._schedule.manifest
                if self._claimer is None or self._chance.random() < 0.1:  # as when the handler's file types changed
                    self._start_claiming()
            case ClaimerUpdate(claimer, claims, job_state) if claimer is self._claimer:
                self._job_state, self._received = job_state, self._received + len(claims)
                self._waiting += claims
            case ProbesClaimed(_, claims):
                self._schedule.seen["probes"] += bool(claims)
                self._waiting.extendleft(claims)
            case Outcome(claim, failure):
                self._running.remove(claim)
                if failure:
                    self._failed.append(claim.output)
                    self._claimer.fail(claim, failure)
                else:
                    self._claimer.published([claim])
                if not self._finishing and self._chance.random() < (0.5 if failure else 0.1):
                    self._claimer.claim_probes(0, self._chance.randint(1, 3))
            case ThreadFailed(error) if not (self._finishing and isinstance(error, StorageError)):
                raise error

    def _dispatch(self):
        if not self._session.manifest:
            return
        if self._waiting and self._chance.random() < 0.05:
            self._schedule.seen["release"] += 1
            self._claimer.release([self._waiting.pop() for _ in range(self._chance.randint(1, len(self._waiting)))])
        while self._waiting and len(self._running) < self._worker_count:
            self._running.append(claim := self._waiting.popleft())
            self._world.spawn(self._workers, partial(self._compute, claim))
        self._claimer.aim_for(self._received + max(0, self._appetite - len(self._waiting) - len(self._running)))

    def _stop_workers(self, grace):
        self._finishing = True
        if self._claimer:
            self._claimer.aim_for(0)
        kill_at = self._world.now + grace
        while self._running and self._world.now < kill_at:
            try:
                self._handle(self._events.get(timeout=kill_at - self._world.now))
            except queue.Empty:
                break
            if self._signalled or self._client.cut_off:
                kill_at = min(kill_at, self._world.now + GRACE)
        self._workers.dead = True
        for claim in self._running:
            self._referee.interrupted(claim.output, self.name)
        self._running.clear()

    def _compute(self, claim):
        luck, failure = self._chance.random, None
        self._referee.computed[claim.output].append(self.name)
        self._world.sleep(luck() * (2 * TIMEOUT if luck() < 0.05 else 0.3))
        if luck() < self._schedule.failure_rate:
            failure = Failure(claim.item, "bad")
        else:
            try:
                draft = layout.draft(self.name, claim.output)
                self._storage.retry(self._storage.raw.write_draft, draft, result_of(claim.output, self.name))
                self._outputs.publish(draft, claim.output, claim.number)
            except StorageError as error:
                self._events.put(ThreadFailed(error))
                return
        self._events.put(Outcome(claim, failure))


class Schedule:
    manifest, naming, runner = MANIFEST, layout.Naming(".json"), Runner

    def __init__(self, seed, protocol=Protocol(), is_crowded=lambda runner: False):
        self.is_crowded = is_crowded
        self.protocol, self.chance, self.runners, self.seen = protocol, random.Random(seed), {}, Counter()
        self.world = World(self.chance)
        pick = self.chance.choice
        self.weather = Weather(
            pick((0, 0.05, 0.2)), pick((0, 0, 0.01)), pick((0, 0.1)), pick((0, 0.8, 1)), pick((0, 30)), pick((1, 4))
        )
        self.failure_rate = pick((0, 0, 0.3))
        folders = pick(([""], [""], ["", "sub"]))
        self.inputs = {folder: [f"{at}.txt" for at in range(self.chance.randint(1, 4))] for folder in folders}
        globs = [("0.*",), ("1.*",), ("0.*", "2.*"), ("1.*", "3.*"), ("sub/*",)]
        self.filters = pick(([()], [()], [(), *(each for each in globs if self.outputs_of(self.select(each)))]))
        self.retries = pick((0, 2)) if self.failure_rate else 0
        self.referee = Referee(self.world, self.outputs_of(self.inputs), TIMEOUT)
        self.server = Server(self.referee)

    def outputs_of(self, inputs):
        return {self.naming.output(join(folder, name)) for folder, names in inputs.items() for name in names}

    def select(self, include):
        return {folder: Globs(include or ["*"]).select(folder, names) for folder, names in self.inputs.items()}

    def play(self, fates=None):
        """Raise `Broken` unless every promise is kept. The first runner may freeze, but lives."""
        pick = self.chance.choice
        mixed = ["kill", "freeze", "stop", "outage", None]
        fates = fates or pick(([None], ["stop", "stop", None], mixed, ["freeze"], ["kill"]))
        with stand_ins.installed(self.world, self.chance, self.protocol):
            for at in range(self.chance.randint(2, 4)):
                fate = pick(fates)
                delay = self.chance.uniform(0, pick((0.5, 0.5, 3)))
                self.runner(self, f"r{at}", fate if at or fate == "freeze" else None, pick(self.filters)).start(delay)
            self.world.spawn(Process(host=3), self._keep_asking)
            for _ in range(self.retries):
                self.world.spawn(Process(self.chance.randrange(4)), self._retry, self.chance.uniform(0, TIMEOUT))
            self.world.run(limit=100 * TIMEOUT)
            if self.runners["r0"].code not in (0, 1):
                raise Broken("finished: the runner that lived left work undone")
            self.referee.check_once()
            self._check_end()
        return self

    def _mount(self, name):
        return Patient(Client(self.world, self.server, name, self.weather, self.chance, lambda: None), self.world)

    def _retry(self):
        with contextlib.suppress(NoJobError, StorageError):
            self.seen["retry"] += bool(Reset(self._mount(RETRY)).retry(Globs(())).items)

    def _says_complete(self):
        storage = self._mount("reader")
        return is_complete(storage, Outputs(storage, "reader"))

    def _keep_asking(self):
        """As `status` and a later stage do, from the moment that the job is marked complete."""
        while any(runner.is_alive for runner in self.runners.values()):
            self.world.sleep(self.chance.uniform(0, 1.0))
            if self.server.get(layout.COMPLETE):
                self.referee.question_asked()
                with contextlib.suppress(StorageError):
                    answer = self._says_complete()
                    self.seen["complete" if answer else "marked but not complete"] += 1
                    if answer:
                        self.referee.answered_complete()

    def _check_end(self):
        """Nothing is left over and the job is complete, if need be after one more run over all the items."""
        finishers = {name for name, runner in self.runners.items() if runner.code in (0, 1)}
        is_plain = len(self.filters) == 1 and not self.retries
        left = self.referee.leftovers(self.server)
        is_excused = all(self.referee.came_too_late(key, file, finishers) for key, file in left.items())
        if left and is_plain and not is_excused:
            raise Broken(f"tidy: {left}")
        if left or self.retries or len(finishers) < len(self.runners):
            self.runner(self, "later").start()
            self.world.run(limit=200 * TIMEOUT)
        if left := self.referee.leftovers(self.server):
            raise Broken(f"tidy: {left}")
        answers, self.weather = [], Weather()
        self.world.spawn(Process(host=3), lambda: answers.append(self._says_complete()))
        self.world.run(limit=300 * TIMEOUT)
        if answers != [True]:
            raise Broken("complete: every run has finished, and the job is not complete")
