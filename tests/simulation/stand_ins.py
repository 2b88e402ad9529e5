"""Threads, locks, queues and clocks on the world's tasks, and the patches that make the real code use them."""

import contextlib
import queue
import random
from collections import deque
from functools import partial, partialmethod
from types import SimpleNamespace

import pytest

from shardrun.job.content import file_check, records
from shardrun.job.ops import reset
from shardrun.job.protocol import claims, layout, runners, session
from shardrun.job.protocol.heartbeat import Heartbeat
from shardrun.job.protocol.peers import Peers
from shardrun.job.shared_backlog import SharedBacklog
from shardrun.job.sinks import checkpoint_writer
from shardrun.runner import claimer, piece_tracker, recorder, ticket_queue
from shardrun.runner.metrics import peer_stats


class Event:
    def __init__(self, world):
        self._world, self._waiters, self._set = world, [], False

    def is_set(self):
        return self._set

    def set(self):
        self._set = True
        self._world.notify(self._waiters)

    def wait(self, timeout=None):
        return self._world.wait_for(self.is_set, self._waiters, timeout)


class Lock:
    def __init__(self, world):
        self._world, self._waiters, self._held = world, [], False

    def __enter__(self):
        self._world.wait_for(lambda: not self._held, self._waiters)
        self._held = True

    def __exit__(self, *_):
        self._held = False
        self._world.notify(self._waiters)


class Queue:
    def __init__(self, world):
        self._world, self._waiters, self._items = world, [], deque()

    def put(self, item):
        self._items.append(item)
        self._world.notify(self._waiters)

    def get(self, block=True, timeout=None):
        if not self._world.wait_for(self._items.__len__, self._waiters, timeout if block else 0):
            raise queue.Empty
        return self._items.popleft()

    def get_nowait(self):
        return self.get(block=False)


def start_thread(world, name, target, on_error=None):
    ended = Event(world)

    def run():
        try:
            target()
        except Exception as error:
            if on_error is None:
                raise
            on_error(error)
        ended.set()

    world.spawn(world.process, run, world.latency())
    return SimpleNamespace(join=ended.wait)


class LocalLocks:
    def __init__(self, world):
        self._world, self._holders = world, {}

    @contextlib.contextmanager
    def hold(self, runner):
        self._holders[runner] = self._world.process
        yield
        del self._holders[runner]

    def is_held(self, runner):
        holder = self._holders.get(runner)
        return not holder.dead if holder and holder.host == self._world.process.host else None


@contextlib.contextmanager
def installed(world, chance, protocol):
    time = SimpleNamespace(monotonic=world.clock, time=world.clock)
    threading = SimpleNamespace(Lock=partial(Lock, world), Event=partial(Event, world))
    locks = LocalLocks(world)
    stand_ins = {
        claimer: {
            "time": time,
            "queue": SimpleNamespace(SimpleQueue=partial(Queue, world), Empty=queue.Empty),
            "start_thread": partial(start_thread, world),
            "SharedBacklog": partial(SharedBacklog, clock=world.clock, chance=chance),
        },
        session: {
            "time": time,
            "threading": threading,
            "start_thread": partial(start_thread, world),
            "local_lock": locks,
            "Heartbeat": partial(Heartbeat, clock=world.clock),
            "Peers": partial(protocol.peers, is_held=locks.is_held),
            "Claims": protocol.claims,
        },
        reset: {
            "Peers": partial(protocol.peers, stopwatch=world.clock, is_held=locks.is_held),
            "new_runner_id": lambda: "retry",
        },
        recorder: {
            "threading": threading,
            "start_thread": partial(start_thread, world),
            "RecordWriter": partial(records.RecordWriter, clock=world.clock),
        },
        piece_tracker: {"threading": threading, "start_thread": partial(start_thread, world)},
        ticket_queue: {"time": time},
        records: {"threading": threading},
        file_check: {"time": time},
        runners: {"time": time, "local_lock": locks},
        checkpoint_writer: {"time": time, "threading": threading},
        Peers: {"wait_for_verdicts": partialmethod(Peers.wait_for_verdicts, world.sleep)},
        claims: {"threading": threading},
        peer_stats: {"time": time},
        layout: {"_chance": random.Random(chance.random())},
    }
    with pytest.MonkeyPatch.context() as patch:
        for module, names in stand_ins.items():
            for name, stand_in in names.items():
                patch.setattr(module, name, stand_in)
        yield patch
