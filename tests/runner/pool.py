"""The real supervisor, ticket queue and failure policy, between scripted workers and a claimer that keeps accounts.

An item's name says what it does: `good`, `bad` (raises), `crash`, `hang`, `sticky` (a CUDA error that says so),
`poison` (every later call in its process fails, without saying why), `changing` (is put off once) or
`long` (runs out of memory in less than 80 GiB).
"""

import contextlib
import itertools
from collections import Counter, deque
from types import SimpleNamespace
from unittest import mock

from shardrun.config.settings import Settings
from shardrun.devices import CPU, Device
from shardrun.errors import ShardrunError, UsageError
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.failures import Failure
from shardrun.models.spec import ModelSpec
from shardrun.runner import slot, supervisor, ticket_queue
from shardrun.runner.events import ProbesClaimed
from shardrun.runner.failure_policy import FailurePolicy
from shardrun.runner.placement import plan_places
from shardrun.worker.activity import Activity
from shardrun.worker.messages import (
    DeviceFault,
    Done,
    Exited,
    Failed,
    Fatal,
    Ready,
    Recall,
    Report,
    Returned,
    Share,
    WorkerConfig,
)

BATCH = 4


class Broken(AssertionError):
    """A rule was not kept. The message starts with its name."""


def require(condition, message):
    if not condition:
        raise Broken(message)


def nature(ticket):
    return ticket.claim.item.partition("-")[0]


def named(**counts):
    return [f"{kind}-{at}" for kind, count in counts.items() for at in range(count)]


class ScriptedWorker:
    """It does one thing for each `step`: load, run a batch, or exit. It is also its own activity board."""

    def __init__(self, pool, environment, post):
        self.pool, self.post, self.board = pool, post, self
        self.number, self.pin = int(environment["SHARDRUN_WORKER"]), environment["CUDA_VISIBLE_DEVICES"]
        self.queued, self.in_call, self.share = [], [], None
        self.loaded = self.stopping = self.poisoned = self.gone = False
        pool.workers.append(self)

    def give(self, tickets):
        for ticket in tickets:
            item = ticket.claim.item
            others = [each for worker in self.pool.living for each in worker.queued + worker.in_call]
            require(ticket.canary or item in self.pool.held, f"doubled: {item} runs without a claim")
            require(
                ticket.canary or all(each.id != ticket.id for each in others), f"doubled: {item} runs twice at once"
            )
            require(not any(t.alone for t in self.queued + self.in_call), f"alone: {item} joins one that runs alone")
            require(not (ticket.alone and self.queued + self.in_call), f"alone: {item} was to run alone")
            self.queued.append(ticket)

    def send(self, message):
        if isinstance(message, Share):
            self.share = message
        if isinstance(message, Recall) and not self.gone:
            spare = [ticket for ticket in self.queued[max(0, message.keep - len(self.in_call)) :] if not ticket.alone]
            self.queued = [ticket for ticket in self.queued if ticket not in spare]
            self.post(Report([Returned(ticket.id) for ticket in spare], BATCH))

    def stop(self):
        self.stopping = True

    def kill(self):
        self.exit(-9)

    def read(self):
        return [Activity(ticket.id, ticket.id, -1, "predict") for ticket in self.in_call[:1]]

    def in_calls(self):
        return {ticket.id: -1 for ticket in self.in_call}

    def exit(self, status):
        if not self.gone:
            self.gone = True
            self.post(Exited(status))

    def step(self):
        machine = self.pool.machines.get(self.pin)
        if self.stopping:
            self.exit(0)
        elif not self.loaded and machine == "unloadable":
            self.post(Fatal(UsageError("The model did not load: no driver"), ends_the_run=False))
            self.exit(1)
        elif not self.loaded:
            self.loaded = True
            self.post(Ready(".json", (), None, None, "scripted", BATCH, True))
        else:
            self._work(machine)

    def _work(self, machine):
        if self.queued and not self.in_call:
            self.in_call, self.queued = self.queued[:BATCH], self.queued[BATCH:]
            self._run_batch(machine)

    def _run_batch(self, machine):
        natures = set(map(nature, self.in_call))
        self.pool.runs.update(ticket.claim.item for ticket in self.in_call)
        if "crash" in natures or machine == "crashes":
            self.exit(-11)
        elif "sticky" in natures:
            self.post(DeviceFault(Failure(self.in_call[0].claim.item, "CUDA error: device-side assert", "predict")))
            self.exit(1)
        elif "hang" not in natures:
            threads = self.share and self.share.threads
            self.post(Report([self._outcome(ticket, machine) for ticket in self.in_call], BATCH, threads=threads))
            self.in_call = []

    def _outcome(self, ticket, machine):
        item, now = ticket.claim.item, self.pool.clock()
        if item in self.pool.deleted:
            return Returned(ticket.id)
        if nature(ticket) == "changing" and not (ticket.changes or ticket.canary):
            return Returned(ticket.id, (1, 1.0), 1)
        if (nature(ticket) == "long" or machine == "full") and (gib := self.pool.sizes[self.pin]) < 80:
            return Failed(ticket.id, Failure(item, "RuntimeError: out of memory", "predict", gpu_gib=gib), now)
        self.poisoned |= nature(ticket) == "poison"
        if self.poisoned or machine == "raises" or nature(ticket) == "bad":
            return Failed(ticket.id, Failure(item, f"RuntimeError: {machine or nature(ticket)}", "predict"), now)
        if not ticket.canary:
            require(item not in self.pool.outputs, f"canary: {item} is published again")
            self.pool.outputs.append(item)
        return Done(ticket.id, now)


class Pool(contextlib.ExitStack):
    """It stands in for the runner's loop and for the claimer. A device's entry in `machines` says how it is broken."""

    worker_class = ScriptedWorker

    def __init__(self, items, gpus=1, per_gpu=1, done_before=(), policy=FailurePolicy, scale=None, **settings):
        """`gpus` is their number, or the GiB of each. With a `scale`, it runs on a CPU of 8 cores."""
        super().__init__()
        self.free, self.held, self.done, self.failures = deque(items), set(), [], {}
        self.outputs, self.deleted, self.died_alone, self.runs = list(done_before), set(), set(), Counter()
        self.too_small, self.gib_elsewhere, self.elsewhere = {}, 0, []
        self.workers, self.machines, self.events, self.error = [], {}, deque(), None
        self._ticks, self._skipped, self._wanted = itertools.count(1), 0.0, 0
        for module in (slot, supervisor, ticket_queue):
            self.enter_context(mock.patch.object(module, "time", SimpleNamespace(monotonic=self.clock)))
        config = WorkerConfig("me", "in", "out", ModelSpec("object"), Settings(**settings))
        self.tickets = self._make_queue()
        self.tickets.claimer, self.policy = self, policy(config.settings.retries)
        self.policy.on_outputs_listed(done_before)
        self.supervisor = supervisor.Supervisor(
            config,
            self.tickets,
            self.policy,
            lambda _, *rest: self.worker_class(self, *rest),
            self.events.append,
            scale or no_more,
        )
        self.sizes = {f"gpu{at}": gib for at, gib in enumerate([0] * gpus if isinstance(gpus, int) else gpus)}
        devices = [Device(f"gpu {pin[3:]}", pin, "Scripted", gib << 30 or None) for pin, gib in self.sizes.items()]
        self.supervisor.start(plan_places([CPU] if scale else devices, per_gpu, 8, None))

    def _make_queue(self):
        return ticket_queue.TicketQueue(lambda item: None)

    def clock(self):
        return next(self._ticks) / 1000 + self._skipped

    @property
    def living(self):
        return [worker for worker in self.workers if not worker.gone]

    @property
    def has_ended(self):
        return self.error is not None or not (self.free or self.held)

    def claim(self):
        for _ in range(min(self._wanted, len(self.free))):
            self.tickets.waiting += self.tickets.issue([self._hold(self.free.popleft())])
        self._wanted = 0
        self._dispatch()

    def deliver(self):
        """Pass on the oldest event."""
        with self._until_the_run_ends():
            if isinstance(event := self.events.popleft(), ProbesClaimed):
                self.supervisor.on_probes(*event)
            else:
                worker = next(each for each in reversed(self.workers) if each.number == event.slot)
                if isinstance(event.message, Exited) and len(held := worker.queued + worker.in_call) == 1:
                    self.died_alone.add(held[0].claim.item)
                self.supervisor.on_message(*event)
        self._dispatch()

    def wait(self, seconds, share=None):
        self._skipped += seconds
        self.supervisor.tick(seconds, starved=False)
        self.tickets.requeue_postponed(self.clock())
        self._dispatch()
        self.supervisor.rebalance(share, seconds)
        self.supervisor.share_cores(len(self.free))

    def round(self):
        self.claim()
        for worker in self.living:
            worker.step()
        while self.events and not self.error:
            self.deliver()
        self.wait(0.3)

    def run(self, until=None):
        for _ in range(3000):
            if self.has_ended or (until and until()):
                return self
            self.round()
        raise Broken(f"ends: {sorted(self.held)} are lost, or go round for ever")

    def published(self, claims):
        for claim in claims:
            require(claim.item in self.held or claim.item not in self.outputs, f"canary: {claim.item} is counted")
            self._settle(claim)
            require(claim.item in self.outputs, f"lost: {claim.item} is counted as done with no output")
            self.done.append(claim.item)

    def release(self, claims):
        for claim in claims:
            self._settle(claim)
            self.free.append(claim.item)

    def hand_on(self, claim, gib):
        self._settle(claim)
        self.too_small[claim.output] = gib
        (self.elsewhere if self.gib_elsewhere else self.free).append(claim.item)

    def fail(self, claim, failure):
        self._settle(claim)
        if not failure.error.startswith("RuntimeError"):
            require(claim.item in self.died_alone, f"alone: {claim.item} is blamed for a crash among others")
        self.failures[claim.item] = failure

    def claim_probes(self, number, count):
        picks = list(self.free)[::-1][:: max(1, len(self.free) // count)][:count]
        self.free = deque(item for item in self.free if item not in picks)
        self.events.append(ProbesClaimed(number, [self._hold(item) for item in picks]))

    def _hold(self, item):
        self.held.add(item)
        return Claim(item, f"{item}.json")

    def _settle(self, claim):
        require(claim.item in self.held, f"doubled: {claim.item} is settled without a claim")
        self.held.remove(claim.item)

    def _dispatch(self):
        if not self.error:
            with self._until_the_run_ends():
                self._wanted = self.supervisor.dispatch(None, not self.free, self.gib_elsewhere)

    @contextlib.contextmanager
    def _until_the_run_ends(self):
        try:
            yield
        except ShardrunError as error:
            self.error = error


def no_more(place, resident_bytes, unclaimed):
    return []
