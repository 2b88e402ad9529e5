"""Virtual time. Tasks are greenlets, and one runs until it sleeps, so a seed decides the whole order of events."""

import heapq
import itertools
from dataclasses import dataclass

from greenlet import getcurrent, greenlet


class Broken(AssertionError):
    """A promise was not kept. The message starts with its name."""


@dataclass(eq=False)
class Process:
    """Tasks that are frozen and killed together."""

    dead: bool = False
    frozen_until: float = 0.0


class World:
    def __init__(self):
        self.now = 0.0
        self._due = []
        self._order = itertools.count()
        self._loop = getcurrent()
        self._tasks = []

    def spawn(self, process, function, delay=0.0):
        task = greenlet(function, self._loop)
        task.process = process
        self._tasks.append(task)
        self._wake(task, self.now + delay)

    def sleep(self, seconds):
        self._wake(getcurrent(), self.now + seconds)
        self._loop.switch()

    def gather(self, call, values):
        """What a pool of threads does: call for all the values at once, and wait for the last."""
        waiter, results = getcurrent(), {}

        def one(at):
            results[at] = call(values[at])
            if len(results) == len(values):
                self._wake(waiter, self.now)

        for at in range(len(values)):
            self.spawn(waiter.process, lambda at=at: one(at))
        self._loop.switch()
        return [results[at] for at in range(len(values))]

    def run(self, limit):
        """Run until every task has returned or died."""
        try:
            while self._due:
                self.now, _, task = heapq.heappop(self._due)
                if self.now > limit:
                    raise Broken("finished: the runners go on for ever")
                if task.process.dead:
                    continue
                if task.process.frozen_until > self.now:
                    self._wake(task, task.process.frozen_until)
                else:
                    task.switch()
        finally:
            while self._tasks:
                self._tasks.pop().throw()  # a suspended greenlet is never collected

    def _wake(self, task, when):
        heapq.heappush(self._due, (when, next(self._order), task))
