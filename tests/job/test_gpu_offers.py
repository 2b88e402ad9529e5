"""Items that wait for a larger GPU, with each race in a forced order."""

import random

import pytest

from shardrun.job.protocol import layout
from shardrun.job.protocol.backlog import Backlog
from shardrun.job.protocol.failures import Failure
from shardrun.job.protocol.gpu_offers import GpuOffers
from tests.job.conftest import NAMING


class GpuRunner:
    def __init__(self, protocol, gib, names="ab", filter="all"):
        self.runner = runner = protocol.runner()
        self.gib, self.claims = gib, runner.claims
        self.gpus = GpuOffers(runner.storage, runner.peers, runner.name, filter, lambda: self.gib)
        self.backlog = Backlog(
            runner.storage, runner.outputs, runner.claims, NAMING, 0, protocol.clock, random.Random(0), self.gpus
        )
        self.look()
        self.backlog.add([("", list(names), ())])

    def look(self):
        self.gpus.look()
        self.claims.leaves_over = self.gpus.larger and self.gib

    def review(self):
        self.look()
        self.backlog.review()
        return self.backlog

    def take(self, worker=None):
        return [claim.item for claim in self.backlog.take(9, worker)]

    def hand_on(self, item):
        self.backlog.hand_on(self.claims.held.get(f"{item}.json") or self.runner.claim(item), self.gib)

    def fail(self, item, gib=0):
        self.claims.fail(
            self.claims.held.get(f"{item}.json") or self.runner.claim(item), Failure(item, "no", gpu_gib=gib)
        )


def test_an_item_climbs_three_sizes_and_its_marks_go_with_its_output(protocol):
    large, middle, small = (GpuRunner(protocol, gib, "a") for gib in (80, 40, 15))
    small.hand_on("a")
    assert not (small.review().claimable or small.backlog.settled)
    assert middle.review().claimable and middle.take() == ["a"]
    middle.hand_on("a")
    assert not (small.review().claimable or middle.review().claimable)
    large.runner.publish(*large.review().take(1))
    assert (small.review().done, protocol.files()) == (1, ["a.json"])


def test_one_runner_claims_them_first_and_only_for_its_large_worker(protocol):
    both = GpuRunner(protocol, 80, "abc")
    both.backlog.hand_on(both.runner.claim("c"), 15)
    assert [claim.item for claim in both.review().take(1, 80)] == ["c"]
    both.backlog.hand_on(both.claims.held["c.json"], 15)
    assert (both.review().few_left, both.take(15), both.take(80)) == (3, ["a", "b"], ["c"])


@pytest.mark.parametrize("leave", ["dies", "dies holding it", "withdraws", "falls silent", "loses its GPU"])
def test_the_small_runner_gets_a_last_try_once_the_large_one_is_gone(protocol, leave):
    large, small = GpuRunner(protocol, 80, "a"), GpuRunner(protocol, 15, "a")
    small.hand_on("a")
    if leave == "dies holding it":
        assert large.review().take(1)
    assert not small.review().claimable
    if leave == "withdraws":
        large.gpus.offer(0)
    elif leave == "falls silent":
        protocol.now += 60
    elif leave == "loses its GPU":
        large.gib = 15
        large.look()
    else:
        large.runner.die()
    assert small.review().claimable and small.take() == ["a"]
    assert not list((protocol.path / layout.GPUS / "80-all").iterdir())


def test_a_larger_runner_with_other_items_is_not_waited_for(protocol):
    GpuRunner(protocol, 80, "b", filter="other")
    assert GpuRunner(protocol, 15).gpus.larger == 0


def test_an_old_listing_does_not_repeat_the_try_of_an_equal_gpu(protocol):
    _, first, second = (GpuRunner(protocol, gib, "a") for gib in (80, 15, 15))
    first.hand_on("a")
    assert second.take() == []


def test_only_a_larger_gpu_reopens_a_failure_and_only_one_for_memory(protocol):
    small = GpuRunner(protocol, 15, "abcd")
    small.hand_on("b")
    for item, gib in ("a", 15), ("b", 0), ("c", 0), ("d", 15):
        small.fail(item, gib)
    (complete := protocol.path / layout.COMPLETE).touch()
    assert [GpuRunner(protocol, gib, "abcd").backlog.failed for gib in (15, 8, 0)] == [4, 4, 4]
    assert complete.exists()
    large = GpuRunner(protocol, 80, "abc")
    assert (large.backlog.failed, large.take(), complete.exists()) == (2, ["a"], False)
    assert ".d.json.failed" in protocol.files()
    large.fail("a", 80)
    assert large.review().settled
    large.runner.before("read", ".b.json.failed", lambda: pytest.fail("a record is read at every listing"))
    assert large.review().settled


def test_a_failure_does_not_settle_the_job_if_a_larger_runner_came_meanwhile(protocol):
    small = GpuRunner(protocol, 15, "a")
    assert small.take() == ["a"]
    large = GpuRunner(protocol, 80, "a")
    small.fail("a", 15)
    assert not (small.review().settled or small.backlog.claimable)
    assert large.review().take(1)


def test_two_large_runners_that_reopen_one_failure_claim_it_once(protocol):
    first, second = GpuRunner(protocol, 80, "a"), GpuRunner(protocol, 80, "a")
    GpuRunner(protocol, 15, "a").fail("a", 15)
    second.runner.before("remove", ".a.json.failed", lambda: first.review().take(1))
    assert (second.review().take(1), list(first.claims.held)) == ([], ["a.json"])


def test_many_large_runners_cost_no_more_than_one_and_many_dead_ones_time_out_together(protocol):
    large = [GpuRunner(protocol, 80, "") for _ in range(32)]
    small = GpuRunner(protocol, 15)
    for each in large:
        each.runner.heartbeat.beat()
    for _ in range(5):
        small.look()
    assert len(small.runner.peers.known) == 1
    later = GpuRunner(protocol, 15)
    while later.gpus.larger:
        protocol.now += 5
        later.look()
    assert 60 <= protocol.now <= 90
