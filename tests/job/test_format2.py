"""format2/ holds two unfinished jobs of pieces. Every release must continue them: never remake them."""

import os
import shutil
from pathlib import Path

KEPT = Path(__file__).with_name("format2")
HALVE = ("--model", "handler.py:halve", "--split", 3, "--keep", "id", "--retries", 0, "--suffix", ".parquet")


def restore(lab, job):
    shutil.copytree(KEPT / job, lab.path, dirs_exist_ok=True)
    shutil.copy(KEPT / "handler.py", lab.path)


def calls(lab):
    return (lab.path / "calls").read_text().split()


def test_a_table_that_has_grown_with_a_bad_row_a_retried_one_and_a_checkpoint(lab):
    restore(lab, "table")
    status = lab.status()
    assert status["rows"] == {"total": 9, "done": 6, "failed": 1}
    assert status["failures"] == [{"item": "t.csv", "row": 1, "error": "ValueError: a bad one", "keep": {"id": "1"}}]
    lab.run(*HALVE, code=1)
    assert calls(lab) == ["4", "8"]
    assert [line.get("result") for line in lab.collected()] == [None if n == 1 else {"half": [n / 2]} for n in range(9)]
    assert lab.files() == [f"t.csv/part-0000{at}.parquet" for at in range(3)]


def test_two_archives_of_which_one_is_begun(lab):
    restore(lab, "archive")
    for archive in lab.inp.iterdir():
        os.utime(archive, (10**9, 10**9))  # as the plan has it; git keeps no times
    assert lab.status()["rows"] == {"total": None, "done": 3, "failed": 0}
    lab.run("--model", "handler.py:shout", "--pack", 9)
    assert calls(lab) == ["4.txt", "5.txt"]
    assert [line["result"] for line in lab.collected()] == [f"TEXT {at}" for at in range(1, 6)]
