import itertools

import pytest

from tests.services.engine import StandInEngine, answer


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHARDRUN_GPUS", "none")


@pytest.fixture
def engine():
    """No two of its answers are alike, so an answer tells which request it came from."""
    numbers = itertools.count()
    with StandInEngine(lambda asked: answer(f"{asked.prompt} #{next(numbers)}")) as engine:
        yield engine
