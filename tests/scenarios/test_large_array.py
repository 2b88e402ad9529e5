"""The real command as the later tasks of an array, which share their listings."""

import pytest

from tests.lab import until

PICKY = """
def work(path):
    note(path.name)
    if path.name == "00003.txt":
        raise ValueError("bad")
    if path.name == "00007.txt":
        hold()
    return {"text": path.read_text()}
"""


def task(lab, number, *options):
    slurm = {"SLURM_ARRAY_JOB_ID": "6", "SLURM_ARRAY_TASK_ID": str(number)}
    return lab.start("--workers-per-gpu", 1, "--retries", 0, *options, env=slurm)


@pytest.mark.slow
def test_they_take_over_count_failures_and_see_what_has_changed(lab):
    names = lab.inputs(20) + lab.inputs(["sub/caf\udce9.txt"])
    lab.handler(PICKY)
    doomed = task(lab, 8)
    until(lambda: "00007.txt" in lab.notes())
    assert list(lab.out.glob(".shardrun/scans/*/00000")) and list(lab.out.glob(".shardrun/reviews/*/00000"))
    task(lab, 11, "--no-wait").wait(None)
    assert doomed.is_running and len(lab.outputs()) + len(lab.placeholders()) >= len(names) - 1
    doomed.kill()
    lab.open_gate()
    for run in [task(lab, 9), task(lab, 10)]:
        assert "20 of 21 items done" in run.wait(1).stderr
    assert lab.status()["complete"] and [each.read_text() for each in lab.out.glob(".shardrun/scans/*/0*")] == ["{}"]
    lab.inputs({"00001.txt": "edited", "new.txt": "new"})
    (lab.inp / "00003.txt").unlink()
    before = len(lab.notes())
    task(lab, 8).wait()
    assert sorted(lab.notes()[before:]) == ["00001.txt", "new.txt"]
    assert (lab.result("00001.txt"), len(lab.outputs())) == ({"text": "edited"}, len(names))
