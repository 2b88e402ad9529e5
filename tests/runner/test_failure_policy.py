"""The policy alone: one event in, actions out."""

import pytest

from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.failures import Failure
from shardrun.runner import actions
from shardrun.runner.evidence import STREAK, Health
from shardrun.runner.failure_policy import FailurePolicy, PoolView
from shardrun.worker.messages import Cause, Done, Failed, Position, Ticket

END = PoolView(nothing_left=True, all_idle=True)


def ticket(number, **more):
    return Ticket(number, Claim(str(number), f"{number}.json"), **more)


def failed(number, at, parts=0):
    return ticket(number), Failed(number, Failure(str(number), "bad"), at, parts)


def crash(*suspects, item="", part=-1):
    return Cause(Failure(item, "killed"), part, dict.fromkeys(suspects, part))


def recorded(todo):
    return [action.ticket.id for action in todo if isinstance(action, actions.RecordFailure)]


def requeued(todo):
    return [each for action in todo if isinstance(action, actions.Requeue) for each in action.tickets]


@pytest.fixture
def policy():
    policy = FailurePolicy(retries=0)
    for slot in (0, 1):
        policy.on_launch(slot, f"gpu{slot}")
    return policy


def test_a_success_confirms_only_its_own_slots_earlier_failures(policy):
    assert policy.on_outcomes(0, [failed(1, at=1.0), failed(2, at=3.0)]) == []
    assert recorded(policy.on_outcomes(1, [(ticket(3), Done(3, began=9.0))])) == []
    assert recorded(policy.on_outcomes(0, [(ticket(4), Done(4, began=2.0))])) == [1]
    assert policy.health(0) is Health.DOUBTED


def test_one_last_failure_needs_no_canary_on_a_device_that_has_worked(policy):
    policy.on_outcomes(0, [(ticket(1), Done(1, began=1.0)), failed(2, at=2.0)])
    policy.on_outcomes(1, [failed(3, at=2.0)])
    assert policy.on_idle(0, END._replace(nothing_left=False)) == []
    assert recorded(policy.on_idle(0, END)) == [2]
    assert policy.on_idle(1, END) == [actions.RunCanary(1, "1")]


def test_only_the_tickets_in_a_call_run_alone_until_a_crash_goes_unexplained(policy):
    held = [ticket(1), ticket(2), ticket(3)]
    again = requeued(policy.on_crash(0, held, crash(2), 1.0))
    assert [(each.id, each.alone) for each in again] == [(2, True), (1, False), (3, False)]
    assert all(each.alone for each in requeued(policy.on_crash(0, held, crash(2), 2.0)))
    assert held == [ticket(1), ticket(2), ticket(3)]


@pytest.mark.parametrize("cause", [crash(), crash(1, item="the one before")])
def test_a_ticket_that_may_not_have_run_is_not_blamed_the_first_time(policy, cause):
    [again] = requeued(policy.on_crash(0, [ticket(1)], cause, 1.0))
    assert (again.alone, again.attempts, policy.health(0)) == (True, 0, Health.TRUSTED)
    assert policy.on_crash(0, [again], cause, 2.0) == []
    assert policy.health(0) is Health.DOUBTED


def test_a_row_is_given_up_only_once_it_has_run_by_itself_in_a_fresh_worker(policy):
    [piece] = requeued(policy.on_crash(0, [ticket(1, piece="rows")], crash(1, part=5), 1.0))
    assert (piece.alone, piece.unbatched_below, piece.fatal) == (True, 6, None)
    policy.on_parts_done(1, ticket(2))
    [piece] = requeued(policy.on_crash(1, [piece], crash(1, part=5), 2.0))
    assert piece.fatal is None
    policy.on_launch(1, "gpu1")
    [piece] = requeued(policy.on_crash(1, [piece], crash(1, part=5), 3.0))
    assert piece.fatal == {Position(5): "killed"}


def test_a_piece_fails_whole_only_if_a_fresh_worker_dies_in_none_of_its_rows(policy):
    piece = ticket(1, piece="rows", alone=True)
    policy.on_parts_done(0, piece)
    [piece] = requeued(policy.on_crash(0, [piece], crash(1), 1.0))
    policy.on_launch(0, "gpu0")
    assert policy.on_crash(0, [piece], crash(1), 2.0) == []
    assert policy.health(0) is Health.DOUBTED


def test_a_piece_of_bad_rows_runs_again_to_be_published(policy):
    policy.on_outcomes(0, [failed(1, at=1.0, parts=STREAK)])
    assert policy.health(0) is Health.SUSPECT
    assert [each.errors_stand for each in requeued(policy.on_outcomes(0, [(ticket(2), Done(2, began=2.0))]))] == [True]


def test_probes_that_arrive_for_a_retired_slot_go_to_the_others(policy):
    policy.on_outcomes(0, [failed(1, at=1.0)])
    assert policy.on_idle(0, END) == [actions.RequestProbes(0, 8)]
    assert policy.on_unusable(0, "gone", True) == [actions.Retire(0, "gone"), actions.Release([ticket(1)])]
    assert requeued(policy.on_probes(0, [ticket(2)])) == [ticket(2)]
