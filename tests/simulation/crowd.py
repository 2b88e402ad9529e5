"""An array of many runners on one file server, which counts their operations and serves only so many a second.

The scan, the claimer, the session, the records, the checks and the worker's calls are real. The event loop and the
model are stand-ins, and computing takes no time but the model's.
"""

import contextlib
import functools
import heapq
import io
import json
import math
import random
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

from greenlet import getcurrent, greenlet

from shardrun.config.settings import DEFAULT_STALE_AFTER, Settings
from shardrun.inputs import scan
from shardrun.inputs.root import InputRoot
from shardrun.job import shared_backlog, shared_listings
from shardrun.job.content import records
from shardrun.job.kind import Job, shape_of
from shardrun.job.protocol import layout
from shardrun.job.protocol.claim_order import place_of
from shardrun.job.protocol.heartbeat import Beat
from shardrun.job.protocol.manifest import Manifest
from shardrun.job.protocol.peers import CROWD
from shardrun.job.protocol.session import Session
from shardrun.models.spec import ModelSpec
from shardrun.models.traits import ModelTraits
from shardrun.runner import discovery
from shardrun.runner.claimer import Claimer
from shardrun.runner.events import Checked, ClaimerUpdate, JobState
from shardrun.runner.recorder import Recorder
from shardrun.runner.runner import Runner
from shardrun.runner.ticket_queue import TicketQueue
from shardrun.storage import Info, Listing, RetryingStorage, Storage, join, split
from shardrun.storage.posix import STAMPS_AT_ONCE
from shardrun.worker.messages import WorkerConfig
from shardrun.worker.work.base import Context
from shardrun.worker.work.file import FileWork
from tests.simulation import stand_ins
from tests.simulation.runners import Protocol
from tests.simulation.world import Broken, Process, World

LATENCY, OPERATIONS_PER_SECOND = 0.001, 20_000
ENTRIES_PER_OPERATION, BYTES_PER_OPERATION = 100, 64 * 1024
THREADS = 16
SHORTEST_POLL = 1.0
"""Threads that would wake ten times a second to find nothing are left asleep this long, unless they are called."""
MODEL, SUFFIX = ModelSpec("file", "simulated"), ".txt"
_LONG_AGO = -1000.0
_RECORD_DRAFT = layout.digest(layout.SELECTION)


class QuickWorld(World):
    """It forgets the tasks that have ended, and a thread that is called runs at once."""

    def __init__(self, chance):
        super().__init__(chance)
        self._tasks = set()

    def spawn(self, process, function, delay=0.0):
        def run():
            function()
            self._tasks.discard(task)

        task = greenlet(run, self._loop)
        task.process, task.turn = process, 0
        self._tasks.add(task)
        self._wake(task, self.now + delay)

    def latency(self):
        return 0.0

    def wait_for(self, condition, waiters, timeout=None):
        return super().wait_for(condition, waiters, SHORTEST_POLL if timeout == 0.1 else timeout)

    def sleep_until(self, when):
        task = getcurrent()
        heapq.heappush(self._due, (when, next(self._order), task, task.turn))
        self._loop.switch()

    def map(self, call, values, threads=THREADS):
        values, results = list(values), {}
        if len(values) < 2:
            return list(map(call, values))
        waiting = enumerate(values)
        work = lambda: results.update((at, call(value)) for at, value in waiting)  # noqa: E731
        for thread in [stand_ins.start_thread(self, "storage", work) for _ in values[:threads]]:
            thread.join()
        return [results[at] for at in range(len(values))]


class FileServer:
    """One queue, served in order. IN and OUT are both on it."""

    def __init__(self, world):
        self.world, self.operations = world, Counter()
        self._free_at = 0.0

    def serve(self, purpose, count=1):
        """The caller waits for so many operations, one after another."""
        world = self.world
        self.operations[purpose] += count
        for _ in range(count):
            self._free_at = max(self._free_at, world.now) + 1 / OPERATIONS_PER_SECOND
            world.sleep_until(self._free_at + LATENCY)


class Folder(Storage):
    """IN or OUT. No client caches anything, so every call reaches the server. A file is its bytes and its time."""

    parallel = THREADS

    def __init__(self, server, location):
        self.location, self._server, self._serve = location, server, server.serve
        self.files, self._folders = defaultdict(dict), defaultdict(dict)

    def get(self, key):
        folder, _, name = key.rpartition("/")
        return self.files[folder].get(name)

    def set(self, key, data):
        folder, _, name = key.rpartition("/")
        self.files[folder][name] = data, self._server.world.now
        while folder and (name := split(folder)[1]) not in self._folders[folder := split(folder)[0]]:
            self._folders[folder][name] = None

    def _purpose(self, key):
        return key.split("/", 2)[1] if key.startswith(".shardrun/") and not key.startswith(layout.DRAFTS) else "items"

    def list(self, folder):
        """It shows the folder as it was when the listing began."""
        purpose = self._purpose(folder).replace("items", f"listing {self.location}")
        self._serve(purpose)
        listing = Listing(list(self.files[folder]), list(self._folders[folder]))
        self._serve(purpose, sum(map(len, listing)) // ENTRIES_PER_OPERATION)
        return listing

    def refresh(self, folder):
        self._serve(self._purpose(folder).replace("items", f"listing {self.location}"), 2)

    def info(self, key):
        if (path := key.partition("..")[0]) in self._folders or self.files.get(path):
            self._serve(f"listing {self.location}")
            return Info(0, _LONG_AGO, True, (self.location, path), _LONG_AGO)
        self._serve(self._purpose(key))
        return (file := self.get(key)) and Info(len(file[0]), file[1], changed=file[1])

    def stamps(self, folder, names):
        purpose = "items" if len(names) == 1 else "checks"
        self._server.world.map(lambda _: self._serve(purpose), names, STAMPS_AT_ONCE)
        return [f"{len(file[0])} 1 {file[1]} 1" if (file := self.files[folder].get(name)) else "" for name in names]

    def open(self, key):
        if (data := self.read(key)) is None:
            raise FileNotFoundError(key)
        return io.BytesIO(data)

    def read(self, key):
        self._serve(purpose := self._purpose(key))
        if file := self.get(key):
            self._serve(purpose, 1 + len(file[0]) // BYTES_PER_OPERATION)
        return file and bytes(file[0])

    def create(self, key, data):
        self._serve(purpose := self._purpose(key))
        if is_free := not self.get(key):
            self.set(key, data)
            self._serve(purpose)
        return is_free

    def overwrite(self, key, data):
        self._serve(self._purpose(key), 2)
        self.set(key, data)

    def remove(self, key):
        self._serve(self._purpose(key))
        folder, _, name = key.rpartition("/")
        self.files[folder].pop(name, None)

    remove_tree = remove

    def move(self, key, to):
        self._serve("checks", 2)
        if file := self.files[split(key)[0]].pop(split(key)[1], None):
            self.set(to, file[0])
        return bool(file)

    def write_draft(self, draft, data):
        self._serve(self._purpose_of_draft(draft), 3 + len(data) // BYTES_PER_OPERATION)
        self.set(draft, data)

    def _purpose_of_draft(self, draft):
        return "records" if _RECORD_DRAFT in draft else "items"

    def discard_draft(self, draft):
        self.remove(draft)
        self._folders[split(draft)[0]].pop(split(draft)[1], None)

    def publish(self, draft, key, replace=False):
        self._serve(purpose := self._purpose_of_draft(draft))
        folder, _, name = draft.rpartition("/")
        file = self.files[folder].pop(name, None)
        if is_first := replace or not self.get(key):
            if file is None:
                raise FileNotFoundError(draft)
            self.set(key, file[0])
        self._serve(purpose)
        return is_first

    def local(self, key, spare):
        return Path(self.location, key)


class Unwritten:
    """A batch of records, which becomes JSON only if it is read. Most are replaced before that."""

    def __init__(self, columns):
        self._columns = columns
        self._size = len(columns["item"]) * len(json.dumps([column[0] for column in columns.values()]))

    def encode(self):
        return self

    def __len__(self):
        return self._size

    def __bytes__(self):
        return json.dumps(self._columns).encode()


class Mount(RetryingStorage):
    def __init__(self, raw, world):
        super().__init__(raw, world.sleep)
        self.map = world.map


class Task:
    """One runner with one worker, which loads and saves one item while it predicts another."""

    def __init__(self, crowd, number):
        self._crowd, self._world, self._number = crowd, crowd.world, number
        self.process, self._storage = Process(host=number), Mount(crowd.out, crowd.world)
        self._events, self._device = stand_ins.Queue(crowd.world), stand_ins.Lock(crowd.world)
        self._claimer, self._checks = None, 0

    def run(self):
        crowd, name, abort = self._crowd, f"node{self._number}", self._world.abort
        self._session = session = Session(self._storage, name, DEFAULT_STALE_AFTER, False, abort)
        session.peers.is_crowded = self._number >= CROWD
        self._discovery = discovery.Discovery("/in", Settings(), session, MODEL)
        self._tickets = tickets = TicketQueue(self._discovery.piece_of)
        recorder = Recorder(session, tickets, abort)
        session.joined, session.manifest = (recorded := Manifest.read(self._storage)), crowd.manifest
        session.beat.model, session.beat.workers = crowd.manifest.digest, 1
        self._job = Job(self._storage, crowd.manifest, name)
        handler = SimpleNamespace(load=lambda item: None, suffix=SUFFIX)
        traits = ModelTraits("simulated", (), "batches", has_own_load=False, has_own_save=False)
        config = WorkerConfig(name, "", "", MODEL)
        self._context = Context(config, handler, traits, crowd.root, self._storage, self._job.sink.outputs, None, None)
        self._start_claiming()
        while self._check_state != "passed":
            self._handle(self._events.get())
            job = self._job_state
            recorder.take(self._discovery.model_id, is_idle=not (tickets.held or job.claimable))
            session.beat.held, session.beat.done = tickets.held, tickets.done
            if self._check_state == "due" and job.settled and not tickets.held:
                self._check_state = "running"
                stand_ins.start_thread(self._world, "check", partial(self._check, recorder), abort)
            self._claimer.aim_for(self._received + max(0, self._window() - tickets.held))
        self._claimer.stop(wait=math.inf)
        self._claimer.finalise(settled=True, is_new_job=recorded is None)
        crowd.exited()
        self._discovery.stop()
        recorder.stop()
        session.release()
        session.leave()
        self.process.dead = True

    def _window(self):
        share = Runner._share(self)
        return max(1, min(2 if self._tickets.done else 1, math.inf if share is None else share))

    _unclaimed, _supervisor = Runner._unclaimed, SimpleNamespace(working=[None])

    def _start_claiming(self):
        if self._claimer:
            self._claimer.stop(wait=math.inf)
        job, found = self._job, self._discovery
        self._job_state, self._check_state, self._received = JobState(), "due", 0
        arguments = job.sink.outputs, job.source.naming, place_of(self._number), self._events.put
        self._claimer = self._tickets.claimer = Claimer(self._session, found.completion, *arguments)
        self._claimer.start(found.items(job, (), lambda: 0))

    def _check(self, recorder):
        recorder.writer.flush()
        self._events.put(Checked(self._claimer, self._discovery.is_current()))

    def _handle(self, event):
        if type(event) is ClaimerUpdate:
            if event.claimer is self._claimer:
                self._job_state, self._received = event.job_state, self._received + len(event.claims)
                for ticket in self._tickets.issue(event.claims):
                    self._world.spawn(self.process, partial(self._compute, ticket))
        elif type(event) is list:
            self._tickets.mark_done(event)
        elif type(event) is Checked:
            self._check_state = "passed"
            if not event.is_current:
                self._start_claiming()
        else:
            raise event.error

    def _compute(self, ticket):
        work = FileWork(self._context, ticket)
        self._crowd.began(ticket.claim, self)
        work.load(entry := work.next())
        with self._device:
            self._world.sleep(self._crowd.seconds_for(ticket.claim))
        entry.take_result("result")
        work.begin_saving(entry)
        self._events.put([(ticket, work.finish(entry))])
        self._crowd.published(ticket.claim)


@dataclass
class Outcome:
    items: int
    ideal: float
    """The model's seconds, shared out evenly."""
    first_item: float = math.inf
    last_item: float = 0.0
    complete: float = math.inf
    last_exit: float = 0.0
    slowest_takeover: float = 0.0
    """Seconds from a death until its item was begun again."""
    takeovers: int = 0
    operations: Counter | None = None

    @property
    def share(self):
        return self.ideal / self.complete

    @property
    def per_item(self):
        return self.operations.total() / self.items


class Crowd:
    """The tasks start within `start` seconds. An item takes from one to three, and `deaths` are times of kills."""

    def __init__(self, runners, items, per_folder=1000, deaths=(), start=10.0, seed=0):
        self.chance = random.Random(seed)
        self.world = QuickWorld(self.chance)
        self.server = FileServer(self.world)
        self.root, self.out = InputRoot(Folder(self.server, "/in")), Folder(self.server, "/out")
        self.world.now = _LONG_AGO
        for at in range(items):
            self.root.storage.set(join(f"{at // per_folder:04}" * (per_folder < items), f"{at:07}.in"), b"input")
        self.world.now = 0.0
        self.manifest = Manifest(shape_of(Settings(), SUFFIX, None), {"model": {"text": "simulated"}}, input="/in")
        self._runners, self._items, self._deaths, self._start = runners, items, deaths, start

    def play(self):
        """Raise `Broken` if an item is computed twice without a death, or a runner exits while one is missing."""
        world, self._holders, self._died_at, self._left = self.world, {}, {}, self._items
        self._outcome = outcome = Outcome(self._items, 0.0)
        self.server.operations = outcome.operations = Counter()
        with stand_ins.installed(world, self.chance, Protocol()) as patch:
            self._adapt(patch)
            tasks = [Task(self, number) for number in range(self._runners)]
            for task in tasks:
                world.spawn(task.process, task.run, self.chance.uniform(0, self._start) * (task is not tasks[0]))
            for task, when in zip(self.chance.sample(tasks, len(self._deaths)), self._deaths, strict=True):
                world.spawn(Process(), partial(self._kill, task), when)
            world.run(limit=world.now + 10_000 + 10 * self._items / self._runners)
        return outcome

    def _adapt(self, patch):
        world = self.world
        threads = contextlib.nullcontext(SimpleNamespace(map=world.map))
        patch.setattr(scan, "ThreadPoolExecutor", lambda *_: threads)
        patch.setattr(discovery, "open_root", lambda *_, **__: self.root)
        patch.setattr(discovery, "start_thread", partial(stand_ins.start_thread, world))
        patch.setattr(discovery, "queue", SimpleNamespace(SimpleQueue=partial(stand_ins.Queue, world)))
        locks = SimpleNamespace(Event=partial(stand_ins.Event, world), Lock=partial(stand_ins.Lock, world))
        patch.setattr(discovery, "threading", locks)
        patch.setattr(records, "json", SimpleNamespace(dumps=Unwritten))
        # What many runners read is parsed once, and held in memory once.
        patch.setattr(Beat, "decode", functools.lru_cache(4096)(Beat.decode))
        for module in (shared_backlog, shared_listings):
            patch.setattr(module, "unpack", functools.lru_cache(4)(module.unpack))

    def _kill(self, task):
        task.process.dead, self._died_at[task] = True, self.world.now

    def seconds_for(self, claim):
        seconds = self.chance.uniform(1, 3)
        self._outcome.ideal += seconds / self._runners * (claim.number == 1)
        return seconds

    def began(self, claim, task):
        outcome, earlier = self._outcome, self._holders.get(claim.item)
        if (earlier and earlier not in self._died_at) or self.out.get(claim.output):
            raise Broken(f"once: {claim.item}")
        self._holders[claim.item], outcome.first_item = task, min(outcome.first_item, self.world.now)
        if earlier:
            outcome.takeovers += 1
            outcome.slowest_takeover = max(outcome.slowest_takeover, self.world.now - self._died_at[earlier])

    def published(self, claim):
        del self._holders[claim.item]
        self._left, self._outcome.last_item = self._left - 1, self.world.now

    def exited(self):
        if self._left > sum(bool(self.out.get(item + SUFFIX)) for item in self._holders):
            raise Broken("finished: a runner exited with work left")
        if self.out.get(layout.COMPLETE):
            self._outcome.complete = min(self._outcome.complete, self.world.now)
        self._outcome.last_exit = self.world.now
