import ctypes
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pynvml
import pytest

from shardrun.devices import nvml
from tests.devices import probe
from tests.services.nvml import fake_gpus  # noqa: F401


class Job:
    """Calls the functions of probe.py in this process, each time in the job's environment and with NVML new."""

    def __init__(self, environment):
        self.environment = environment
        self.library = ctypes.CDLL(os.path.join(environment["LD_LIBRARY_PATH"].split(":")[0], "libnvidia-ml.so.1"))

    def call(self, function, **arguments):
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("CUDA_DEVICE_ORDER", raising=False)
            for name, value in self.environment.items():
                patch.setenv(name, value)
            patch.setattr(pynvml, "nvmlLib", self.library)
            patch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
            patch.setattr(nvml, "_library", nvml._library.__wrapped__)
            patch.setattr(logging.getLogger("shardrun"), "handlers", [])
            return json.loads(json.dumps(getattr(probe, function)(**arguments)))

    def choose(self, gpus=None, **arguments):
        return self.call("choose", gpus=gpus, **arguments)

    def kill(self):
        while probe.choices:
            probe.choices.pop().release()


class JobProcess(Job):
    """Runs probe.py as a process, for the tests of what happens between jobs."""

    def __init__(self, environment):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("CUDA_")}
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name("probe.py")],
            env=inherited | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def send(self, function, **arguments):
        print(json.dumps([function, arguments]), file=self.process.stdin, flush=True)

    def receive(self):
        return json.loads(self.process.stdout.readline())

    def call(self, function, **arguments):
        self.send(function, **arguments)
        return self.receive()

    def kill(self):
        with self.process:
            self.process.kill()


@pytest.fixture
def job():
    """`job(machine, visible="0,1")` starts a job on a machine from `fake_gpus`."""
    started = []

    def start(machine, visible=None, process=False, **variables):
        if visible is not None:
            variables["CUDA_VISIBLE_DEVICES"] = visible
        started.append((JobProcess if process else Job)(machine | variables))
        return started[-1]

    yield start
    for each in started:
        each.kill()


@pytest.fixture
def no_driver(fake_gpus):
    """A machine on which NVML does not start, even if the tests run beside a real GPU."""
    machine = fake_gpus()
    os.remove(machine["FAKE_NVML_FILE"])
    return machine
