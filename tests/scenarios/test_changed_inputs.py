"""A table is known by its content, and a piece counts only for the plan that it was made from."""

import io
import os
import shutil
import signal

import pyarrow.parquet
import pytest

from tests.lab import numbered, until
from tests.scenarios.test_pieces import zipped

ECHO_ROWS = """
def work(row):
    note(row)
    if str(row).count(os.environ.get("HOLD", "\\0")):
        hold()
    return row
"""


@pytest.fixture(autouse=True)
def echo(lab):
    lab.handler(ECHO_ROWS)


def append(path, data):
    with path.open("ab") as file:
        file.write(data if isinstance(data, bytes) else data.encode())


def parquet(values):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"id": values}), file, compression="none")
    return file.getvalue()


def run_patched(lab, patch, *options, code=0):
    modules = "shardrun.job.sources.planner as planning, shardrun.inputs.content as content"
    script = f"import shardrun.cli, {modules}; {patch}"
    return lab.start_python("-c", f"{script}; shardrun.cli.main()", "in", "out", *options).wait(code)


def test_640_rows_and_360_appended_take_1000_calls(lab):
    lab.inputs({"t.csv": numbered(640)})
    lab.run("--split", 100)
    append(lab.inp / "t.csv", numbered(360, 640))
    assert "t.csv has 360 new rows" in lab.run("--split", 100).stderr
    assert len(lab.notes()) == 1000
    assert [(line["row"], line["result"]["id"]) for line in lab.collected()] == [(at, str(at)) for at in range(1000)]
    assert lab.files() == [f"t.csv/part-{at:05}.jsonl" for at in range(11)]


def test_rows_may_be_appended_while_a_run_is_at_work(lab):
    lab.inputs({"t.csv": numbered(9)})
    run = lab.start("--split", 2, env={"HOLD": "word 0"})
    until(lab.notes)
    append(lab.inp / "t.csv", numbered(3, 9))
    second = lab.start("--split", 2)
    until(lambda: len(lab.outputs()) == 6)
    lab.open_gate()
    run.wait(), second.wait()
    assert len(lab.notes()) == 12
    assert [line["result"]["id"] for line in lab.collected()] == list(map(str, range(12)))


def test_no_row_is_taken_from_a_table_that_is_edited_while_a_run_is_at_work(lab):
    lab.inputs({"t.csv": numbered(9)})
    run = lab.start("--split", 2, env={"HOLD": "word 0"})
    until(lab.notes)
    lab.inputs({"t.csv": numbered(9).replace("word 6", "WORD 6")})
    lab.open_gate()
    assert "t.csv has changed" in run.wait(2).error
    lab.inputs({"t.csv": numbered(9)})
    lab.run("--split", 2)
    assert [line["result"]["text"] for line in lab.collected()] == [f"word {at}" for at in range(9)]


@pytest.mark.parametrize(
    ("name", "content", "patch"),
    [
        ("t.csv", numbered(6), "pass"),
        ("t.parquet", parquet([*range(6)]), "pass"),
        ("t.parquet", parquet([*range(6)]), "planning.LARGEST_HASHED = 0"),
    ],
    ids=["text", "small Parquet", "large Parquet"],
)
def test_a_copy_is_the_same_table_and_is_read_once_to_see_that(lab, name, content, patch):
    lab.inputs({name: content})
    run_patched(lab, patch, "--split", 2, "--limit", 2)
    os.utime(lab.inp / name, (10**9, 10**9))
    lab.run("--split", 2, "--limit", 2)
    run_patched(lab, "content.ContentHash.of_first = None", "--split", 2)
    assert len(lab.notes()) == len(lab.collected()) == 6


@pytest.mark.parametrize(
    ("name", "before", "after", "new_rows"),
    [
        ("t.csv", numbered(4), numbered(4).replace("word 3", "WORD 3"), 1),
        ("t.csv", numbered(4), numbered(6).replace("word 0", "WORD 0"), 3),
        ("t.csv", numbered(4).strip(), numbered(4).strip() + "0\n", 1),
        ("t.parquet", parquet([1, 2, 3, 4]), parquet([1, 3, 2, 4]), 0),
    ],
    ids=["same size", "edited and longer", "joined", "Parquet"],
)
def test_any_other_change_costs_only_the_new_rows(lab, name, before, after, new_rows):
    lab.inputs({name: before})
    lab.run("--split", 2)
    lab.inputs({name: after})
    lab.run("--split", 2)
    assert len(lab.notes()) == 4 + new_rows
    changed = lab.collected()
    shutil.rmtree(lab.out)
    lab.run("--split", 2)
    assert changed == lab.collected()


def test_a_table_that_has_only_checkpoints_and_a_dead_runners_claim_keeps_those_rows(lab):
    lab.inputs({"t.txt": "a\nb\nc\n"})
    run = lab.start_checkpointing("--split", 5, env={"HOLD": "c"})
    until(lab.checkpoints)
    run.kill()
    lab.inputs({"t.txt": "x\ny\na\n"})
    lab.run("--split", 5)
    assert ([line["result"] for line in lab.collected()], lab.notes().count("a")) == (list("xya"), 1)


def test_a_runner_that_wakes_after_its_table_was_planned_again_publishes_nothing(lab):
    lab.inputs({"t.txt": "a\nb\n"})
    shutil.copytree(lab.inp, lab.path / "old")
    frozen = lab.start_command("old", "out", "--split", 5, "--stale-after", 1, env={"HOLD": "b"})
    until(lambda: "b" in lab.notes())
    frozen.signal(signal.SIGSTOP)
    (lab.out / "t.txt/.part-00000.claim").unlink()  # as `redo` does from another machine, which takes it for dead
    lab.inputs({"t.txt": "x\ny\nz\n"})
    run = lab.start("--split", 5, env={"HOLD": "x"})
    until(lambda: "x" in lab.notes())
    run.kill()
    lab.open_gate()
    frozen.signal(signal.SIGCONT)
    assert "planned t.txt again" in frozen.wait(2).error
    assert lab.checkpoints()
    lab.run("--split", 5)
    assert [line["result"] for line in lab.collected()] == list("xyz")


def test_a_failure_does_not_outlive_the_archive_that_it_was_about(lab):
    lab.inputs({"a.zip": zipped("1")[:40], "b.zip": zipped("2")})
    lab.handler("def work(path): return 1")
    lab.run("--pack", 5, code=1)
    lab.inputs({"a.zip": zipped("1", "3")})
    assert "3 of 3 files done" in lab.run("--pack", 5).stderr
