"""A file that is a piece by itself: its digest says which saved lines are its own."""

import pytest

from shardrun.inputs.version import Version
from shardrun.worker.messages import Done, Position, Resumed, Returned
from shardrun.worker.work.base import MOST_CHANGES
from tests.worker.piece_bench import Bench, Words


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path, Words())
    bench.one_file("one two three")
    return bench


def test_the_runner_is_told_its_digest_and_it_goes_on_where_it_stopped(bench):
    bench.stop_after(2)
    assert bench.journal[0] == Resumed(1, (0, 0, ()), 0, bench.digest("a"))
    assert (type(bench.run()), bench.handler.calls) == (Done, ["three"])
    assert bench.lines() == [{"part": at, "result": word} for at, word in enumerate(["ONE", "TWO", "THREE"])]


@pytest.mark.parametrize(("text", "calls"), [(None, ["three"]), ("new words", ["new", "words"])])
def test_the_lines_in_its_ticket_count_only_for_the_version_that_they_are_from(bench, text, calls):
    work = bench.begin()
    bench.step(work), bench.step(work)
    bench.piece = bench.piece._replace(plan=bench.digest("a"))
    if text:
        bench.write(a=text)
    bench.run(unsaved=b"".join(bench.records()))
    assert bench.handler.calls == calls


def test_the_checkpoints_of_a_file_that_was_replaced_are_not_used(bench):
    bench.stop_after(2)
    bench.write(a="new")
    bench.run()
    assert bench.results() == ["NEW"]


@pytest.mark.parametrize("cannot_be_cut", [False, True])
def test_a_file_that_changes_while_it_runs_is_handed_back_even_if_it_seemed_damaged(bench, cannot_be_cut):
    bench.handler.cut_stops_at["three"] = ValueError("cut off") if cannot_be_cut else None
    bench.step(work := bench.begin())
    bench.write(a="new")
    assert (bench.complete(work), bench.file.exists()) == (Returned(1, bench.version("a"), 1), False)


def test_a_file_that_changes_every_time_fails(bench):
    bench.step(work := bench.begin(changes=MOST_CHANGES))
    bench.write(a="new")
    assert "changes whenever it is processed" in bench.complete(work).failure.error


def test_a_file_that_is_still_being_written_is_not_read(bench):
    now = bench.version("a")
    assert (bench.run(seen=Version(1, 1.0), changes=1), bench.handler.calls) == (Returned(1, now, 1), [])
    assert type(bench.run(seen=now, changes=1)) is Done


def test_a_file_that_goes_while_it_runs_is_published_and_one_that_has_gone_fails(bench):
    bench.step(work := bench.begin())
    (bench.inp / "a").unlink()
    assert (type(bench.complete(work)), bench.results()) == (Done, ["ONE", "TWO", "THREE"])
    assert "no longer in IN" in bench.run().failure.error


def test_a_file_that_cannot_be_cut_to_its_end_fails_with_no_output(bench):
    bench.handler.cut_stops_at["three"] = ValueError("cut off")
    failed = bench.run()
    assert (failed.failure.error, failed.parts, bench.file.exists()) == ("ValueError: cut off", 0, False)


def test_a_fatal_part_costs_its_line(bench):
    bench.run(fatal={Position(1): "It crashed."})
    assert bench.results() == ["ONE", None, "THREE"]


def test_a_canary_is_its_first_part_that_passed(bench):
    bench.handler.raises["one"] = ValueError("no good")
    bench.stop_after(2)
    assert (bench.run(canary=True), bench.handler.calls, bench.journal) == (Done(1, 2.0), ["two"], [])
