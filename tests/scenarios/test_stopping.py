"""Signals, time limits, and runners that come and go."""

import json
import os
import random
import signal
import sys
import threading
import time

import pytest

from tests.lab import is_running, until

STUCK = """
import ctypes

def work(path):
    if path.name >= "00003" and os.environ.get("STUCK"):
        note(os.getpid())
        (ctypes.PyDLL if os.environ["STUCK"] == "gil" else ctypes.CDLL)(None).system(b"sleep 600")
        hold()
    return {"text": path.read_text()}
"""


@pytest.mark.parametrize(
    ("number", "group", "how", "code"),
    [
        (signal.SIGINT, True, "free", 130),
        (signal.SIGINT, False, "gil", 130),
        (signal.SIGTERM, True, "gil", 143),
        (signal.SIGTERM, False, "free", 143),
        (signal.SIGUSR1, True, "free", 143),
        (signal.SIGUSR2, False, "free", 143),
        (signal.SIGHUP, True, "free", 143),
    ],
)
def test_a_signal_releases_claims_in_the_middle_of_an_item(lab, number, group, how, code):
    lab.inputs(8)
    lab.handler(STUCK)
    # The tests themselves may be under nohup.
    run = lab.start(env={"STUCK": how}, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    worker = int(until(lab.notes)[0])
    done = lab.outputs()
    run.signal(number, group)
    run.wait(code)
    assert lab.files() == lab.outputs() >= done
    assert lab.drafts() == []
    assert not is_running(worker)
    assert [runner["state"] for runner in lab.status()["runners"]] == ["ended"]
    assert f"Stopped by {number.name}" in run.stderr
    assert "Traceback" not in run.stderr


def test_what_is_computed_is_published_on_the_way_out(lab):
    lab.inputs(5)
    lab.handler("""
        class Work(shardrun.Handler):
            def predict(self, batch):
                return batch

            def save(self, result, item, path):
                note(item.name)
                time.sleep(0.3)
                path.write_text("1")
    """)
    run = lab.start()
    until(lab.notes)
    run.signal(signal.SIGTERM)
    run.wait(143)
    assert lab.files() == sorted(f"{name}.json" for name in lab.notes())


def test_a_command_killed_by_the_same_signal_is_not_a_failure(lab):
    lab.inputs(3)
    run = lab.start("--retries", 0, "--", "sh", "-c", 'printf "x\\0" >>notes; exec sleep 600')
    until(lab.notes)
    run.signal(signal.SIGINT)
    run.wait(130)
    assert lab.files() == []


def test_a_second_ctrl_c_leaves_at_once(lab):
    lab.inputs(1)
    lab.handler("""
        class Work(shardrun.Handler):
            def predict(self, batch):
                note(os.getpid())
                os.killpg(0, signal.SIGINT)
                os.kill(os.getpid(), signal.SIGSTOP)  # so that the first Ctrl-C has to wait out its grace
    """)
    run = lab.start()
    worker = int(until(lab.notes)[0])
    until(lambda: run.signal(signal.SIGINT, group=False) or not run.is_running)
    run.wait(130)
    assert "Stopped by" not in run.stderr
    until(lambda: not is_running(worker))


def test_a_signal_while_the_model_loads_leaves_no_trace(lab):
    lab.inputs(1)
    lab.handler("note('loading'); hold()\ndef work(path): pass")
    run = lab.start()
    until(lab.notes)
    run.signal(signal.SIGINT)
    assert "Traceback" not in run.wait(130).stderr
    assert not lab.out.exists()


def test_max_time_stops_cleanly_and_the_same_command_goes_on(lab):
    names = lab.inputs(8)
    lab.handler(STUCK)
    assert "Stopped by --max-time" in lab.run("--max-time", "2s", env={"STUCK": "free"}, code=75).stderr
    assert lab.files() == lab.outputs()
    lab.run("--max-time", "00:10:00")
    lab.assert_complete(names)


def test_limit_stops_after_so_many_and_estimates_the_job(lab):
    lab.inputs(200)
    lab.handler("time.sleep(1)\ndef work(path): time.sleep(0.05); return 'x' * 997")
    run = lab.run("--limit", 7, "--workers-per-gpu", 2)
    assert len(lab.files()) == 7
    assert "for the whole job" in run.stderr
    assert "200 kB of output" in run.stderr
    assert not (lab.out / ".shardrun/complete").exists()
    lab.run("--limit", 1000, "--workers-per-gpu", 8)
    assert lab.status()["complete"]


def test_no_wait_leaves_a_live_runners_items_but_not_a_lost_ones(lab):
    names = lab.inputs(4)
    lab.handler(STUCK)
    holder = lab.start("--stale-after", 3, env={"STUCK": "free"})
    until(lab.notes)
    assert "Other runners are doing the rest" in lab.run("--no-wait").stderr
    assert len(lab.placeholders()) == 1
    holder.signal(signal.SIGSTOP)
    lab.run("--no-wait")
    lab.assert_complete(names)
    assert lab.status()["complete"]


def test_a_long_item_is_not_taken_even_by_a_runner_whose_clock_is_ahead(lab):
    names = lab.inputs(1)
    lab.handler("def work(path): note(path.name); time.sleep(6); return {'text': path.read_text()}")
    first = lab.start("--stale-after", 2)
    until(lab.notes)
    ahead = "import time; now = time.time; time.time = lambda: now() + 7200; import shardrun.cli; shardrun.cli.main()"
    lab.start_program(sys.executable, "-c", ahead, "in", "out", "--stale-after", 1).wait()
    first.wait()
    assert lab.notes() == names


def test_time_spent_suspended_does_not_count_towards_a_timeout(lab):
    lab.inputs(1)
    lab.handler("def work(path): note(1); hold(); return 1")
    run = lab.start("--timeout", 2, "--retries", 0)
    until(lab.notes)
    run.signal(signal.SIGSTOP)
    time.sleep(2.5)
    run.signal(signal.SIGCONT)
    time.sleep(0.3)
    lab.open_gate()
    run.wait()
    assert lab.notes() == ["1"]


def test_runners_killed_and_frozen_twice_a_second_lose_nothing(lab):
    names = lab.inputs(1000)
    lab.handler("""
        class Work(shardrun.Handler):
            def predict(self, batch):
                time.sleep(0.001 if (HERE / "go").exists() else 0.02 * len(batch))
                return batch

            def save(self, result, item, path):
                with open(path, "w") as file:
                    file.write('{"text": "%s", "pad": "%s' % (result.read_text(), "x" * 5000))
                    file.flush()
                    time.sleep(0.002)
                    file.write('", "by": %d}' % os.getpid())
    """)
    first_seen, faults, reading = {}, [], True

    def read():
        while reading:
            for name in lab.outputs():
                try:
                    version = ((lab.out / name).stat().st_ino, json.loads((lab.out / name).read_text())["by"])
                    assert first_seen.setdefault(name, version) == version, "replaced"
                except Exception as error:
                    faults.append((name, error))
            time.sleep(0.05)

    reader = threading.Thread(target=read)
    reader.start()
    chance, frozen = random.Random(7), []
    options = ("--stale-after", 1, "--batch-size", 4)
    runs = [lab.start(*options) for _ in range(3)]
    try:
        for _ in range(14):
            time.sleep(0.5)
            victim = runs.pop(0)
            if chance.random() < 0.5:
                victim.kill()
            else:
                victim.signal(signal.SIGSTOP)
                frozen.append(victim)
            runs.append(lab.start(*options))
        lab.open_gate()
        for run in runs:
            run.wait()
        for run in frozen:
            run.signal(signal.SIGCONT)
        for run in frozen:
            run.wait()
    finally:
        reading = False
        reader.join()
    assert faults == []
    lab.assert_complete(names)
    assert all(os.stat(lab.out / name).st_ino == version[0] for name, version in first_seen.items())


def test_a_command_that_ends_early_and_happily_on_a_signal_is_not_published(lab):
    lab.inputs(2)
    run = lab.start("--", "sh", "-c", 'trap "exit 0" TERM; echo half; printf "x\\0" >>notes; sleep 600 & wait')
    until(lab.notes)
    run.signal(signal.SIGTERM)
    run.wait(143)
    assert lab.files() == []
