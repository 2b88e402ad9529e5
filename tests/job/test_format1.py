"""format1/ holds two unfinished jobs made by shardrun 0.1.0. Every release must continue them: never remake them."""

import json
import os
import shutil
from pathlib import Path

import pytest

KEPT = Path(__file__).with_name("format1")


def restore(lab, job):
    shutil.copytree(KEPT / job, lab.path, dirs_exist_ok=True)
    shutil.copy(KEPT / "handler.py", lab.path)
    return {name: (lab.out / name).stat().st_ino for name in lab.outputs()}


def test_a_job_of_files_with_a_failure_and_a_dead_runners_claim(lab):
    kept = restore(lab, "files")
    status = lab.status()
    assert (status["total"], status["done"], status["failed"]) == (4, 2, 1)
    assert lab.failures()["bad.txt"]["error"] == "ValueError: a bad item"
    assert "was made with handler.py:shout" in lab.run("--model", "handler.py:double", code=2).error

    lab.run("--model", "handler.py:shout", code=1)
    assert lab.files() == [".bad.txt.json.failed", "a.txt.json", "sub/b.txt.json", "sub/c.txt.json"]
    assert lab.result("sub/c.txt") == {"text": "C"}
    assert {name: (lab.out / name).stat().st_ino for name in kept} == kept


def test_a_split_table_with_a_bad_row_and_a_piece_to_go(lab):
    kept = restore(lab, "table")
    os.utime(lab.inp / "t.csv", (10**9, 10**9))  # as the plan has it; git keeps no times
    status = lab.status()
    assert (status["total"], status["done"], status["failed_rows"]) == (3, 2, 1)

    lab.run("--model", "handler.py:double", "--split", "2", code=1)
    lines = [json.loads(line) for name in lab.files() for line in (lab.out / name).read_text().splitlines()]
    assert [line.get("result", {}).get("twice") for line in lines] == [2, 4, None, 8, 10]
    assert {name: (lab.out / name).stat().st_ino for name in kept} == kept


def format_of(lab):
    return json.loads((lab.out / ".shardrun/job").read_text())["format"]


def test_retry_keeps_its_good_rows_and_older_releases_then_refuse_the_job(lab):
    restore(lab, "table")
    os.utime(lab.inp / "t.csv", (10**9, 10**9))
    assert (lab.status()["rows"], format_of(lab)) == ({"total": 5, "done": 3, "failed": 1}, 1)
    lab.command("retry", "out")
    assert (lab.status()["rows"], format_of(lab)) == ({"total": 5, "done": 3, "failed": 0}, 2)
    lab.handler("def double(row): return note(row)")
    lab.run("--split", "2", "--accept-change")
    assert len(lab.notes()) == 2
    assert [line["result"] for line in lab.collected()] == [{"twice": 2}, {"twice": 4}, None, {"twice": 8}, None]


@pytest.mark.parametrize("was_seen", [True, False])
def test_its_table_can_grow_once_it_was_seen_unchanged_or_on_the_users_word(lab, was_seen):
    restore(lab, "table")
    os.utime(lab.inp / "t.csv", (10**9, 10**9))
    options = ("--model", "handler.py:double", "--split", "2")
    if was_seen:
        lab.run(*options, code=1)
    text = (lab.inp / "t.csv").read_text()
    lab.inputs({"t.csv": text + text.splitlines(keepends=True)[1]})
    if not was_seen:
        assert "--accept-change" in lab.run(*options, code=2).error
        lab.run(*options, "--accept-change", code=1)
    lab.run(*options, code=1)
    assert [line.get("result", {}).get("twice") for line in lab.collected()] == [2, 4, None, 8, 10, 2]
    assert format_of(lab) == 3
