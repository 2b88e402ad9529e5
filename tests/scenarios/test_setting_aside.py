"""The real command sets aside and cleans: killed at each step, beside others, and with no right to write."""

import itertools
import json
import shutil
import signal
import subprocess
import sys

import pytest

from shardrun.job.content.checks import FEW_FILES
from shardrun.job.protocol import layout
from tests.job.content.file_jobs import done, job, snapshot  # noqa: F401
from tests.job.tripwire import Tripwire
from tests.lab import until
from tests.runner.threads import run  # noqa: F401
from tests.scenarios.test_own_outputs import AS_ANY_USER

SAME_JOB = ("--suffix", ".json")
CHANGES = r"^(rename|link|unlink \.shardrun/(records|aside|checks))"


def killed_at_each_change(lab, *words):
    """Yield after each kill, on a new copy of OUT, until the command makes too few changes to be killed."""
    original = lab.out
    for number in itertools.count(1):
        lab.out = shutil.copytree(original, lab.path / f"out{number}")
        tripwire = Tripwire(lab.path / f"wire{number}", lab.out, CHANGES, "SIGKILL", first=number)
        ended = lab.command(*(lab.out if word == "OUT" else word for word in words), env=tripwire.env, code=None)
        if ended.code == 0:
            return
        assert ended.code == -signal.SIGKILL, ended.stderr
        print("killed before:", call := tripwire.calls[number - 1])
        yield call


@pytest.mark.slow
def test_a_run_that_is_killed_while_it_sets_aside_and_brings_back_loses_nothing(lab, done):
    done.write({"a.txt": "acorn"})
    done.run()
    done.write({"a.txt": "apple", "b.txt": "basil"})
    calls = []
    for call in killed_at_each_change(lab, "in", "OUT", *SAME_JOB):
        calls.append(call)
        assert done.run() in ([], ["b.txt"])
        done.assert_current()
        done.write({"a.txt": "acorn", "b.txt": "berry"})
        assert done.run() == []
        done.assert_current()
        done.write({"a.txt": "apple", "b.txt": "basil"})
    assert sum(f" {layout.ASIDE}/" in call for call in calls) >= 2


@pytest.mark.slow
def test_a_clean_that_is_killed_leaves_a_job_that_knows_its_inputs(lab, done):
    done.write({"a.txt": "acorn", "b.txt": "basil"})
    done.run()
    calls = []
    for call in killed_at_each_change(lab, "clean", "OUT", "-y"):
        calls.append(call)
        done.write({"a.txt": "acorn", "b.txt": "bacon"})
        assert done.run() == ["b.txt"]
        done.command("clean", "-y")
        done.assert_current()
        assert done.aside() == []
    assert any(layout.RECORDS in call for call in calls) and any(layout.ASIDE in call for call in calls)


@pytest.mark.slow
def test_an_orphan_returns_with_its_input_although_redo_was_killed(lab, done):
    calls = []
    (lab.inp / "a.txt").unlink()
    for call in killed_at_each_change(lab, "redo", "OUT", "--orphans", "-y"):
        calls.append(call)
        done.write({"a.txt": "apple"})
        assert done.run() == []
        done.assert_current()
        (lab.inp / "a.txt").unlink()
    assert any(layout.ASIDE in call for call in calls)


def test_clean_is_refused_beside_a_runner(lab, job):
    lab.handler("def work(path):\n    note(path.name)\n    hold(path.read_text())\n    return path.read_text()")
    lab.open_gate()
    job.write({"a.txt": "go"})
    job.run()
    job.write({"a.txt": "later"})
    running = lab.start(*SAME_JOB, "--stale-after", 3)
    until(lambda: len(lab.notes()) == 2)
    assert "A runner is at work" in job.command("clean", "-y", code=2)
    lab.open_gate("later")
    running.wait()
    assert list(map(json.loads, job.aside())) == ["go"]


def test_follow_does_the_difference_at_its_start_and_then_takes_new_inputs(lab, done):
    done.write({"a.txt": "acorn"})
    following = lab.start(*SAME_JOB, "--follow")
    until(lambda: lab.counts()["a.txt"] == 2)
    done.write({"d.txt": "dates"})
    until(lambda: len(lab.outputs()) == 4)
    following.signal(signal.SIGTERM)
    following.wait(None)
    assert lab.notes()[3:] == ["a.txt", "d.txt"]
    done.copy_inputs()
    assert done.run() == []
    done.assert_current()


def test_a_follower_ends_with_the_results_of_what_the_first_stage_made_last(lab, done):
    (lab.path / "second.py").write_text("def again(path): return path.read_text().lower()")
    second = ("--model", "second.py:again", "out", "next")
    lab.command(*second)
    done.write({"a.txt": "acorn"})
    done.run()
    assert "kept 2, reused 0 and computed 1" in lab.command("--follow", *second).stderr
    assert "acorn" in (lab.path / "next/a.txt.json.json").read_text()


def test_a_finished_job_needs_no_right_to_write_unless_an_input_has_changed(lab, done):
    def rerun():
        words = (*AS_ANY_USER, sys.executable, "-m", "shardrun", "in", "out", *SAME_JOB)
        return lab.start_program(*words).wait(None)

    subprocess.run(["chmod", "-R", "a-w", lab.out], check=True)
    try:
        before = snapshot(lab.out)
        done.copy_inputs()
        assert (ended := rerun()).code == 0, ended.stderr
        done.write({"a.txt": "acorn"})
        assert (ended := rerun()).code and "Permission denied" in ended.error, ended.stderr
        assert snapshot(lab.out) == before
    finally:
        subprocess.run(["chmod", "-R", "u+w", lab.out], check=True)


@pytest.mark.slow
def test_three_runners_of_a_large_job_do_the_difference_once_between_them(lab, job):
    names = [f"{at % 5}/{at}.txt" for at in range(FEW_FILES + 100)]
    job.write(dict.fromkeys(names, "apple"))
    lab.run(*SAME_JOB, "--no-fsync")
    job.copy_inputs()
    for text, computed in [("acorn", names[::50]), ("apple", [])]:
        job.write(dict.fromkeys(names[::50], text))
        before = len(lab.notes())
        for each in [lab.start(*SAME_JOB) for _ in range(3)]:
            each.wait()
        assert sorted(lab.notes()[before:]) == sorted(name[2:] for name in computed)
        job.assert_current()
