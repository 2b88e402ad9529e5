"""A folder in which to run the real command as a user would, and to look at what it did."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import psutil

from tests import forks

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
PATIENCE = 120

PRELUDE = '''
import os, pathlib, signal, time
import shardrun

HERE = pathlib.Path(__file__).parent

def note(what):
    """Leave a line for the test to count."""
    with open(HERE / "notes", "ab", buffering=0) as file:
        file.write(os.fsencode(f"{what}\\0"))

def hold(gate="go"):
    """Wait until the test opens the gate."""
    while not (HERE / gate).exists():
        time.sleep(0.01)
'''

ECHO = """
def work(path):
    note(path.name)
    return {"text": path.read_text()}
"""


def until(condition, what="the condition", patience=PATIENCE):
    """Wait for something that must happen, and return it."""
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def numbered(count, first=0):
    """A CSV file's rows, each with its number as its id. From the first on, they have the header above them."""
    return "id,text\n" * (not first) + "".join(f"{at},word {at}\n" for at in range(first, first + count))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Run:
    """One command in a process group of its own, which stands for its machine."""

    def __init__(self, words, cwd, env, stem, stdin=None, workers_from=None, **more):
        """With `workers_from`, a fork server's name, the words start Python, and are run by a fork."""
        self._out, self._err = stem.with_suffix(".out"), stem.with_suffix(".err")
        read_end, write_end = os.pipe()
        with open(read_end, "rb") as typed, self._out.open("wb") as out, self._err.open("wb") as err:
            if workers_from:
                fds = {0: typed.fileno(), 1: out.fileno(), 2: err.fileno()}
                self.process = forks.Forked(
                    forks.address("plain"), words[1:], cwd, env, fds, workers_from=forks.address(workers_from)
                )
            else:
                self.process = subprocess.Popen(
                    words, cwd=cwd, env=env, stdin=typed, stdout=out, stderr=err, start_new_session=True, **more
                )
        with open(write_end, "wb") as keyboard:
            keyboard.write((stdin or "").encode())
        self.pid = self.process.pid

    @property
    def stdout(self):
        return self._out.read_text(errors="replace")

    @property
    def stderr(self):
        return self._err.read_text(errors="replace")

    @property
    def error(self):
        """The lines from "Error:" on."""
        assert "Error: " in self.stderr, self.stderr
        return self.stderr[("\n" + self.stderr).index("\nError: ") :]

    @property
    def is_running(self):
        return self.process.poll() is None

    def signal(self, number, group=True):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            (os.killpg if group else os.kill)(self.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def wait(self, code=0, patience=PATIENCE):
        """Wait for the exit, and insist on its code unless that is None."""
        try:
            self.code = self.process.wait(patience)
        except subprocess.TimeoutExpired:
            raise AssertionError(f"it did not end:\n{self.stderr}") from None
        assert code in (None, self.code), f"exit {self.code}, not {code}:\n{self.stderr}"
        return self


class Lab:
    def __init__(self, path, workers_from="plain"):
        """`workers_from` names a server of tests/forks.py. With None, every command is a new interpreter."""
        self._workers_from = workers_from if forks.FOLDER in os.environ else None
        self.path = Path(path)
        self.inp, self.out = self.path / "in", self.path / "out"
        self.env = {"SHARDRUN_GPUS": "none"}
        self._runs = []
        (self.path / "runs").mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for run in self._runs:
            if run.is_running:
                run.kill()

    def inputs(self, names):
        """Make inputs that hold their own names: so many, or these. A dict gives the contents."""
        if isinstance(names, int):
            names = [f"{at:05}.txt" for at in range(names)]
        for name in names:
            content = names[name] if isinstance(names, dict) else ascii(name)
            (self.inp / name).parent.mkdir(parents=True, exist_ok=True)
            (self.inp / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(names)

    def handler(self, source=ECHO):
        """Write the handler's file, and make its last function or class the model of later runs."""
        source = textwrap.dedent(source)
        (self.path / "handler.py").write_text(PRELUDE + source)
        last = [line for line in source.splitlines() if line.startswith(("def ", "async def ", "class "))][-1]
        self.env["SHARDRUN_MODEL"] = "handler.py:" + last.removeprefix("async ").split()[1].split("(")[0].rstrip(":")

    def start_program(self, *words, env=None, **more):
        merged = {name: value for name, value in (os.environ | self.env | (env or {})).items() if value is not None}
        stem = self.path / "runs" / str(len(self._runs))
        self._runs.append(Run([str(word) for word in words], self.path, merged, stem, **more))
        return self._runs[-1]

    def start_python(self, *words, **more):
        """Start `python WORDS`, which begin with -m or -c, with the package already imported where that can be."""
        if more.keys() <= {"env", "stdin"}:  # Popen's other keywords need Popen
            more["workers_from"] = self._workers_from
        return self.start_program(sys.executable, *words, **more)

    def start_command(self, *words, **more):
        return self.start_python("-m", "shardrun", *words, **more)

    def command(self, *words, code=0, **more):
        """Run `shardrun WORDS` to its end."""
        return self.start_command(*words, **more).wait(code)

    def start(self, *options, **more):
        """Start `shardrun in out OPTIONS`."""
        return self.start_command(self.inp, self.out, *options, **more)

    def start_checkpointing(self, *options, every=0.2, out=None, **more):
        """As `start`, with a checkpoint every so many seconds."""
        script = f"import shardrun.cli, shardrun.job.sinks.checkpoint_writer as w; w.INTERVAL = {every}; "
        return self.start_python("-c", script + "shardrun.cli.main()", self.inp, out or self.out, *options, **more)

    def run(self, *options, code=0, **more):
        return self.start(*options, **more).wait(code)

    def status(self):
        import shardrun

        return json.loads(json.dumps(shardrun.status(self.out)))

    def open_gate(self, gate="go"):
        (self.path / gate).touch()

    def notes(self):
        file = self.path / "notes"
        return [os.fsdecode(each) for each in file.read_bytes().split(b"\0")[:-1]] if file.exists() else []

    def counts(self):
        return Counter(self.notes())

    def files(self):
        """Every file in OUT but shardrun's own folder."""
        found = (Path(at, name).relative_to(self.out) for at, _, names in os.walk(self.out) for name in names)
        return sorted(str(path) for path in found if path.parts[0] != ".shardrun")

    def outputs(self):
        return [name for name in self.files() if not Path(name).name.startswith(".")]

    def placeholders(self):
        return [name for name in self.files() if ".claim" in Path(name).suffix]

    def checkpoints(self):
        return [name for name in self.files() if ".checkpoint" in Path(name).suffix]

    def collected(self, *options):
        said = self.command("collect", self.out, "all.jsonl", *options).stderr
        records = [json.loads(line) for line in (self.path / "all.jsonl").read_text().splitlines()]
        assert f"Wrote {len(records):,} record" in said
        return records

    def drafts(self):
        return [name for _, _, names in os.walk(self.out / ".shardrun/tmp") for name in names]

    def result(self, name):
        return json.loads((self.out / f"{name}.json").read_text())

    def failures(self):
        return {each["item"]: each for each in self.status()["failures"]}

    def assert_complete(self, names):
        """OUT holds the echoed outputs of these inputs and `.shardrun`, and nothing else."""
        assert self.files() == sorted(f"{name}.json" for name in names)
        assert self.drafts() == []
        assert all(self.result(name)["text"] == ascii(name) for name in names)
