"""Jobs of formats 1 and 2 gain records and keys while their inputs are unchanged, so a later edit costs little."""

import os
import zipfile

import pytest

from tests.job import test_format1 as format1
from tests.job import test_format2 as format2

DOUBLE = ("--model", "handler.py:double", "--split", 2, "--retries", 0)


def age_inputs(lab):
    """Give them the time that the plans have, since git keeps none."""
    for path in lab.inp.rglob("*"):
        os.utime(path, (10**9, 10**9))


def reverse_table(lab):
    header, *rows = (lab.inp / "t.csv").read_text().splitlines()
    lab.inputs({"t.csv": "\n".join([header, *reversed(rows), ""])})


def test_files_of_format_1(lab):
    format1.restore(lab, "files")
    age_inputs(lab)
    options, before = ("--model", "handler.py:shout", "--exclude", "bad.txt"), (lab.inp / "a.txt").read_text()
    lab.run(*options)
    lab.inputs({"a.txt": "edited"})
    assert "kept 2, reused 0 and computed 1" in lab.run(*options).stderr
    assert lab.result("a.txt") == {"text": "EDITED"}
    lab.inputs({"a.txt": before})
    assert "kept 2, reused 1 and computed 0" in lab.run(*options).stderr
    assert lab.result("a.txt") == {"text": before.upper()}


def test_a_table_of_format_1(lab):
    format1.restore(lab, "table")
    age_inputs(lab)
    lab.run(*DOUBLE, code=1)
    lab.inputs({"t.csv": (lab.inp / "t.csv").read_text().replace("x,bad", "3,three")})
    reverse_table(lab)
    assert "kept 0, reused 4 and computed 1" in lab.run(*DOUBLE).stderr
    assert [line["result"]["twice"] for line in lab.collected()] == [10, 8, 6, 4, 2]


def test_a_table_of_format_2_with_checkpoints(lab):
    format2.restore(lab, "table")
    lab.run(*format2.HALVE, code=1)
    reverse_table(lab)
    lab.run(*format2.HALVE)
    assert format2.calls(lab) == ["4", "8", "1"]
    assert [line["result"] for line in lab.collected()] == [{"half": [n / 2]} for n in reversed(range(9))]


def test_archives_of_format_2(lab):
    format2.restore(lab, "archive")
    age_inputs(lab)
    lab.run(*(options := ("--model", "handler.py:shout", "--pack", 9)))
    for name in "ab":
        with zipfile.ZipFile(lab.inp / f"{name}.zip", "a") as archive:
            archive.writestr(f"{name}.txt", name)
    lab.run(*options)
    assert sorted(format2.calls(lab)) == ["4.txt", "5.txt", "a.txt", "b.txt"]
    assert sorted(line["result"] for line in lab.collected()) == ["A", "B", *(f"TEXT {at}" for at in range(1, 6))]


@pytest.mark.parametrize("recomputes", [False, True])
def test_a_table_that_changed_before_it_had_keys_is_put_back_or_recomputed(lab, recomputes):
    format2.restore(lab, "table")
    before, files = (lab.inp / "t.csv").read_text(), lab.files()
    reverse_table(lab)
    assert "Add --recompute to make them all again" in lab.run(*format2.HALVE, code=2).error
    assert lab.files() == files
    if recomputes:
        lab.run(*format2.HALVE, "--recompute")
        assert sorted(format2.calls(lab)) == [*"012345678"]
        assert [line["result"] for line in lab.collected()] == [{"half": [n / 2]} for n in reversed(range(9))]
    else:
        lab.inputs({"t.csv": before})
        lab.run(*format2.HALVE, code=1)
        assert format2.calls(lab) == ["4", "8"]


def test_lines_from_old_checkpoints_stay_the_old_models_in_a_mix(lab):
    format2.restore(lab, "table")
    handler = lab.path / "handler.py"
    handler.write_text(handler.read_text().replace("/ 2", "/ 4"))
    lab.run(*format2.HALVE, "--accept-change", code=1)
    lab.run(*format2.HALVE, "--recompute")
    assert [line["result"] for line in lab.collected()] == [{"half": [n / 4]} for n in range(9)]
