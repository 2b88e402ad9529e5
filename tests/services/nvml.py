"""Simulated GPUs behind the real nvidia-ml-py. fake_nvml.c lists the words that describe one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def gpu_uuid(index):
    return f"GPU-{index:08x}-0000-4000-8000-{index:012x}"


def mig_uuid(index, slot):
    return f"MIG-{index:04x}{slot:04x}-0000-4000-8000-{index:012x}"


def set_gpus(environment, *lines):
    """Change the GPUs that `fake_gpus` made, under a running program too."""
    path = Path(environment["FAKE_NVML_FILE"])
    draft = path.with_suffix(".new")
    draft.write_text("".join(f"{line}\n" for line in lines))
    draft.replace(path)


@pytest.fixture(scope="session")
def fake_gpus(tmp_path_factory):
    """`fake_gpus("gpu", "gpu util=97")` makes a machine, and returns the variables to add to a subprocess's.

    Each call makes a new machine with reservations of its own. The caller removes any CUDA_VISIBLE_DEVICES.
    """
    if sys.platform != "linux":
        pytest.skip("the simulated NVML is a Linux library")
    compiler = shutil.which("cc") or shutil.which("gcc") or shutil.which("clang")
    if not compiler:
        pytest.skip("simulated GPUs need a C compiler")
    library = tmp_path_factory.mktemp("nvml") / "libnvidia-ml.so.1"
    source = Path(__file__).with_name("fake_nvml.c")
    named = f"-Wl,-soname,{library.name}"
    subprocess.run([compiler, "-shared", "-fPIC", "-O1", named, "-o", library, source], check=True)

    def machine(*lines):
        folder = tmp_path_factory.mktemp("gpus")
        environment = {
            "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(library.parent), os.environ.get("LD_LIBRARY_PATH")])),
            "FAKE_NVML_FILE": str(folder / "gpus.txt"),
            "_SHARDRUN_RESERVATIONS": str(folder / "reservations"),
        }
        set_gpus(environment, *lines)
        return environment

    return machine
