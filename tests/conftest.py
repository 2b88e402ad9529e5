import compileall
import contextlib
import os
import sys

import pytest

from tests import forks
from tests.lab import ROOT, Lab
from tests.services.nvml import fake_gpus  # noqa: F401

_FOREIGN = ("SHARDRUN_", "SLURM_", "PBS_", "SGE_", "LSB_", "CUDA_VISIBLE_DEVICES", "JOB_COMPLETION_INDEX")
_FRESH = (
    "test_outputs_mirror_the_inputs",
    "test_a_second_run_does_only",
    "test_arrays_go_to_parquet",
    "test_a_lost_runners_items_turn_stale",
    "test_nothing_outlives_its_runner",
    "test_an_engine_goes_even_if_all",
    "test_an_item_that_does_not_fit_beside",
    "test_real_engines.py",
)
_TORCH = (
    "test_a_timm_model_labels_photos",
    "test_a_batch_that_overflows_in_half",
    "test_with_no_flags_half_precision",
    "test_hf_parts.py",
    "test_what_a_model_may_take_whole",
    "test_a_gpu_that_torch_cannot_use",
)


@pytest.fixture(scope="session", autouse=True)
def _plain_environment():
    """Tests must not depend on the settings or the scheduler of whoever runs them."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(_FOREIGN)]:
            patch.delenv(name)
        patch.setenv("DO_NOT_TRACK", "1")
        yield


@pytest.fixture
def lab(tmp_path, request):
    if request.node.get_closest_marker("fresh") or any(each in request.node.nodeid for each in _FRESH):
        workers_from = None
    elif request.node.get_closest_marker("torch") or any(each in request.node.nodeid for each in _TORCH):
        workers_from = "torch"
    else:
        workers_from = "plain"
    with Lab(tmp_path, workers_from) as lab:
        yield lab


def pytest_addoption(parser):
    parser.addoption("--fresh", action="store_true", help="start every command as a new interpreter, not by a fork")


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # xdist's workers share what follows
        return
    # As an install does. Under PYTHONDONTWRITEBYTECODE, every command would compile the package afresh.
    compileall.compile_dir(ROOT / "shardrun", quiet=1)
    os.environ.pop(forks.FOLDER, None)
    if sys.platform == "linux" and not config.getoption("--fresh"):  # macOS's libraries do not survive a fork
        stack = contextlib.ExitStack()
        stack.enter_context(forks.servers())
        config.add_cleanup(stack.close)
