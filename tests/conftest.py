import compileall
import os

import pytest

from tests.lab import ROOT, Lab
from tests.services.nvml import fake_gpus  # noqa: F401

_FOREIGN = ("SHARDRUN_", "SLURM_", "PBS_", "SGE_", "LSB_", "CUDA_VISIBLE_DEVICES", "JOB_COMPLETION_INDEX")


@pytest.fixture(scope="session", autouse=True)
def _plain_environment():
    """Tests must not depend on the settings or the scheduler of whoever runs them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(_FOREIGN)]:
            patch.delenv(name)
        patch.setenv("DO_NOT_TRACK", "1")
        yield


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


def pytest_configure(config):
    """Compile the package as an install does, or under PYTHONDONTWRITEBYTECODE every command would do so afresh."""
    if not hasattr(config, "workerinput"):
        compileall.compile_dir(ROOT / "shardrun", quiet=1)
