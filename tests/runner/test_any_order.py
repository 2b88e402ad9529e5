"""Whatever the items do and in whatever order events arrive, the rules in `pool.py` and `piece_pool.py` hold."""

import sys
from dataclasses import replace

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

from shardrun.errors import UnfinishedError, UsageError
from shardrun.runner import actions
from shardrun.runner.evidence import Health
from shardrun.runner.failure_policy import FailurePolicy
from shardrun.runner.piece_tracker import PieceTracker
from shardrun.runner.slot import SlotState
from shardrun.worker.messages import Crowded, Done
from tests.runner.piece_pool import PiecePool
from tests.runner.pool import Broken, Pool, named, require

STRETCHES = st.lists(
    st.tuples(
        st.sampled_from(["good", "good", "bad", "bad", "crash", "hang", "sticky", "poison", "changing"]),
        st.sampled_from([1, 1, 2, 5, 25]),
    ),
    min_size=1,
    max_size=5,
)
PARTS = st.tuples(
    st.sampled_from(["good", "good", "good", "bad", "bad", "crash", "hang", "sticky", "leak", "offline"]),
    st.sampled_from([1, 1, 1, 2, 9]),
)
WHOLES = st.tuples(st.lists(PARTS, max_size=3), st.sampled_from([None, None, None, None, "bad", "crash", "hang"]))
PIECES = st.lists(st.lists(WHOLES, min_size=1, max_size=2), min_size=1, max_size=3)
ANY = st.integers(0, 5)


class Run(RuleBasedStateMachine):
    policy = FailurePolicy
    pool = None

    @initialize(stretches=STRETCHES, gpus=st.integers(1, 2), per_gpu=st.integers(1, 2), before=ANY, retries=ANY)
    def start(self, stretches, gpus, per_gpu, before, retries):
        items = [f"{kind}-{at}-{each}" for at, (kind, count) in enumerate(stretches) for each in range(count)]
        done = named(good=before % 3)
        self.pool = Pool(items, gpus, per_gpu, done, self.policy, retries=retries % 3, timeout=1.0)
        self.items = items

    def worker(self, pick):
        living = [] if self.pool.error else self.pool.living
        return living[pick % len(living) :][:1] if living else []

    @rule(pick=ANY)
    def a_worker_takes_a_step(self, pick):
        for worker in self.worker(pick):
            worker.step()

    @rule()
    def an_event_arrives(self):
        if self.pool.events and not self.pool.error:
            self.pool.deliver()

    @rule()
    def items_are_claimed(self):
        self.pool.claim()

    @rule(seconds=st.sampled_from([0.1, 0.6]), share=st.sampled_from([None, 1]))
    def time_passes(self, seconds, share):
        self.pool.wait(seconds, share)

    @rule(rounds=st.integers(1, 12))
    def all_goes_on_for_a_while(self, rounds):
        for _ in range(rounds):
            self.pool.round()
            self.note_the_states()

    @rule(pick=ANY)
    def a_worker_is_killed(self, pick):
        for worker in self.worker(pick):
            worker.kill()

    @rule(pick=ANY)
    def a_worker_needs_its_gpu_to_itself(self, pick):
        for worker in self.worker(pick):
            worker.post(Crowded())

    @rule(gpu=st.integers(0, 1), how=st.sampled_from([None, None, "raises", "crashes", "unloadable"]))
    def a_gpu_breaks_or_recovers(self, gpu, how):
        self.pool.machines[f"gpu{gpu}"] = how

    @rule()
    def the_inputs_of_finished_items_are_deleted(self):
        self.pool.deleted.update(self.pool.outputs)

    @invariant()
    def the_counts_agree(self):
        pool = self.pool
        on_their_way = sum(len(getattr(event, "claims", ())) for event in pool.events)
        require(pool.tickets.held + on_their_way == len(pool.held), "lost: the count of held tickets is off")

    @invariant()
    def note_the_states(self):
        for slot in self.pool.supervisor.slots:
            self.seen.update((slot.state, self.pool.policy.health(slot.number), type(self.pool.error)))

    def teardown(self):
        if pool := self.pool:
            with pool:
                if sys.exception() is None and not pool.run(until=self.note_the_states).error:
                    require(sorted([*pool.done, *pool.failures]) == sorted(self.items), "lost: an item is not settled")


class RunOfPieces(Run):
    @initialize(pieces=PIECES, gpus=st.integers(1, 2), per_gpu=st.integers(1, 2), before=ANY, retries=ANY)
    def start(self, pieces, gpus, per_gpu, before, retries):
        scripts = {
            f"piece-{at}": [([kind for kind, count in parts for _ in range(count)], end) for parts, end in wholes]
            for at, wholes in enumerate(pieces)
        }
        done = named(good=before % 3)
        self.pool = PiecePool(scripts, gpus, per_gpu, done, self.policy, retries=retries % 3, timeout=1.0)
        self.items = list(scripts)

    @rule()
    def checkpoints_fall_due(self):
        self.pool.write_checkpoints()


def explore(policy, examples, run=Run, **more):
    machine = type("Run", (run,), {"policy": policy, "seen": set()})
    common = {"derandomize": True, "database": None, "deadline": None, "suppress_health_check": list(HealthCheck)}
    run_state_machine_as_test(
        machine, settings=settings(max_examples=examples, report_multiple_bugs=False, **common, **more)
    )
    return machine.seen


def test_the_rules_hold_in_any_order():
    never_seen = {*Health, *SlotState, UsageError, UnfinishedError} - explore(FailurePolicy, 300)
    assert never_seen <= {SlotState.EMPTY}, "too gentle"


def test_the_rules_for_pieces_hold_in_any_order():
    assert {Health.DOUBTED, Health.SUSPECT, SlotState.FAULTED, UnfinishedError} <= explore(
        FailurePolicy, 150, RunOfPieces
    )


@pytest.mark.slow
@pytest.mark.parametrize("run", [Run, RunOfPieces])
def test_the_rules_hold_in_many_more_orders(run):
    explore(FailurePolicy, 600, run, stateful_step_count=80)


class LosesTickets(FailurePolicy):
    def on_exit(self, in_flight):
        return super().on_exit(in_flight[:1])


class DoublesTickets(FailurePolicy):
    def _on_failure(self, slot, ticket, failed):
        return [*super()._on_failure(slot, ticket, failed), actions.Requeue([ticket])]


class BlamesAmongOthers(FailurePolicy):
    def on_crash(self, slot, in_flight, cause, at):
        return super().on_crash(slot, in_flight[:1], cause, at) + self.on_exit(in_flight[1:])


class CountsCanaries(FailurePolicy):
    def _on_canary(self, slot, canary, outcome):
        return [actions.MarkDone([(canary, outcome)])] if isinstance(outcome, Done) else []


class NeverGivesUp(FailurePolicy):
    def _blame(self, slot, ticket, cause, at):
        return super()._blame(slot, replace(ticket, attempts=-1), cause, at)


class KeepsARetiredSlotsTickets(FailurePolicy):
    def on_retired(self, slot):
        return super().on_retired(slot)[:0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "broken"),
    [
        (LosesTickets, "ends"),
        (DoublesTickets, "doubled"),
        (BlamesAmongOthers, "alone"),
        (CountsCanaries, "canary"),
        (NeverGivesUp, "ends"),
        (KeepsARetiredSlotsTickets, "ends"),
    ],
)
def test_a_sabotaged_policy_is_caught(policy, broken):
    with pytest.raises(Broken, match=f"^{broken}: "):
        explore(policy, 1000, phases=[Phase.generate])


class SavesErrorsAtOnce(FailurePolicy):
    def on_part_failed(self, ticket, error):
        return super().on_part_failed(ticket, error._replace(is_repeat=True))


class TakesAnyResultAsProofOfTheNetwork(FailurePolicy):
    def on_part_failed(self, ticket, error):
        return super().on_part_failed(ticket, error._replace(doubts_network=False))


class HoldsErrorsOfDeadWorkers(FailurePolicy):
    def __init__(self, retries):
        super().__init__(retries)
        self._errors.drop = lambda tickets: None


class TrustsAnUntestedMachine(FailurePolicy):
    def _on_failure(self, slot, ticket, failed):
        return super()._on_failure(slot, ticket, failed._replace(at=float("-inf")))


class ForgetsErrors(FailurePolicy):
    def on_parts_done(self, slot, ticket):
        return super().on_parts_done(slot, ticket)[:0]


class BlamesAPartInABatch(FailurePolicy):
    def _blame_a_part(self, slot, ticket, cause, at):
        return super()._blame_a_part(slot, replace(ticket, alone=True, unbatched_below=cause.part + 1), cause, at)


class BlamesAPartInAUsedWorker(FailurePolicy):
    def _blame_a_part(self, slot, ticket, cause, at):
        self._slots[slot].process_has_succeeded = False
        return super()._blame_a_part(slot, ticket, cause, at)


class NeverGivesUpAPart(FailurePolicy):
    def _blame_a_part(self, slot, ticket, cause, at):
        return super()._blame_a_part(slot, replace(ticket, alone=False), cause, at)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "broken"),
    [
        (SavesErrorsAtOnce, "early"),
        (TakesAnyResultAsProofOfTheNetwork, "early"),
        (HoldsErrorsOfDeadWorkers, "early"),
        (TrustsAnUntestedMachine, "untested"),
        (ForgetsErrors, "(again|counted)"),
        (BlamesAPartInABatch, "fresh"),
        (BlamesAPartInAUsedWorker, "fresh"),
        (NeverGivesUpAPart, "ends"),
    ],
)
def test_a_policy_that_is_sabotaged_for_pieces_is_caught(policy, broken):
    with pytest.raises(Broken, match=f"^{broken}: "):
        explore(policy, 1000, RunOfPieces, phases=[Phase.generate], stateful_step_count=8)


def test_a_tracker_that_keeps_unsaved_lines_from_the_next_worker_is_caught(monkeypatch):
    monkeypatch.setattr(PieceTracker, "with_unsaved_lines", lambda self, ticket: ticket)
    with pytest.raises(Broken, match=r"^again: "):
        explore(FailurePolicy, 1000, RunOfPieces, phases=[Phase.generate], stateful_step_count=8)
