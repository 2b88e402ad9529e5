"""Edits, kills and freezes with OUT on two clients of one filesystem, run in the same way as two_clients.py."""

import os
import uuid
from pathlib import Path

import pytest

from tests.scenarios.edit_chaos import SEEDS, Files, Folder, Game, Mount, Table


@pytest.mark.parametrize("kind", [Files, Table])
@pytest.mark.parametrize("seed", SEEDS)
def test_the_end_is_a_fresh_runs_and_nothing_is_lost(lab, kind, seed):
    name = uuid.uuid4().hex[:8]
    outs = [Mount(Path(os.environ[f"SHARED_{client}"], name)) for client in "AB"]
    Game(lab, kind(Folder(lab.path)), outs, seed).play()
