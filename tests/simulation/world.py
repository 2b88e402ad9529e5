"""Virtual time. Tasks are greenlets, and one runs until it waits, so a seed decides the whole order of events."""

import heapq
import itertools
import math
from dataclasses import dataclass

from greenlet import GreenletExit, getcurrent, greenlet


class Broken(AssertionError):
    """A promise was not kept. The message starts with its name."""


def play_for(promise, play, *arguments):
    """A sabotage may break other promises too, in other schedules."""
    try:
        play(*arguments)
    except Broken as error:
        if str(error).startswith(promise):
            raise


@dataclass(eq=False)
class Process:
    """Tasks that share a machine and its clock, and are frozen and killed together."""

    host: int = 0
    clock_offset: float = 0.0
    dead: bool = False
    frozen_until: float = 0.0


class World:
    def __init__(self, chance):
        self.now = 0.0
        self._chance = chance
        self._due = []
        self._order = itertools.count()
        self._loop = getcurrent()
        self._tasks = []
        self._closing = False

    @property
    def process(self):
        return getcurrent().process

    def clock(self):
        """The time as the calling task's machine tells it."""
        return self.now + getcurrent().process.clock_offset

    def spawn(self, process, function, delay=0.0):
        task = greenlet(function, self._loop)
        task.process, task.turn = process, 0
        self._tasks.append(task)
        self._wake(task, self.now + delay)

    def sleep(self, seconds):
        """Let the other tasks run for that long, or until a `notify` that this one waits for."""
        if self._closing:
            raise GreenletExit
        if seconds < math.inf:
            self._wake(getcurrent(), self.now + seconds)
        self._loop.switch()

    def wait_for(self, condition, waiters, timeout=None):
        """Sleep until the condition holds or the time is up, and say which. Whoever changes it must `notify`."""
        task, deadline = getcurrent(), math.inf if timeout is None else self.now + timeout
        while not condition():
            if deadline - self.now < 1e-9:
                return False
            waiters.append(task)
            self.sleep(deadline - self.now)
            waiters.remove(task)
        return True

    def notify(self, waiters):
        for task in waiters:
            self._wake(task, self.now + self.latency())

    def latency(self):
        """How long a thread that could run has to wait for a core."""
        luck = self._chance.random
        return luck() * (0.05 if luck() < 0.1 else 0.001)

    def abort(self, error):
        """Raise from `run`, past any `except` in the calling task."""
        self._loop.throw(error)

    def run(self, limit):
        """Run until every task has returned or died."""
        self._closing = False
        try:
            while self._due:
                when, _, task, turn = heapq.heappop(self._due)
                if task.process.dead or turn != task.turn:
                    continue
                self.now = when
                if when > limit:
                    raise Broken("finished: the runners go on for ever")
                if task.process.frozen_until > when:
                    self._wake(task, task.process.frozen_until)
                else:
                    task.turn += 1  # which cancels its other wake-ups
                    task.switch()
        finally:
            self._closing = True
            while self._tasks:
                self._tasks.pop().throw()  # a suspended greenlet is never collected
            self._due.clear()

    def _wake(self, task, when):
        heapq.heappush(self._due, (when, next(self._order), task, task.turn))
