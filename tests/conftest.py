import compileall
import contextlib
import gc
import os
import sys

import pytest

from tests import forks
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


@pytest.fixture(scope="module", autouse=True)
def _small_heap():
    """The product calls the garbage collector, which would scan all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def lab(tmp_path, request):
    if request.node.get_closest_marker("fresh"):
        workers_from = None
    elif request.node.get_closest_marker("torch"):
        workers_from = "torch"
    else:
        workers_from = "plain"
    with Lab(tmp_path, workers_from) as lab:
        yield lab


@pytest.fixture(scope="session")
def small_whisper(tmp_path_factory):
    """The folder of a Whisper with random weights, whose words depend on the sound."""
    from benchmarks.gpu.whisper import make

    make(folder := tmp_path_factory.mktemp("whisper"), "small")
    return folder


def pytest_addoption(parser):
    parser.addoption("--fresh", action="store_true", help="start every command as a new interpreter, not by a fork")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Importing the tests makes a million permanent objects, which each garbage collection would scan in vain."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # xdist's workers share what follows
        return
    # There are more processes than cores, so an idle thread of a numerical library must sleep, not spin.
    os.environ.update(OMP_WAIT_POLICY="PASSIVE", OPENBLAS_THREAD_TIMEOUT="4")
    # As an install does. Under PYTHONDONTWRITEBYTECODE, every command would compile the package afresh.
    compileall.compile_dir(ROOT / "shardrun", quiet=1)
    os.environ.pop(forks.FOLDER, None)
    if sys.platform == "linux" and not config.getoption("--fresh"):  # macOS's libraries do not survive a fork
        stack = contextlib.ExitStack()
        stack.enter_context(forks.servers())
        config.add_cleanup(stack.close)
