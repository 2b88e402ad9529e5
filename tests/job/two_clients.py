"""Scenarios for two clients of one filesystem, at $SHARED_A and $SHARED_B.

tests/scenarios/test_shared_filesystems.py starts the filesystem, and runs pytest on this file where it is mounted.
"""

import os
import signal
import uuid
from pathlib import Path

import pytest

from tests.job.tripwire import Tripwire
from tests.lab import until
from tests.scenarios import chaos

GATED = """
def work(path):
    who = os.environ["WHO"]
    (HERE / f"{who}-is-at-work").touch()
    hold()
    note(path.name)
    time.sleep(0.02)
    return {"text": path.read_text(), "by": who}
"""


@pytest.fixture
def start(lab):
    """Start a runner on client "A" or "B". The test itself looks through B."""
    name = uuid.uuid4().hex[:8]
    outs = {client: Path(os.environ[f"SHARED_{client}"], name) for client in "AB"}
    lab.out = outs["B"]
    lab.handler(GATED)

    def start(client, *options, who=None, freeze_at=None):
        env = {"WHO": who or client}
        if freeze_at:
            start.tripwire = Tripwire(lab.path / "tripwire", outs[client], freeze_at, "SIGSTOP", last=1)
            env |= start.tripwire.env
        return lab.start_command(lab.inp, outs[client], *options, env=env)

    return start


def look_afresh(lab):
    for folder in [Path(at) for at, _, _ in os.walk(lab.out)]:  # the test's own listings must not be old ones
        (folder / "nudge").touch()
        (folder / "nudge").unlink()


def assert_complete(lab, names):
    look_afresh(lab)
    lab.assert_complete(names)


def test_every_row_once_under_random_kills_and_freezes(lab):
    name = uuid.uuid4().hex[:8]
    chaos.play(lab, [Path(os.environ[f"SHARED_{client}"], name) for client in "AB"])
    look_afresh(lab)
    assert (lab.files(), lab.drafts()) == (chaos.PIECES, [])


def test_every_item_is_computed_exactly_once(lab, start):
    names = lab.inputs([f"{at % 3}/{at}.txt" for at in range(240)])
    runs = {who: start(who[0], who=who) for who in ("A1", "B1", "A2", "B2")}
    until(lambda: all((lab.path / f"{who}-is-at-work").exists() for who in runs), "all to be at work")
    lab.open_gate()
    for run in runs.values():
        run.wait()
    assert lab.counts() == {os.path.basename(name): 1 for name in names}
    assert_complete(lab, names)
    assert {lab.result(name)["by"] for name in names} == set(runs)


@pytest.mark.parametrize("moment", ["computing", "publishing"])
def test_a_frozen_runner_is_replaced_and_wakes_to_harm_nothing(lab, start, moment):
    names = lab.inputs(20)
    if moment == "computing":
        frozen = start("A", "--stale-after", "3")
        until((lab.path / "A-is-at-work").exists, "A to be at work")
        frozen.signal(signal.SIGSTOP)
        lab.open_gate()
    else:
        lab.open_gate()
        frozen = start("A", "--stale-after", "3", freeze_at=r"^link .*\.txt\.json")
        until(lambda: start.tripwire.calls, "A to be about to publish")

    start("B").wait()
    assert_complete(lab, names)
    results = {name: lab.result(name) for name in names}

    frozen.signal(signal.SIGCONT)
    frozen.wait()
    assert_complete(lab, names)
    assert {name: lab.result(name) for name in names} == results
