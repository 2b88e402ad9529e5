"""The hand-written examples, under their schedulers' variables. The two scripts also run on a real Slurm."""

import os
import sys
from pathlib import Path

import pytest

from tests.cluster.standin import variables
from tests.lab import ROOT
from tests.services.nvml import gpu_uuid

EXAMPLES = ROOT / "examples/cluster"
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
WHERE = """
def work(path):
    return os.environ["CUDA_VISIBLE_DEVICES"]
"""


def test_the_torque_example_runs_from_home_on_the_gpu_that_it_was_given(lab, fake_gpus):
    (name,) = lab.inputs(1)
    lab.handler(WHERE)
    (lab.path / "gpus").write_text("node-gpu1\n")
    given = variables("torque", "4") | {"PBS_O_WORKDIR": str(lab.path), "PBS_GPUFILE": str(lab.path / "gpus")}
    env = fake_gpus("gpu", "gpu") | given | {"PATH": PATH, "SHARDRUN_GPUS": None}
    lab.start_program("bash", "-c", 'cd / && bash "$0"', EXAMPLES / "torque.pbs", env=env).wait()
    assert lab.result(name) == gpu_uuid(1)
    assert [(each["scheduler"], each["task"]) for each in lab.status()["runners"]] == [("torque", 4)]


def test_the_kubernetes_example_runs_as_a_pod_would(lab, fake_gpus):
    spec = pytest.importorskip("yaml").safe_load((EXAMPLES / "kubernetes.yaml").read_text())["spec"]
    pod = spec["template"]["spec"]
    (container,) = pod["containers"]
    assert (spec["completionMode"], pod["restartPolicy"]) == ("Indexed", "Never")
    assert spec["podFailurePolicy"]["rules"][1]["onExitCodes"]["containerName"] == container["name"]
    (mount,) = container["volumeMounts"]
    assert [volume["name"] for volume in pod["volumes"]] == [mount["name"]]

    (name,) = lab.inputs(1)
    lab.handler(WHERE)
    words = [word.replace(mount["mountPath"], str(lab.path)) for word in container["command"]]
    given = {"JOB_COMPLETION_INDEX": "2", "HOSTNAME": "shardrun-x7k-2", "PATH": PATH, "SHARDRUN_GPUS": None}
    lab.start_program(*words, env=fake_gpus("gpu") | given).wait()
    assert lab.result(name) == gpu_uuid(0)
    assert [(each["job"], each["task"]) for each in lab.status()["runners"]] == [("shardrun-x7k", 2)]
