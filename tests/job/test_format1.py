"""format1/ holds two unfinished jobs made by shardrun 0.1.0. Every release must continue them: never remake them."""

import json
import os
import shutil
from pathlib import Path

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
