"""`--budget` and `--rate` across runners, over many seeded schedules."""

from dataclasses import replace

import pytest

from shardrun.job.protocol import layout
from shardrun.job.protocol.ledger import Accounts
from shardrun.job.protocol.shared_record import SharedRecord
from shardrun.remote.quota import Quota
from shardrun.worker.limits.base import Workers
from tests.simulation.spending import SpendingSchedule
from tests.simulation.world import Broken

BUDGET, RATE = 100_000, 20


@pytest.mark.parametrize("seeds", [range(15), pytest.param(range(15, 100), marks=pytest.mark.slow)])
def test_eight_runners_that_are_killed_and_frozen_never_pass_the_budget(seeds):
    played = [SpendingSchedule(seed, BUDGET, is_rough=True).play_eight() for seed in seeds]
    shares = [each.used.cost(each.price) / each.budget for each in played]
    assert min(shares) < 0.9 < max(shares), "no allowance was lost, or no budget was reached"


@pytest.mark.parametrize("seed", range(4))
def test_without_faults_they_use_nearly_all_of_it(seed):
    played = SpendingSchedule(seed, BUDGET).play_eight()
    assert played.used.cost(played.price) > 0.98 * played.budget


def overwriting(self, change):
    record, key = change(self.read()), self._key(self.count)
    self._storage.put(layout.draft(self._runner, key), key, layout.dump({"record": record}), replace=True)
    return record


def taking_over_the_silent(of):
    """As claims are taken over: with one runner's allowance left out of the sum."""
    return lambda record: replace(now := of(record), allowances=dict(list(now.allowances.items())[1:]))


def free_if_unanswered(settle):
    return lambda self, request, worst, bill: settle(
        self, request, worst, replace(bill, prompt=bill.prompt or 0, completion=bill.completion or 0)
    )


@pytest.mark.parametrize(
    ("owner", "method", "sabotaged"),
    [
        (SharedRecord, "update", overwriting),
        (Accounts, "of", taking_over_the_silent(Accounts.of)),
        (Quota, "settle", free_if_unanswered(Quota.settle)),
        (Quota, "_hold", lambda self, holder, amount: self._held.update({holder: 0.0})),
    ],
)
def test_a_sabotaged_budget_is_caught(monkeypatch, owner, method, sabotaged):
    monkeypatch.setattr(owner, method, sabotaged)
    with pytest.raises(Broken, match=r"^budget: "):
        for seed in range(300):
            SpendingSchedule(seed, BUDGET, is_rough=True).play_eight()


def share_of_rate(times, start, seconds=10):
    return sum(start <= each < start + seconds for each in times) / (RATE * seconds)


@pytest.mark.parametrize("seed", range(3))
def test_three_runners_keep_just_under_the_rate_as_they_come_and_go(seed):
    times = SpendingSchedule(seed, rate=RATE).play([(0, None, 80), (10, None, 30), (20, None, 40)]).times
    shares = [share_of_rate(times, start / 2) for start in range(2, 140)]
    assert min(shares) >= 0.9 and max(shares) <= 1


@pytest.mark.parametrize("seed", range(3))
def test_the_share_of_a_runner_that_dies_is_taken_up(seed):
    times = SpendingSchedule(seed, rate=RATE).play([(0, None, 60), (0, "kill", 60), (0, "freeze", 60)]).times
    assert max(share_of_rate(times, start) for start in range(50)) <= 1
    assert share_of_rate(times, 49) >= 0.9


@pytest.mark.parametrize("seed", range(3))
def test_what_a_slow_runner_cannot_use_goes_to_the_others(seed):
    times = SpendingSchedule(seed, rate=RATE).play([(0, None, 60, 1), (0, None, 60)]).times
    assert share_of_rate(times, 10, 45) >= 0.9 and max(share_of_rate(times, start) for start in range(50)) <= 1


def test_a_rate_that_is_not_shared_is_caught(monkeypatch):
    monkeypatch.setattr(Workers, "is_gone", lambda self, worker: True)
    assert share_of_rate(SpendingSchedule(0, rate=RATE).play([(0, None, 20)] * 3).times, 5) > 1
