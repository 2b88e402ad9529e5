"""The limit against a server in virtual time."""

import heapq
import random
from collections import deque

import pytest

from shardrun.remote.concurrency_limit import ConcurrencyLimit


def simulate(limit, slots, seconds, refuses=lambda now, in_flight: False, spread=0.0, until=120):
    """Return how full the slots were in the last half, and the number of refusals."""
    chance, running, queued = random.Random(0), [], deque()
    now = busy = refusals = 0
    while now < until:
        while now >= limit.paused_until and (beside := len(running) + len(queued)) < limit.calls:
            if refuses(now, beside):
                refusals += 1
                limit.on_refusal(now, beside, None)
            else:
                queued.append((now, beside))
        while queued and len(running) < slots:
            heapq.heappush(running, (now + seconds * chance.uniform(1 - spread, 1 + spread), *queued.popleft()))
        then = min([*(each[0] for each in running[:1]), *[limit.paused_until] * (limit.paused_until > now)])
        busy, now = busy + len(running) * (then - now) * (now >= until / 2), then
        if running and running[0][0] <= now:
            limit.on_answer(now, *heapq.heappop(running)[1:])
    return busy / slots / (until / 2), refusals


@pytest.mark.parametrize("spread", [0.0, 0.3])
@pytest.mark.parametrize("slots", [128, 1000])
def test_it_fills_a_server_without_flooding_it(slots, spread):
    limit = ConcurrencyLimit(256, 4096)
    assert simulate(limit, slots, 2.0, spread=spread)[0] > 0.98
    assert limit.calls <= 4 * slots


def test_a_stated_number_is_never_passed():
    simulate(limit := ConcurrencyLimit(10, 10), 100, 1.0)
    assert limit.calls == 10


def test_it_settles_near_what_a_server_accepts():
    full, refusals = simulate(ConcurrencyLimit(256, 4096), 20, 1.0, lambda _, in_flight: in_flight >= 20, 0.3)
    assert full > 0.8
    assert refusals < 30


def test_it_recovers_after_an_outage_and_asks_seldom_during_it():
    full, refusals = simulate(ConcurrencyLimit(256, 4096), 128, 1.0, lambda now, _: 10 < now < 35, 0.3)
    assert full > 0.98
    assert refusals < 10


def test_timeouts_leave_as_many_as_were_answered_in_time():
    limit = ConcurrencyLimit(256, 4096)
    for _ in range(200):
        limit.on_timeout(60.0)
    limit.on_answer(61.0, 60.0, 55)
    assert limit.calls == 56
