"""A gate's limit, against a server in virtual time."""

import heapq
import itertools
import math
import random
from collections import deque

import pytest

from shardrun.errors import UnavailableError
from shardrun.remote.concurrency_limit import ConcurrencyLimit
from shardrun.remote.gate import Call, Gate


def simulate(gate, slots, seconds, refuses=lambda now, in_flight: False, spread=0.0, until=120):
    """Return how full the slots were in the last half, and the number of refusals."""
    chance, serials, running, queued = random.Random(0), itertools.count(), [], deque()
    now = busy = refusals = 0
    while now < until:
        while gate.has_room(now):
            gate.start(call := Call(None), now)
            if refuses(now, call.beside):
                refusals += 1
                gate.release(call)
                gate.on_failure(call, UnavailableError("Busy."), now)
            else:
                queued.append(call)
        while queued and len(running) < slots:
            end = now + seconds * chance.uniform(1 - spread, 1 + spread)
            heapq.heappush(running, (end, next(serials), queued.popleft()))
        then = min(running[0][0] if running else math.inf, gate.paused_until if gate.paused_until > now else math.inf)
        busy, now = busy + len(running) * (then - now) * (now >= until / 2), then
        if running and running[0][0] <= now:
            gate.release(call := heapq.heappop(running)[2])
            gate.on_answer(call, now)
    return busy / slots / (until / 2), refusals


@pytest.mark.parametrize("spread", [0.0, 0.3])
@pytest.mark.parametrize("slots", [128, 1000])
def test_it_fills_a_server_without_flooding_it(slots, spread):
    gate = Gate(256, 4096)
    assert simulate(gate, slots, 2.0, spread=spread)[0] > 0.98
    assert gate.limit.calls <= 4 * slots


def test_a_stated_number_is_never_passed():
    simulate(gate := Gate(10, 10), 100, 1.0)
    assert gate.limit.calls == 10


def test_it_settles_near_what_a_server_accepts():
    full, refusals = simulate(Gate(256, 4096), 20, 1.0, lambda _, in_flight: in_flight >= 20, 0.3)
    assert full > 0.8
    assert refusals < 30


def test_it_recovers_after_an_outage_and_asks_seldom_during_it():
    full, refusals = simulate(Gate(256, 4096), 128, 1.0, lambda now, _: 10 < now < 35, 0.3)
    assert full > 0.98
    assert refusals < 10


def test_timeouts_leave_as_many_as_were_answered_in_time():
    limit = ConcurrencyLimit(256, 4096)
    for _ in range(200):
        limit.on_timeout(60.0)
    limit.on_answer(61.0, 60.0, 55)
    assert limit.calls == 56
