"""A job over a few text files, run in this process, and the things that a user does to its folders."""

import json
import os
import shutil
import time

import pytest
from click.testing import CliRunner

from shardrun import cli
from shardrun.job.protocol import layout

TEXTS = {"a.txt": "apple", "b.txt": "berry", "sub/c.txt": "cocoa"}
SHOUT = """
def work(path, mark=""):
    note(path.name)
    if (text := path.read_text()) == "wrong":
        raise ValueError("no good")
    return f"{path.name} {text.upper()}{mark}"
"""


class FileJob:
    def __init__(self, lab, run):
        self.lab, self._run = lab, run
        self.model, self.options = f"{lab.path}/handler.py:work", {"suffix": ".json"}
        self.summary = None
        lab.handler(SHOUT)

    def run(self, code=0, **options):
        """Return the sorted notes that this run's handler has left."""
        before = len(self.lab.notes())
        self.summary = self._run(self.model, self.lab.inp, **self.options | options)
        assert self.summary.exit_code == code
        return sorted(self.lab.notes()[before:])

    def command(self, name, *words, code=0, typed=None):
        done = CliRunner().invoke(cli.shardrun, [name, str(self.lab.out), *words], typed, catch_exceptions=False)
        assert done.exit_code == code, done.output
        return done.output

    def write(self, texts):
        wait_for_the_clock(self.lab.path)
        self.lab.inputs(texts)

    def copy_inputs(self):
        """Give every input new times and a new inode, as `cp -r` does."""
        wait_for_the_clock(self.lab.path)
        old = self.lab.inp.rename(self.lab.path / "old-in")
        shutil.copytree(old, self.lab.inp, copy_function=shutil.copy)
        shutil.rmtree(old)

    def forget_records(self):
        shutil.rmtree(self.lab.out / layout.RECORDS)

    def contents(self):
        return {name: (self.lab.out / name).read_text() for name in self.lab.outputs()}

    def aside(self):
        return sorted(path.read_text() for path in (self.lab.out / layout.ASIDE).rglob("*") if path.is_file())

    def assert_current(self, mark=""):
        """OUT holds what `SHOUT` makes of IN as it is now, and nothing else."""
        inputs = [path for path in self.lab.inp.rglob("*") if path.is_file()]
        expected = {f"{p.relative_to(self.lab.inp)}.json": f"{p.name} {p.read_text().upper()}{mark}" for p in inputs}
        assert {name: json.loads(text) for name, text in self.contents().items()} == expected
        assert (self.lab.files(), self.lab.drafts()) == (sorted(expected), [])
        assert self.lab.status()["complete"]


@pytest.fixture
def job(lab, run):
    return FileJob(lab, run)


@pytest.fixture
def done(job):
    """The job, finished over `TEXTS`."""
    job.write(TEXTS)
    assert job.run() == ["a.txt", "b.txt", "c.txt"]
    return job


def swap(one, other):
    spare = one.rename(one.with_name("spare"))
    other.rename(one)
    spare.rename(other)


def snapshot(folder):
    return {path: path.stat().st_ctime_ns for path in folder.rglob("*")}


def wait_for_the_clock(folder):
    """Files' times move in steps of some milliseconds."""
    (probe := folder / "clock").touch()
    before = probe.stat().st_mtime_ns
    while probe.stat().st_mtime_ns == before:
        time.sleep(0.002)
        os.utime(probe)
