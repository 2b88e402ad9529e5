"""Runners that share a budget or a rate. Gates, quotas, the ledger and heartbeats are real; the event loop is not."""

import random
from unittest.mock import Mock

from shardrun.errors import ShardrunError
from shardrun.job.protocol.ledger import Ledger
from shardrun.job.protocol.session import Session
from shardrun.remote.gate import Call, Gate
from shardrun.remote.quota import Bill, Quota
from shardrun.remote.token_bucket import TokenBucket
from shardrun.summary import IN_TOKENS, Price, Tokens
from shardrun.worker.limits.allowance import Allowance
from shardrun.worker.limits.base import Workers
from shardrun.worker.limits.rate_share import RateShare
from tests.simulation import stand_ins
from tests.simulation.memory import Server, Weather
from tests.simulation.runners import TIMEOUT, Mortal, Protocol
from tests.simulation.world import Broken, World

TICK = 0.05
FATES = (None, "kill", "kill", "freeze", "freeze", "outage", "stop")


class Spender(Mortal):
    """Does what `AsyncLoop` and `Limits` do, with endless work, until the budget or its time is up."""

    def __init__(self, schedule, name, fate=None, seconds=None, calls=None):
        super().__init__(schedule, name, fate)
        self._steps_to_fate *= 3
        self._calls = calls or (self._chance.choice([4, 30]) if schedule.budget else 30)
        self._seconds, self._worst, self._sent, self._errands = seconds, {}, {}, {}

    def _run(self):
        schedule, clock = self._schedule, self._world.clock
        session = Session(self._storage, self.name, TIMEOUT, False, lambda error: None)
        self._quota = quota = Quota(TokenBucket(schedule.rate and 60), bool(schedule.budget), schedule.price)
        self._gate = Gate(self._calls, self._calls, quota=quota)
        workers, limits, until = Workers(self.name, session.peers, 1), [], clock() + (self._seconds or 1e9)
        if schedule.budget:
            ledger = Ledger(self._storage, self.name, workers.own, schedule.budget, schedule.price)
            limits.append(Allowance(quota, workers, ledger, TIMEOUT))
        if schedule.rate:
            limits.append(RateShare(quota, workers, self._storage, schedule.rate))
        session.beat.details = {"budget": schedule.budget}
        try:
            session.start_heartbeat()
            while not (self._signalled or getattr(limits[0], "used_up", "") or clock() > until):
                self._tend(limits)
                self._call()
                self._world.sleep(TICK)
            for call in self._worst:
                quota.settle(call, self._worst[call], Bill())
            for limit in limits:
                self._join(limit)
                (limit.leave() or bool)()
        except ShardrunError:
            pass
        session.leave()
        self._process.dead = True

    def _tend(self, limits):
        for limit in limits:
            if limit not in self._errands or self._errands[limit][0].join(0):
                self._join(limit)
                if errand := limit.tend(self._world.clock(), is_busy=True):
                    errors = []
                    self._errands[limit] = stand_ins.start_thread(self._world, "", errand, errors.append), errors

    def _join(self, limit):
        if limit in self._errands:
            thread, errors = self._errands.pop(limit)
            thread.join()
            if errors:
                raise errors[0]

    def _call(self):
        quota, gate, chance, now = self._quota, self._gate, self._chance, self._world.clock()
        for call, (ends, bill) in list(self._sent.items()):
            if now >= ends:
                del self._sent[call]
                quota.settle(call, self._worst.pop(call), bill)
                gate.release(call)
        while gate.has_room(now):
            gate.start(call := Call(object()), now)
            self._worst[call] = Tokens(chance.randint(50, 300), 100)
        for call, worst in self._worst.items():
            if call not in self._sent:
                quota.refund(call.request)
                if quota.reserve(call, worst, True, now):
                    self._sent[call] = now + chance.uniform(0.05, 1), self._schedule.answer(worst)


class SpendingSchedule:
    def __init__(self, seed, budget=None, rate=None, is_rough=False):
        self.chance = chance = random.Random(seed)
        self.world, self.referee, self.runners = World(chance), Mock(), {}
        self.referee.named = self.referee.removed = lambda *_: None
        self.server = Server(self.referee)
        self.price = chance.choice([IN_TOKENS, Price(0.15, 0.6), Price(3, 15)])
        self.budget, self.rate = budget and Tokens(budget / 2, budget / 2).cost(self.price), rate
        self.used, self.times, self._is_rough = Tokens(), [], is_rough

        def some(most):
            return chance.choice([0, most])

        self.weather = Weather(some(0.05), some(0.05), some(0.1), some(0.5), some(30)) if is_rough else Weather()

    def answer(self, worst):
        """The engine's own count. It charges also for replies that are lost, and some requests take their worst."""
        chance = self.chance
        used = worst if chance.random() < 0.2 else Tokens(chance.randint(1, worst.prompt), chance.randint(1, 100))
        self.used = self.used.plus(used)
        self.times.append(self.world.now)
        if self.budget and self.used.cost(self.price) > self.budget:
            self.world.abort(Broken(f"budget: {self.used.cost(self.price)} of {self.budget} is spent"))
        return Bill() if self._is_rough and chance.random() < 0.05 else Bill(*used, is_answered=True)

    def play(self, runners):
        """`runners` has each one's delay, fate and seconds of work, and perhaps its most calls at once."""
        with stand_ins.installed(self.world, self.chance, Protocol()):
            for at, (delay, *more) in enumerate(runners):
                Spender(self, f"runner{at}", *more).start(delay)
            self.world.run(limit=100 * TIMEOUT)
        return self

    def play_eight(self):
        fates = [self.chance.choice(FATES) if self._is_rough else None for _ in range(8)]
        return self.play([(self.chance.uniform(0, 3), fate, None) for fate in fates])
