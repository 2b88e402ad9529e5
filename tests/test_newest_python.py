"""A later Python gets later releases of some libraries than the oldest Python that shardrun runs on does."""

import shutil
import subprocess

import pytest

from tests.lab import ROOT

_NEEDED = "av chardet click filelock fsspec hypothesis numpy pillow psutil pytest pytest-timeout pytest-xdist xxhash"


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.skipif(not shutil.which("micromamba"), reason="the other Python is installed with micromamba")
def test_videos_are_read_with_the_pyav_that_python_3_12_gets(tmp_path):
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", tmp_path / "env", "-c", "conda-forge", "python=3.12", "pip"], check=True
    )
    python = tmp_path / "env/bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", *_NEEDED.split()], check=True)
    subprocess.run(
        [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/inputs/test_video.py"], cwd=ROOT, check=True
    )
