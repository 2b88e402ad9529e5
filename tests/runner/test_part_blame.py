"""Which parts of a piece end as errors, and which machines are blamed in their place."""

import pytest

from shardrun.errors import EverythingFailedError, UnfinishedError
from tests.runner.piece_pool import PiecePool


def pieces(*natures):
    return {f"piece-{at}": [(each, None)] for at, each in enumerate(natures)}


def failed(pool, item="piece-0"):
    return [at for at, line in enumerate(pool.files[item]) if "error" in line]


@pytest.mark.parametrize("nature", ["crash", "hang", "sticky"])
def test_parts_that_end_their_worker_cost_their_own_lines_and_their_batch_one_more_call(nature):
    natures = ["good", "bad", *["good"] * 10, nature, *["good"] * 10, nature]
    with PiecePool(pieces(natures), retries=0, timeout=1.0) as pool:
        assert failed(pool.run()) == [1, 12, 23]
    assert [pool.runs[0, at] for at in range(12)] == [1] * 12
    assert max(pool.runs[0, at] for at in range(13, 23)) == 2


def test_a_leak_blames_no_part():
    with PiecePool(pieces(["leak"] * 26), retries=0) as pool:
        assert failed(pool.run()) == []


def test_a_run_of_fatal_parts_is_saved_once_a_canary_has_passed():
    with PiecePool(pieces(["good", *["crash"] * 12]), retries=0) as pool:
        pool.run(until=lambda: pool.tickets.pieces.failed >= 8)
        assert not pool.files
        assert failed(pool.run()) == list(range(1, 13))


@pytest.mark.parametrize("nature", ["bad", "crash", "offline"])
def test_a_job_in_which_every_part_fails_publishes_and_saves_nothing(nature):
    with PiecePool(pieces([nature] * 20, [nature] * 20), retries=0) as pool:
        assert isinstance(pool.run().error, EverythingFailedError)
    assert (pool.files, pool.failures, pool.tickets.pieces.failed) == ({}, {}, 0)


def test_many_pieces_of_bad_parts_do_not_pass_for_a_broken_machine():
    with PiecePool(pieces(*[["bad"] * 20] * 9, ["good"] * 20)) as pool:
        assert (pool.run().error, len(pool.files), pool.tickets.pieces.failed) == (None, 10, 180)


def test_a_broken_worker_blames_none_of_the_parts_that_it_takes_over():
    with PiecePool(pieces(["good"] * 40)) as pool:
        pool.run(until=lambda: pool.tickets.pieces.done >= 8)
        pool.living[0].kill()
        pool.machines["gpu0"] = "raises"
        assert isinstance(pool.run().error, UnfinishedError)
    assert (pool.files, pool.tickets.pieces.failed) == ({}, 0)


@pytest.mark.parametrize("end", ["crash", "hang"])
def test_a_whole_that_ends_its_worker_as_it_is_cut_fails_alone(end):
    script = [(["good"] * 2, None), (["good", "good", "crash", "crash"], end), (["good"] * 3, None)]
    with PiecePool({"piece-0": script}, retries=0, timeout=1.0) as pool:
        lines = pool.run().files["piece-0"]
    assert [line["whole"] for line in lines if "result" in line and line["whole"] != 1] == [0, 0, 2, 2, 2]
    assert [line["whole"] for line in lines if "part" not in line] == [1]


def test_a_line_that_has_moved_leaves_its_old_number_free_for_an_error():
    script = [(["good", "offline", "offline", "good"], "crash"), (["bad", "crash"], None)]
    scripts = {"piece-0": [([], "crash")], "piece-1": [([], "hang")], "piece-2": script}
    with PiecePool(scripts, gpus=2, per_gpu=2, retries=2, timeout=1.0) as pool:
        lines = pool.run().files["piece-2"]
    assert [(line["whole"], line["part"]) for line in lines if "result" in line] == [(0, 0), (0, 3)]
