"""The plain job: mirror IN into OUT, once, from any number of runners."""

import json
import signal
import subprocess
import sys
from collections import Counter

import pytest

from tests.lab import ECHO, is_running, until

HELD = """
def work(path):
    note(f"{path.name} {os.getpid()}")
    if os.environ.get("HOLD"):
        hold()
    return {"text": path.read_text()}
"""


@pytest.mark.fresh
def test_outputs_mirror_the_inputs(lab):
    names = lab.inputs(["a.txt", "cats/a.txt", "cats/old/a.txt", "x.jpg", "x.png"])
    lab.handler()
    run = lab.run("--workers-per-gpu", 2)
    lab.assert_complete(names)
    assert "5 of 5 items done" in run.stderr
    assert run.stdout == ""
    assert (lab.out / ".shardrun/complete").read_text() == "5\n"
    assert "5 of 5 items done" in next((lab.out / ".shardrun/logs").iterdir()).read_text()


@pytest.mark.fresh
def test_a_second_run_does_only_what_is_missing(lab):
    lab.inputs(4)
    lab.handler('note("loaded")' + ECHO)
    lab.run()
    lab.run()
    assert lab.counts()["loaded"] == 1, "with nothing missing, the model must not be loaded"
    (lab.out / "00002.txt.json").unlink()
    lab.inputs(["new.txt"])
    lab.run()
    assert sorted(lab.notes()[5:]) == ["00002.txt", "loaded", "new.txt"]


def test_four_runners_compute_each_item_once_and_share_fairly(lab):
    names = lab.inputs([f"{at % 3}/{at:04}.txt" for at in range(1000)])
    lab.handler("""
        note("ready")
        hold()

        def work(path):
            time.sleep(0.024)
            return {"text": path.read_text(), "runner": os.getpgrp(), "_": note(path.name)}
    """)
    runs = [lab.start("--workers-per-gpu", 2) for _ in range(4)]
    until(lambda: lab.counts()["ready"] == 8)
    lab.open_gate()
    for run in runs:
        run.wait()
    lab.assert_complete(names)
    assert Counter(lab.notes()[8:]) == {name[2:]: 1 for name in names}
    shares = Counter(lab.result(name)["runner"] for name in names)
    assert len(shares) == 4
    assert min(shares.values()) > 1000 / 4 / 2


def test_eight_long_items_and_four_runners_is_two_each(lab):
    lab.inputs(8)
    lab.handler("""
        note("ready")
        hold()

        class Slow(shardrun.Handler):
            def load(self, item):
                return item.name

            def predict(self, batch):
                time.sleep(4 * len(batch))
                return [os.getpgrp()] * len(batch)
    """)
    runs = [lab.start() for _ in range(4)]
    until(lambda: lab.counts()["ready"] == 4)
    lab.open_gate()
    for run in runs:
        run.wait()
    assert sorted(Counter(lab.result(name[:-5]) for name in lab.outputs()).values()) == [2, 2, 2, 2]


def test_items_claimed_while_work_was_quick_are_given_back_when_it_turns_slow(lab):
    names = lab.inputs(300)
    lab.handler("""
        def work(path):
            if path.name == "00100.txt":
                hold()
            return {"text": path.read_text()}
    """)
    run = lab.start("--workers-per-gpu", 2)
    until(lambda: len(lab.outputs()) == 299, "the free worker to do all the rest")
    lab.open_gate()
    run.wait()
    lab.assert_complete(names)


@pytest.mark.fresh
def test_a_restart_after_kill_9_waits_for_nothing(lab):
    names = lab.inputs(6)
    lab.handler(HELD)
    first = lab.start("--stale-after", "1h", "--workers-per-gpu", 2, env={"HOLD": "1"})
    until(lambda: len(lab.notes()) == 2)
    first.kill()
    assert len(lab.placeholders()) == 2
    lab.run("--stale-after", "1h")
    lab.assert_complete(names)


def test_a_frozen_runner_is_taken_over_and_harms_nothing_when_it_wakes(lab):
    names = lab.inputs(6)
    lab.handler(HELD)
    frozen = lab.start("--stale-after", 1, env={"HOLD": "1"})
    until(lab.notes)
    frozen.signal(signal.SIGSTOP)
    lab.run()
    lab.assert_complete(names)
    before = {name: (lab.out / name).stat().st_ino for name in lab.outputs()}
    lab.open_gate()
    frozen.signal(signal.SIGCONT)
    frozen.wait()
    lab.assert_complete(names)
    assert {name: (lab.out / name).stat().st_ino for name in lab.outputs()} == before


def test_a_waiting_runner_frees_its_device_and_comes_back_if_the_other_dies(lab):
    names = lab.inputs(3)
    lab.handler(HELD)
    holder = lab.start(env={"HOLD": "1"})
    until(lab.notes)
    waiter = lab.start()
    until(lambda: len(lab.outputs()) == 2)
    until(lambda: not is_running(int(lab.notes()[-1].split()[1])), "the waiting runner's worker to leave")
    assert waiter.is_running
    holder.kill()
    waiter.wait()
    lab.assert_complete(names)


def test_an_item_that_raises_is_recorded_and_its_neighbours_finish(lab):
    lab.inputs(["a.txt", "bad.txt", "c.txt"])
    lab.handler("""
        def work(path):
            note(path.name)
            return 1 / (path.name != "bad.txt")
    """)
    run = lab.run(code=1)
    assert lab.files() == [".bad.txt.json.failed", "a.txt.json", "c.txt.json"]
    assert lab.counts() == {"a.txt": 1, "bad.txt": 2, "c.txt": 1}
    assert "handler.py" in run.stderr
    assert "shardrun/worker" not in run.stderr
    failure = lab.failures()["bad.txt"]
    assert (failure["error"], failure["stage"], failure["attempts"]) == (
        "ZeroDivisionError: division by zero",
        "predict",
        2,
    )
    lab.run(code=1)
    assert lab.counts()["bad.txt"] == 2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["nowhere/", "out"], "IN does not exist: nowhere"),
        (["nowhere", "out"], "no command 'nowhere', and no IN"),
        (["empty", "out"], "no files"),
        (["in", "in"], "same folder"),
        (["in", "."], "IN lies inside OUT"),
        (["in", "handler.py"], "OUT must be a folder"),
        (["in", "out", "--model", "handler.py:wrok"], "Did you mean 'work'?"),
        (["in", "out", "--model", "handlr.py:work"], "Did you mean 'handler.py'?"),
        (["in", "out", "--model", "no.such:work"], "no module 'no.such'"),
        (["in", "out", "--model", "net.onnx"], "net.onnx does not exist"),
        (["in", "out", "--model", "resnet18"], "timm:resnet18"),
        (["in", "out", "--stale-after", "soon"], "--stale-after cannot be 'soon'"),
        (["in", "out", "--include", "*.jpg"], "leave none of the 2 files"),
        (["in", "out", "-o", "size=3"], "work has no option 'size'"),
        (["in", "out", "--workers-per-gpus", "2"], "--workers-per-gpu"),
        (["stauts", "--json"], "Did you mean 'status'?"),
    ],
)
def test_a_mistake_is_named_briefly_and_binds_no_one(lab, words, cause):
    lab.inputs(2)
    lab.handler()
    (lab.path / "empty").mkdir()
    run = lab.command(*words, code=2)
    assert cause in run.error
    assert len(run.error.splitlines()) <= 2
    assert "Traceback" not in run.stderr
    assert not lab.out.exists()


def test_a_handler_that_does_not_load_shows_its_own_frames(lab):
    lab.inputs(2)
    lab.handler("import no_such_library" + ECHO)
    run = lab.run("--workers-per-gpu", 3, code=2)
    assert run.stderr.count("import no_such_library") == 1
    assert "shardrun/models" not in run.stderr
    assert not lab.out.exists()


def test_flags_win_over_variables_and_those_over_the_file(lab):
    lab.inputs(1)
    lab.handler("def work(path, **options): return options")
    (lab.path / "shardrun.toml").write_text('drop-extension = true\n[option]\na = "file"\nb = "file"\nc = "file"\n')
    run = lab.run("-o", "c=3", "-o", "d=true", env={"SHARDRUN_OPTION": "b=0.5 c=variable"})
    assert lab.result("00000") == {"a": "file", "b": 0.5, "c": 3, "d": True}
    assert "shardrun.toml" in run.stderr


def test_the_runner_and_the_import_stay_clear_of_heavy_libraries(lab):
    lab.inputs(2)
    lab.handler("import numpy" + ECHO)
    script = """
import sys, shardrun, shardrun.cli
heavy = {"torch", "numpy", "PIL", "handler", "fsspec"}
shardrun.cli.shardrun(["--help"], standalone_mode=False)
assert not (heavy | {"tqdm", "filelock", "shardrun.runner"}) & set(sys.modules), "--help"
assert shardrun.run("in", "out").done == 2
assert not heavy & set(sys.modules), "run"
"""
    lab.start_program(sys.executable, "-c", script).wait()


def test_a_terminal_gets_a_bar(lab):
    lab.inputs(3)
    lab.handler("def work(path): time.sleep(0.3); return 1")
    script = "import pty, sys; sys.exit(pty.spawn([sys.executable, '-m', 'shardrun', 'in', 'out']))"
    shown = lab.start_program(sys.executable, "-c", script).wait().stdout
    assert "%|" in shown
    assert "/3 [" in shown


def test_python_takes_functions_and_classes_from_main(lab):
    lab.inputs(3)
    script = """
import json, shardrun
FACTOR = 2

class Sized(shardrun.Handler):
    def __init__(self, more=0):
        self.more = more
    def predict(self, batch):
        return [FACTOR * path.stat().st_size + self.more for path in batch]

first = shardrun.run("in", "out", model=Sized, option={"more": 1}, workers_per_gpu=2)
second = shardrun.run("in", "other", model=lambda path: 1 / int(path.stem), retries=0)
try:
    shardrun.run("in", "third", model=Sized, worker_per_gpu=2)
except shardrun.UsageError as error:
    counts = [first.done, first.failed, second.done, second.failed, shardrun.status("other")["failed"]]
    print(json.dumps([*counts, str(error)]))
"""
    *counts, error = json.loads(lab.start_program(sys.executable, "-c", script).wait().stdout)
    assert counts == [3, 0, 2, 1, 1]
    assert "Did you mean 'workers_per_gpu'?" in error
    assert lab.result("00000.txt") == 2 * len("'00000.txt'") + 1


def test_version():
    import shardrun

    shown = subprocess.run([sys.executable, "-m", "shardrun", "--version"], capture_output=True, text=True, check=True)
    assert shown.stdout == f"shardrun {shardrun.__version__}\n"


def test_it_runs_on_a_python_without_memfd_create_as_condas_is(lab):
    names = lab.inputs(3)
    lab.handler()
    (lab.path / "sitecustomize.py").write_text("import os; vars(os).pop('memfd_create', None)")
    lab.run(env={"PYTHONPATH": str(lab.path)})
    lab.assert_complete(names)
