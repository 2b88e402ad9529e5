"""No row is computed twice: not after a stop, a crash, a takeover or `retry`."""

import io
import itertools
import json
import os
import shutil
import signal
import tarfile
import time
import zipfile

import numpy as np
import pyarrow.parquet
import pytest

from tests.job.tripwire import Tripwire
from tests.lab import numbered, until
from tests.scenarios import chaos

BAD_UNTIL_FIXED = """
def work(row):
    note(row["id"])
    if row["id"] in os.environ.get("BAD", "").split():
        raise ValueError("a bad row")
    if row["id"] == os.environ.get("HOLD"):
        hold()
    return row["text"].upper()
"""


def assert_whole(lab, count):
    assert [(line["row"], line.get("result")) for line in lab.collected()] == [
        (at, f"WORD {at}") for at in range(count)
    ]
    assert lab.files() == lab.outputs()
    assert lab.drafts() == list((lab.out / ".shardrun/errors").glob("*")) == []


def stop_at(lab, row, *options, **env):
    run = lab.start(*options, env={"HOLD": str(row), **env})
    until(lambda: str(row) in lab.notes())
    run.signal(signal.SIGTERM)
    return run.wait(143)


@pytest.fixture
def table(lab):
    lab.inputs({"t.csv": numbered(100)})
    lab.handler(BAD_UNTIL_FIXED)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_retry_calls_the_handler_for_the_two_bad_rows_only(lab, table, suffix):
    lab.inputs({"t.csv": numbered(1000)})
    options = ("--split", 1000, "--keep", "id", "--suffix", suffix, "--retries", 0)
    lab.run(*options, env={"BAD": "7 999"}, code=1)
    assert "Cleared 2 failed rows" in lab.command("retry", "out").stderr
    assert lab.status()["rows"] == {"total": 1000, "done": 998, "failed": 0}
    lab.run(*options, env={"BAD": "7 999"}, code=1)
    lab.command("retry", "out")
    lab.run(*options)
    assert lab.notes()[1000:] == ["7", "999"] * 2
    assert_whole(lab, 1000)


def test_after_sigterm_only_the_call_in_hand_is_repeated(lab, table):
    assert "60 of 100 rows done" in stop_at(lab, 60, "--split", 100).stderr
    assert (lab.files(), lab.status()["rows"]["done"]) == (["t.csv/.part-00000.checkpoint1"], 60)
    stop_at(lab, 80, "--split", 100)
    lab.run("--split", 100)
    assert [row for row, count in lab.counts().items() if count > 1] == ["60", "80"]
    assert_whole(lab, 100)


def test_rows_are_kept_although_the_next_call_holds_the_gil_for_ever(lab):
    lab.inputs({"t.csv": numbered(10)})
    lab.handler("""
        import ctypes
        def work(row):
            if row["id"] == "5":
                ctypes.PyDLL(None).sleep(600)
    """)
    run = lab.start_checkpointing("--split", 10)
    until(lambda: lab.checkpoints() and lab.status()["rows"]["done"] == 5)
    run.kill()


@pytest.mark.parametrize(("every", "saved"), [(0.2, 40), (600, 0)])
def test_a_frozen_runners_checkpoints_are_used_and_it_wakes_to_harm_nothing(lab, table, every, saved):
    frozen = lab.start_checkpointing("--split", 100, "--stale-after", 1, every=every, env={"HOLD": "40"})
    until(lambda: "40" in lab.notes() and lab.status()["rows"]["done"] == saved)
    frozen.signal(signal.SIGSTOP)
    lab.run("--split", 100)
    assert lab.notes()[41:] == [str(at) for at in range(saved, 100)]
    lab.open_gate()
    frozen.signal(signal.SIGCONT)
    frozen.wait()
    assert_whole(lab, 100)


@pytest.mark.parametrize("size", [100, pytest.param(4000, marks=pytest.mark.slow)])
def test_rows_that_kill_their_worker_cost_only_their_own_calls(lab, size):
    lab.inputs({"t.csv": numbered(size)})
    lab.handler("""
        def work(row):
            note(row["id"])
            return os.kill(os.getpid(), 9) if int(row["id"]) % 50 == 49 else 1
    """)
    run = lab.start("--split", size)
    until(lambda: not run.is_running, patience=280)
    run.wait(1)
    assert lab.counts() == {str(at): 2 if at % 50 == 49 else 1 for at in range(size)}
    assert [line["row"] for line in lab.collected() if "error" in line] == list(range(49, size, 50))


def test_a_crash_in_a_batch_repeats_that_batch_and_no_row_that_raised(lab):
    lab.inputs({"t.csv": numbered(24)})
    lab.handler("""
        class Rows(shardrun.Handler):
            batch_size = 4

            def load(self, row):
                note(f"load {row['id']}")
                return 1 // (row["id"] != "1") * int(row["id"])

            def predict(self, batch):
                for row in batch:
                    note(row)
                return os.abort() if 18 in batch else batch
    """)
    lab.run("--split", 24, "--retries", 0, "--loaders", 1, code=1)
    assert [line.get("result") for line in lab.collected()] == [None if at in (1, 18) else at for at in range(24)]
    counts = lab.counts()
    assert (counts["load 1"], sum(counts[str(at)] > 1 for at in range(24)) <= 4) == (1, True)


def test_rows_that_fail_again_after_retry_are_not_repeated_for_each_crash(lab):
    lab.inputs({"t.csv": numbered(12)})
    lab.handler("""
        def work(row):
            note(row["id"])
            return os.abort() if row["id"] in ("5", "9") else 1 / (row["id"] == "0")
    """)
    lab.run("--split", 12, "--retries", 0, code=1)
    lab.command("retry", "out")
    before = lab.counts()
    lab.run("--split", 12, "--retries", 0, code=1)
    again = lab.counts() - before
    assert [again[str(at)] for at in range(1, 12)] == [2 if at in (5, 9) else 1 for at in range(1, 12)]


def test_retry_and_redo_reach_the_rows_of_an_unfinished_piece(lab, table):
    stop_at(lab, 60, "--split", 100, "--retries", 0, BAD="5")
    assert [failure["row"] for failure in lab.status()["failures"]] == [5]
    assert [line.get("result") for line in lab.collected("--partial")[4:7]] == ["WORD 4", None, "WORD 6"]
    assert "Cleared 1 failed row." in lab.command("retry", "out", "--match", "*row 5").stderr
    assert len(lab.collected("--partial")) == 59
    stop_at(lab, 70, "--split", 100)
    assert (lab.notes()[61], lab.status()["rows"]) == ("5", {"total": 100, "done": 70, "failed": 0})
    lab.command("redo", "out", "--match", "t.csv", "--yes")
    assert lab.files() == []
    lab.run("--split", 100)
    assert lab.notes()[-100:] == list(map(str, range(100)))


def test_retry_refuses_while_a_runner_holds_the_errors_that_it_would_forget(lab, table):
    lab.start_checkpointing("--split", 100, "--retries", 0, env={"BAD": "5", "HOLD": "60"})
    until(lambda: lab.checkpoints() and lab.status()["rows"]["failed"])
    assert "A runner is at work" in lab.command("retry", "out", code=2).error


def test_another_model_does_not_continue_saved_rows_unasked(lab, table):
    stop_at(lab, 60, "--split", 100)
    lab.handler("def other(row): return row['text'].upper()")
    assert "--accept-change" in lab.run("--split", 100, code=2).error
    assert "This runner made 40 " in lab.run("--split", 100, "--accept-change").stderr


def test_saved_values_give_the_same_file_as_an_unbroken_run(lab):
    lab.inputs({"t.csv": numbered(6)})
    lab.handler("""
        import numpy as np
        def work(row):
            if row["id"] == os.environ.get("HOLD"):
                note(row["id"])
                hold()
            at = int(row["id"])
            return {"mask": np.full((2, 3), at, "uint8"), "score": np.float16(at / 3), "odd": [float("inf"), at]}
    """)
    options = ("--split", 6, "--suffix", ".parquet", "--keep", "id")
    lab.command("in", "unbroken", *options)
    stop_at(lab, 4, *options)
    lab.run(*options)
    [whole, resumed] = ((lab.path / out / "t.csv/part-00000.parquet").read_bytes() for out in ("unbroken", "out"))
    assert whole == resumed
    assert np.isinf(pyarrow.parquet.read_table(io.BytesIO(resumed))["result"][0]["odd"][0].as_py())


def put_archive(lab, kind, names):
    lab.inp.mkdir()
    if kind == "zip":
        with zipfile.ZipFile(lab.inp / "a.zip", "w") as archive:
            for name in names:
                archive.writestr(name, name)
        return
    with tarfile.open(lab.inp / f"a.{kind}", "w:gz") as archive:
        for name in names:
            info = tarfile.TarInfo(name)
            info.size = len(name)
            archive.addfile(info, io.BytesIO(name.encode()))


FILES = """
def work(path):
    note(path.name)
    if path.name == os.environ.get("HOLD"):
        hold()
    assert path.name not in os.environ.get("BAD", "").split()
    return path.read_text()
"""


@pytest.mark.parametrize("kind", ["loose", "zip", "tgz"])
def test_the_files_of_packs_and_archives_are_kept_alike(lab, kind):
    names = list("abcdefgh")
    lab.inputs({name: name for name in names}) if kind == "loose" else put_archive(lab, kind, names)
    lab.handler(FILES)
    options = ("--pack", 10, "--retries", 0, "--loaders", 1)
    assert ("5 of 8 files done" if kind == "loose" else "5 files done") in stop_at(lab, "f", *options).stderr
    lab.run(*options, env={"BAD": "f h"}, code=1)
    assert lab.status()["rows"] == {"total": 8, "done": 6, "failed": 2}
    lab.command("retry", "out", "--match", "h")
    lab.run(*options, code=1)
    assert "".join(lab.notes()) == "abcdef" + "fgh" + "h"
    assert [line.get("result") for line in lab.collected()] == [*"abcde", None, *"gh"]


def test_a_packed_file_that_changes_after_its_result_was_saved_is_done_again(lab):
    lab.inputs({name: name for name in "abcd"})
    lab.handler(FILES)
    stop_at(lab, "c", "--pack", 4)
    lab.inputs({"a": "new"})
    lab.run("--pack", 4, env={"BAD": "d"}, code=1)
    lab.inputs({"b": "newer"})
    os.utime(lab.inp / "b", (time.time() + 5,) * 2)
    lab.command("retry", "out")
    lab.run("--pack", 4)
    assert [line["result"] for line in lab.collected()] == ["new", "newer", "c", "d"]


@pytest.mark.parametrize("removal", ["redo", "rm"])
def test_a_pieces_errors_do_not_outlive_it(lab, removal):
    lab.inputs({"t.csv": numbered(2)})
    lab.handler("""
        def work(row):
            if row["id"] == os.environ.get("BAD"):
                raise shardrun.ItemError("bad!")
            return "ok!"
    """)
    lab.run("--split", 2, env={"BAD": "1"}, code=1)
    size = (piece := lab.out / "t.csv/part-00000.jsonl").stat().st_size
    piece.unlink() if removal == "rm" else lab.command("redo", "out", "--match", "*", "--yes")
    lab.run("--split", 2)
    assert (piece.stat().st_size, lab.status()["failures"]) == (size, [])
    assert list((lab.out / ".shardrun/errors").iterdir()) == []


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_a_row_with_an_odd_kept_value_costs_at_most_its_line(lab, suffix):
    odd = ["[" * depth + "]" * depth for depth in (70, 200, 600, 900)]
    odd += ['{"a":' * 120 + "1" + "}" * 120, "NaN", "1e999", "9" * 400, "9" * 5000, '"\\ud800"', '{"\\udc80": {}}']
    cells = [cell for value in odd for cell in ('"plain"', value)]
    lab.inputs({"t.jsonl": "".join(f'{{"id": {cell}, "bad": {at // 2 % 2}}}\n' for at, cell in enumerate(cells * 2))})
    lab.handler("def work(row): return 1 // (row['id'] == 'plain' or not row['bad'])")
    for _ in range(2):
        lab.run("--split", 2, "--keep", "id", "--suffix", suffix, code=1)
        assert (lab.status()["failed"], lab.status()["rows"]["total"]) == (0, 2 * len(cells))
        lab.command("collect", "out", "all.parquet")
        read = pyarrow.parquet.read_table(lab.path / "all.parquet")
        assert read["result"].to_pylist()[::2] == [1] * len(cells)
        json.loads(lab.command("status", "out", "--json").stdout, parse_constant=pytest.fail)
        lab.command("retry", "out")


@pytest.mark.slow
def test_retry_loses_no_good_row_wherever_it_is_killed(lab, table):
    lab.run("--split", 50, env={"BAD": "7 60"}, code=1)
    shutil.copytree(lab.out, lab.path / "before")
    for number in itertools.count(1):
        shutil.rmtree(lab.out)
        shutil.copytree(lab.path / "before", lab.out)
        wire = Tripwire(lab.path / f"wire{number}", lab.out, "^(write|link|rename|unlink) ", "SIGKILL", number)
        if lab.command("retry", lab.out, env=wire.env, code=None).code == 0:
            break
        calls = len(lab.notes())
        if lab.run("--split", 50, code=None).code:
            lab.command("retry", "out")
            lab.run("--split", 50)
        assert sorted(lab.notes()[calls:]) == ["60", "7"], wire.calls
        assert [line["result"] for line in lab.collected()] == [f"WORD {at}" for at in range(100)]
        assert lab.checkpoints() == []
    assert number > 10


def test_three_runners_under_random_kills_and_freezes(lab):
    chaos.play(lab, [lab.out])
    assert (lab.files(), lab.drafts()) == (chaos.PIECES, [])


def test_a_worker_waits_while_its_large_results_cannot_be_saved(lab):
    lab.inputs(["a.txt"])
    lab.handler("""
        class Large(shardrun.PartsHandler):
            batch_size = 1

            def parts(self, item):
                return (({}, "") for _ in range(100))

            def predict(self, batch):
                note("part")
                return ["x" * 2**20]
    """)
    stalled = (
        "import os, time, shardrun.cli; from shardrun.job.sinks.checkpoints import Checkpoints as C; add = C.add\n"
        "def late(*given):\n    while not os.path.exists('go'): time.sleep(0.01)\n    return add(*given)\n"
        "C.add = late; shardrun.cli.main()"
    )
    run = lab.start_python("-c", stalled, lab.inp, lab.out)
    until(lambda: len(lab.notes()) > 8)
    time.sleep(1)
    assert len(lab.notes()) < 40
    lab.open_gate(), run.wait()
    assert len(lab.notes()) == 100
