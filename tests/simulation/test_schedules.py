"""The promises over many seeded schedules. `Schedule(SEED).play()` repeats one."""

from collections import Counter

import pytest

from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claims
from shardrun.job.protocol.completion import Completion, mark_incomplete
from shardrun.job.protocol.outputs import Outputs
from shardrun.job.protocol.peers import Peers
from shardrun.job.protocol.session import Session
from shardrun.runner.claimer import Claimer
from tests.simulation.memory import Weather
from tests.simulation.runners import CUT_OFF, STOPPED, Protocol, Schedule
from tests.simulation.world import Broken, play_for


def play(seeds, **options):
    seen = Counter()
    for seed in seeds:
        try:
            schedule = Schedule(seed, **options).play()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        seen.update({runner.code for runner in schedule.runners.values()})
        seen += schedule.seen
        seen["takeover"] += bool(schedule.referee.takeovers)
        seen["twice"] += any(len(runners) > 1 for runners in schedule.referee.computed.values())
    return seen


def test_the_promises_hold_whatever_the_order():
    seen = play(range(600))
    killed = None
    endings = (0, 1, STOPPED, CUT_OFF, killed)
    events = ("takeover", "twice", "release", "probes", "retry", "complete", "marked but not complete")
    assert all(seen[what] > 12 for what in (*endings, *events)), f"too gentle: {seen}"


@pytest.mark.slow
@pytest.mark.parametrize("first", range(600, 6600, 3000))
def test_the_promises_hold_over_many_more_schedules(first):
    play(range(first, first + 3000))


@pytest.mark.parametrize("count", [60, pytest.param(400, marks=pytest.mark.slow)])
def test_the_promises_hold_when_runners_share_their_reviews(count):
    seen = play(range(count), is_crowded=lambda runner: runner != "r2")
    assert seen["takeover"] and seen["retry"], f"too gentle: {seen}"


def test_a_seed_repeats_its_schedule():
    for seed in range(20):
        first, second = Schedule(seed).play(), Schedule(seed).play()
        assert (first.world.now, first.referee.published) == (second.world.now, second.referee.published)
        assert first.chance.getstate() == second.chance.getstate()


class NoSecondLook(Claims):
    def _second_look(self, claim, previous):
        return True


class NoReRead(Claims):
    """It takes over from the owner that it read before it found that runner gone."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self._read = {}

    def holder(self, output, numbers):
        self._read[output] = super().holder(output, numbers)
        return self._read[output]

    def take_over(self, item, output, numbers):
        return self.acquire(item, output, self._read[output])

    def _still_names(self, output, holder):
        return True


class ReplacingPublish(Outputs):
    def _install(self, draft, output):
        return self._storage.publish(draft, output, replace=True)


class WritingInPlace(Outputs):
    def _install(self, draft, output):
        return self._storage.create(output, self._storage.read(draft))


class LookingBeforeClaiming(Claims):
    def acquire(self, item, output, previous=None):
        return None if self._outputs.exists(output) else super().acquire(item, output, previous)


class TrustingOneBadRead(Peers):
    def is_gone(self, runner):
        return super().is_gone(runner) or self.known[runner].unreadable_since is not None


class TrustingFileTimes(Peers):
    def is_gone(self, runner):
        info = self._storage.info(layout.heartbeat(runner))
        return super().is_gone(runner) or bool(info and info.modified < 2**30)


class NeverTakingOver(Claims):
    def is_gone(self, output, holder):
        return False


class NeverSweeping(Outputs):
    def sweep(self, folder, survey):
        pass


class NeverReviewing(Claimer):
    def _review(self):
        pass


class SkippingTheFirstBeat(Session):
    def start_heartbeat(self):
        if not self.has_heartbeat:
            self._heartbeat.beat = lambda: None
            super().start_heartbeat()
            del self._heartbeat.beat


class FallingSilent(Session):
    """The runners that finish the job still beat, since one whose own beat is late judges no one."""

    def _keep_beating(self):
        if self.id in ("r0", "later"):
            super()._keep_beating()


class NeverAnnouncing(Completion):
    def announce(self, selection):
        mark_incomplete(self._storage)


class CoveringEveryone(Completion):
    def _covers(self, own, record):
        return True


class CoveringNoOne(Completion):
    def _covers(self, own, record):
        return record.key == self._own


class TakingFailuresAsFinal(Completion):
    def finish(self, selection, failed, outputs):
        return super().finish(selection, [], outputs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "sabotaged", "promise"),
    [
        ("claims", NoSecondLook, "once"),
        ("outputs", ReplacingPublish, "kept"),
        ("outputs", WritingInPlace, "whole"),
        ("claims", LookingBeforeClaiming, "once"),
        ("peers", TrustingOneBadRead, "once"),
        ("peers", TrustingFileTimes, "once"),
        ("claims", NeverTakingOver, "finished"),
        ("outputs", NeverSweeping, "tidy"),
        ("claimer", NeverReviewing, "finished"),
        ("session", SkippingTheFirstBeat, "order"),
        ("session", FallingSilent, "once"),
        ("completion", NeverAnnouncing, "complete"),
        ("completion", CoveringEveryone, "complete"),
        ("completion", CoveringNoOne, "complete"),
        ("completion", TakingFailuresAsFinal, "complete"),
    ],
)
def test_a_sabotaged_protocol_is_caught(part, sabotaged, promise):
    with pytest.raises(Broken, match=f"^{promise}: "):
        for seed in range(10000):
            play_for(promise, Schedule(seed, Protocol(**{part: sabotaged})).play)


def test_a_takeover_without_a_re_read_is_caught():
    """Its race needs a runner that lets go and ends, while two others want its item.

    About one schedule in 1,500 has that, so the search starts at a seed that did. If this test turns slow, the order of
    calls has changed: start at the seed that it prints.
    """
    with pytest.raises(Broken, match=r"^once: "):
        for seed in range(3812, 20000):
            schedule = Schedule(seed, Protocol(claims=NoReRead))
            schedule.weather, schedule.filters, schedule.retries = Weather(slow=0.05), [()], 0
            schedule.play(["stop"])
    print("caught at seed", seed)
