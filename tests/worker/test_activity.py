import random

from shardrun.config.settings import MOST_CONCURRENCY
from shardrun.worker.activity import ActivityBoard


def test_the_runner_sees_just_the_calls_that_are_in_flight():
    board, chance = ActivityBoard(), random.Random(0)
    assert board.read() == []
    board.show(1, 7, "load", whole=3)
    board.show_batch({5: 9})
    rows = {ticket: board.show_call(ticket, 0) for ticket in range(10, 10 + MOST_CONCURRENCY)}
    assert [each.ticket for each in board.read()] == [1, *rows]

    left = sorted({min(rows), max(rows), *chance.sample(list(rows), 20)})
    for ticket in rows.keys() - left:
        board.clear_call(rows[ticket])
    assert [each[1:] for each in board.read()] == [(1, 7, "load", 3), *((each, 0, "predict", -1) for each in left)]
    assert board.in_calls() == {1: 7, 5: 9} | dict.fromkeys(left, 0)
