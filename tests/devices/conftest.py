import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.services.nvml import fake_gpus  # noqa: F401


class Job:
    """A running probe.py."""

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

    def choose(self, gpus=None, **arguments):
        return self.call("choose", gpus=gpus, **arguments)

    def kill(self):
        with self.process:
            self.process.kill()


@pytest.fixture
def job():
    """`job(machine, visible="0,1")` starts a job on a machine from `fake_gpus`."""
    started = []

    def start(machine, visible=None, **variables):
        if visible is not None:
            variables["CUDA_VISIBLE_DEVICES"] = visible
        started.append(Job(machine | variables))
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
