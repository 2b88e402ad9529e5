"""What many runners cost, in operations and in virtual time. `python -m benchmarks --only scale` has a thousand."""

import pytest

from shardrun.config.settings import DEFAULT_STALE_AFTER
from tests.simulation.crowd import Crowd


def test_the_operations_for_an_item_do_not_grow_with_the_runners():
    few, many = (Crowd(runners, 20 * runners, per_folder=20, start=0.1).play() for runners in (8, 64))
    assert many.per_item < 1.25 * few.per_item, (few.operations, many.operations)


@pytest.mark.slow
def test_a_crowd_takes_over_soon_after_the_timeout():
    outcome = Crowd(40, 200, per_folder=50, deaths=[6.0] * 4, start=1.0).play()
    assert outcome.takeovers and outcome.slowest_takeover < 1.25 * DEFAULT_STALE_AFTER
    assert outcome.complete < 6 + 1.5 * DEFAULT_STALE_AFTER
