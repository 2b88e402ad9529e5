"""format2/ holds two unfinished jobs of pieces. Every release must continue them: never remake them."""

import json
import os
import re
import shutil
from pathlib import Path

from tests.lab import Lab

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


def layout_of(out):
    """Each file's name and the keys of its JSON, less what differs from run to run."""

    def keys(value):
        members = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        return {key: keys(member) for key, member in members}

    found = {}
    for file in filter(Path.is_file, out.rglob("*")):
        name = re.sub(r"-\d+$", "-SIZE", file.relative_to(out).as_posix())
        if re.search(r"checkpoint|plans/", name):
            found[name] = [keys(json.loads(line)) for line in file.read_text().splitlines()]
        elif re.search(r"errors/|selection|job", name):
            found[name] = keys(json.loads(file.read_text()))
        elif not re.search(r"runners/|logs/|unfinished/", name):
            found[name] = None
    return found


def test_the_same_steps_still_give_that_layout(tmp_path):
    """If this fails, either the change is one that older releases can ignore, or it needs format 3."""
    rows = (KEPT / "table/in/t.csv").read_text().splitlines(keepends=True)
    with Lab(tmp_path) as lab:
        shutil.copy(KEPT / "handler.py", lab.path)
        lab.inputs({"t.csv": "".join(rows[:7])})
        lab.run(*HALVE, env={"BAD": "1 4"}, code=1)
        lab.inputs({"t.csv": "".join(rows)})
        lab.run(*HALVE, env={"STOP": "8"}, code=143)
        lab.command("retry", "out", "--match", "*row 4")
    assert layout_of(lab.out) == layout_of(KEPT / "table/out")
