"""The scenarios of tests/job/two_clients*.py on real shared filesystems, each mounted by two clients."""

import contextlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.lab import ROOT

pytestmark = [pytest.mark.service, pytest.mark.timeout(900)]

SERVICES = ROOT / "tests/services"
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="NFS runs in User-Mode Linux, which needs x86-64")


@contextlib.contextmanager
def service(script):
    with tempfile.TemporaryDirectory(prefix="shardrun-") as name:  # not tmp_path: sockets in it need short names
        folder = Path(name, "fs")
        try:
            subprocess.run([SERVICES / script, "up", folder], check=True)
            yield folder
        finally:
            subprocess.run([SERVICES / script, "down", folder], check=True)


def run_scenarios(tmp_path, *prefix, file="two_clients.py", **env):
    words = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--tb=short", f"--basetemp={tmp_path}/labs"]
    run = subprocess.run([*prefix, *words, f"tests/job/{file}"], cwd=ROOT, env=os.environ | env, check=False)
    assert run.returncode == 0, "see the captured output"


def test_moosefs(tmp_path):
    with service("moosefs.sh") as folder:
        run_scenarios(tmp_path, SHARED_A=f"{folder}/a", SHARED_B=f"{folder}/b")


@needs_x86
@pytest.mark.parametrize("options", ["vers=4.2", "vers=3,nolock"])
def test_nfs(tmp_path, options):
    with service("nfs.sh") as folder:
        run_scenarios(tmp_path, SERVICES / "nfs.sh", "run", folder, "--", NFS_OPTS=options)


@needs_x86
def test_edits_under_faults_on_nfs(tmp_path):
    seeds = f"EDIT_SEEDS={os.environ.get('EDIT_SEEDS', '0')}"  # the guest gets few of our variables
    with service("nfs.sh") as folder:
        run_scenarios(tmp_path, SERVICES / "nfs.sh", "run", folder, "--", "env", seeds, file="two_clients_edits.py")
