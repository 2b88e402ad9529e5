"""A planned piece in a worker: what it tells the runner at each step, and what it publishes."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest

from shardrun.errors import StorageError, UnavailableError, UnprovenError, UsageError
from shardrun.inputs.version import Version
from shardrun.job.sinks.checkpoint_file import encode_line, encode_retry
from shardrun.worker.messages import Done, Failed, PartFailed, PartsDone, Position, Resumed, Returned
from shardrun.worker.work.base import MOST_CHANGES
from tests.worker.piece_bench import Bench, Texts, Words

BAD = ValueError("no good")


@pytest.fixture
def pack(tmp_path):
    bench = Bench(tmp_path, Texts(), pack=3)
    bench.pack(a="a", b="b", c="c")
    return bench


@pytest.fixture
def cut(tmp_path):
    bench = Bench(tmp_path, Words(), pack=3)
    bench.pack(a="a1 a2", b="b1 b2", c="c1")
    return bench


def test_each_result_is_journalled_before_it_is_finished_and_the_last_entry_publishes_in_order(pack):
    work = pack.begin()
    *parts, end = (pack.take(work) for _ in range(4))
    assert (work.exhausted, work.finish(end)) == (True, None)
    for entry in reversed(parts):
        pack.compute(entry)
    assert (pack.numbers(), [each.done for each in pack.journal]) == ([2, 1, 0], [1, 1, 1])
    assert ([work.finish(entry) for entry in parts[1:]], pack.file.exists()) == ([None, None], False)
    assert work.finish(parts[0]) == Done(1, 2.0, pack.file.stat().st_size, 0)
    assert pack.lines() == [{"item": name, "result": name.upper()} for name in "abc"]


def test_a_bad_part_costs_its_line(pack):
    pack.handler.raises["b"] = BAD
    assert (pack.run().bad_rows, pack.results()) == (1, ["A", None, "C"])
    assert [type(each) for each in pack.journal] == [PartsDone, PartFailed, PartsDone]
    assert pack.journal[1][2:] == ({"item": "b", "error": "no good"}, False, False)


def test_a_piece_of_nothing_but_errors_is_published_only_once_its_errors_stand(pack):
    pack.handler.raises = dict.fromkeys("abc", BAD)
    failed = pack.run()
    assert (failed.failure.item, failed.at, failed.parts, pack.file.exists()) == ("pack-00000", 1.0, 3, False)
    assert (pack.run(errors_stand=True).bad_rows, pack.results()) == (3, [None] * 3)


def test_saved_results_do_not_show_that_this_machine_works(pack):
    pack.stop_after(2)
    pack.handler.raises["c"] = BAD
    assert (pack.run().parts, pack.file.exists()) == (1, False)


def test_a_part_that_fails_again_after_retry_needs_no_proof(cut):
    cut.stop_after(4)
    cut.handler.raises["c1"] = UnprovenError("no route")
    assert cut.run(unsaved=encode_retry(4)).bad_rows == 1
    assert [error.is_repeat for error in cut.told(PartFailed)] == [True]


def test_doubt_of_the_network_holds_a_piece_back_although_other_parts_pass(cut):
    cut.handler.raises = {"a1": BAD, "b1": UnprovenError("no route")}
    failed = cut.run()
    assert (failed.doubts_network, failed.failure.error, cut.file.exists()) == (True, "no route", False)
    assert failed.at > 2.0, "its own results must not confirm it"
    assert [error.doubts_network for error in cut.told(PartFailed)] == [False, True]
    assert cut.run(errors_stand=True).bad_rows == 2


def test_suspected_parts_run_one_at_a_time_and_a_fatal_one_not_at_all(pack):
    work = pack.begin(unbatched_below=2, fatal={Position(1): "It crashed."})
    entries = [pack.compute(pack.take(work)) for _ in range(4)]
    assert [(each.unbatched, each.blocks_next) for each in entries[:3]] == [(True, True), (True, True), (False, False)]
    assert [work.finish(entry) for entry in entries][-1].bad_rows == 1
    assert (pack.handler.calls, pack.lines()[1]) == (["a", "c"], {"item": "b", "error": "It crashed."})


def test_it_goes_on_from_checkpoints_and_from_the_lines_in_its_ticket(pack):
    pack.handler.raises["a"] = BAD
    pack.stop_after(1)
    pack.run(unsaved=encode_line(2, {"item": "c", "result": "kept"})[0])
    assert pack.journal[0] == Resumed(1, (1, 1, ({"item": "a", "error": "no good"},)), 1, "plan")
    assert (pack.handler.calls, pack.results()) == (["b"], [None, "B", "kept"])


def test_the_checkpoints_of_another_plan_are_not_used(pack):
    pack.stop_after(2)
    pack.piece = pack.piece._replace(plan="later")
    pack.run()
    assert (pack.journal[0], pack.handler.calls) == (Resumed(1, (0, 0, ()), 1, "later"), ["a", "b", "c"])


def test_a_saved_result_is_dropped_if_its_file_has_changed_and_kept_if_that_has_gone(pack):
    pack.stop_after(2)
    pack.write(a="new")
    (pack.inp / "b").unlink()
    pack.run()
    assert (pack.handler.calls, pack.results()) == (["new", "c"], ["NEW", "B", "C"])


def test_after_a_crash_a_changed_file_waits_until_the_suspect_has_run(pack):
    pack.stop_after(2)
    pack.write(a="new")
    outcome = pack.run(rerun=True)
    assert (type(outcome), outcome.changes, pack.handler.calls, pack.file.exists()) == (Returned, 1, ["c"], False)


@pytest.mark.parametrize("bench", ["pack", "cut"])
@pytest.mark.parametrize(("changes", "outcome"), [(0, Returned), (MOST_CHANGES, Done)])
def test_a_file_that_changes_while_it_is_read_puts_its_piece_off_a_few_times(request, bench, changes, outcome):
    bench = request.getfixturevalue(bench)
    work = bench.begin(changes=changes)
    entry = bench.compute(bench.take(work))
    bench.write(a="longer than it was")
    work.finish(entry)
    assert (type(bench.complete(work)), bench.file.exists()) == (outcome, outcome is Done)


def test_retry_keeps_only_results_whose_files_are_older_than_the_piece(pack):
    made = pack.version("a").modified
    lines = [{"item": name, "result": "kept"} for name in "ab"]
    versions = Version.before(made + 60), Version.before(made - 60)
    pack.save([encode_line(at, lines[at], versions[at])[0] for at in (0, 1)])
    pack.run()
    assert pack.results() == ["kept", "B", "C"]


@pytest.mark.parametrize("is_published", [False, True])
def test_a_canary_runs_one_part_that_passed_and_writes_nothing(pack, is_published):
    assert pack.run(canary=True) == Returned(1)
    pack.handler.raises["a"] = BAD
    if is_published:
        pack.run()
    else:
        pack.stop_after(3)
    files = sorted(pack.out.rglob("*"))
    assert (pack.run(canary=True), pack.handler.calls, pack.journal) == (Done(1, 2.0), ["b"], [])
    pack.handler.raises["b"] = BAD
    assert (type(pack.run(canary=True)), sorted(pack.out.rglob("*"))) == (Failed, files)


def test_a_result_that_cannot_be_written_fails_as_it_is_finished(pack):
    work = pack.begin()
    entry = pack.take(work)
    entry.take_result(object())
    work.keep([entry])
    assert pack.journal == []
    with pytest.raises(Exception, match="object"):
        work.finish(entry)


def test_saved_arrays_give_the_same_parquet_file_as_an_unbroken_run(pack):
    pack.handler.predict = lambda batch: [np.full((2, 3), ord(batch[0]) / 3, "float32")]
    pack.run()
    unbroken = (file := pack.file.with_suffix(".parquet")).read_bytes()
    file.unlink()
    pack.stop_after(2)
    pack.run()
    assert (file.read_bytes(), pyarrow.parquet.read_table(file).num_rows) == (unbroken, 3)


def test_an_archive_that_is_cut_off_fails_as_a_whole(tmp_path):
    bench = Bench(tmp_path, Texts(), pack=3)
    bench.archive(("a", "a"), ("b", "b" * 2000))
    (file := bench.inp / "a.tar").write_bytes(file.read_bytes()[:2000])
    bench.piece = bench.piece._replace(splitter=replace(bench.piece.splitter, version=bench.version("a.tar")))
    failed = bench.run()
    assert (failed.parts, "a.tar" in failed.failure.error, bench.file.exists()) == (0, True, False)


def test_a_file_that_cannot_be_cut_keeps_its_first_parts_and_costs_one_line(cut):
    cut.handler.cut_stops_at["b2"] = BAD
    cut.run()
    assert cut.results() == ["A1", "A2", "B1", None, "C1"]
    assert cut.lines()[3] == {"item": "b", "error": "b: ValueError: no good"}


@pytest.mark.parametrize("kind", [UsageError, StorageError, UnavailableError])
def test_no_file_is_blamed_for_a_fault_of_the_job_or_its_surroundings(cut, kind):
    cut.handler.cut_stops_at["b1"] = kind("not the file's")
    with pytest.raises(kind):
        cut.run()


def test_the_board_shows_which_file_is_being_cut_and_a_fatal_one_is_not_cut(cut):
    shown, parts = [], cut.handler.load
    cut.handler.load = lambda item: shown.append((item.name, cut.board.read()[0].whole)) or parts(item)
    cut.run(fatal={Position(whole=1): "It hung."})
    assert [each for each in shown if "part" not in each[0]] == [("a", 0), ("c", 2)]
    assert cut.results() == ["A1", "A2", None, "C1"]
