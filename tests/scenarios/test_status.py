"""Seeing the job: counts, time left, and what holds it back."""

import json
import os
import signal
import time

import pytest

from tests.lab import until

COUNTS = ("done", "failed", "running", "stale", "pending")


def snapshot(folder):
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in folder.rglob("*")}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_runners_items_turn_stale_and_asking_changes_nothing(lab, number):
    lab.inputs(10)
    lab.handler("""
        def work(path):
            if path.name == "00004.txt":
                note("stuck")
                hold()
            return 1 / (path.name != "00001.txt")
    """)
    run = lab.start("--stale-after", 2)
    until(lambda: lab.notes() and (now := lab.status())["done"] == 3 and now["failed"] == 1)
    assert lab.status()["running"] >= 1
    assert lab.status()["oldest_claim"]["output"] >= "00004.txt.json"
    until(lambda: lab.status()["runners"][0]["devices"], "a heartbeat that names the devices")
    run.signal(number)
    until(lambda: lab.status()["stale"])
    before = snapshot(lab.out)
    now = json.loads(lab.command("status", "out", "--json").stdout)
    assert "nothing is running it" in lab.command("status", "out").stdout
    assert snapshot(lab.out) == before
    assert (now["running"], now["stale"], now["eta_seconds"]) == (0, len(lab.placeholders()), None)
    assert sum(now[name] for name in COUNTS) == now["total"] == 10
    assert [(each["host"], each["state"], each["devices"]) for each in now["runners"]] == [
        (os.uname()[1], "stale", ["cpu"])
    ]


@pytest.mark.slow
def test_the_time_left_is_about_right_a_third_of_the_way_through(lab):
    lab.inputs(600)
    lab.handler("def work(path): time.sleep(0.1); return time.monotonic()")
    runs = [lab.start() for _ in range(2)]
    until(lambda: len(lab.outputs()) >= 200)
    asked, promised = time.monotonic(), lab.status()["eta_seconds"]
    for run in runs:
        run.wait()
    assert promised == pytest.approx(max(lab.result(name[:-5]) for name in lab.outputs()) - asked, rel=0.25)


@pytest.mark.parametrize("stage", ["load", "predict", "save"])
def test_the_slow_stage_is_named_during_the_run_and_after_it(lab, stage):
    lab.inputs(2000)
    lab.handler(f"""
        def spend(stage):
            time.sleep(0.1 * (stage == {stage!r}))

        class Work(shardrun.Handler):
            batch_size = 1

            def load(self, item):
                spend("load")

            def predict(self, batch):
                spend("predict")
                return [b"1"]

            def save(self, result, item, path):
                spend("save")
                path.write_bytes(result)
    """)
    assert "Bottleneck" not in lab.run("--limit", 2, "--no-fsync").stderr  # too short a run for advice
    assert (lab.status()["bottleneck"], lab.status()["advice"]) == (stage, None)
    run = lab.start("--loaders", 1, "--no-fsync")
    until(lambda: any(each["state"] == "running" and each["done"] > 3 for each in lab.status()["runners"]))
    assert lab.status()["bottleneck"] == stage
    run.kill()


def test_watch_ends_with_the_job_and_failures_are_grouped_by_cause(lab):
    lab.inputs(9)
    lab.handler("""
        def work(path):
            note(1)
            hold()
            if int(path.stem) % 2:
                raise ValueError(f"{path} has {int(path.stem) * 100} pixels")
            return 1 / (path.stem != "00004")
    """)
    watch = lab.start_command("status", "out", "--watch")
    until(lambda: "Waiting for a runner" in watch.stderr)
    run = lab.start()
    until(lambda: "0 done" in watch.stdout)
    lab.open_gate()
    run.wait(1)
    last = watch.wait(1).stdout.rpartition("100 %")[2]
    assert "4 done, 5 failed" in last
    assert "4  ValueError" in last
    assert "1  ZeroDivisionError" in last


def test_outputs_are_counted_before_any_scan_has_ended(lab):
    lab.inputs(["a", "one/b", "one/two/c", "d.json/e"])
    lab.handler()
    lab.run()
    (lab.out / ".shardrun/selection").unlink()
    assert lab.status()["done"] == 4


def test_a_job_that_no_run_has_closed_says_so_although_every_item_is_done(lab):
    lab.inputs(1)
    lab.handler()
    lab.run()
    assert "Run the same command again" not in lab.command("status", "out").stdout
    (lab.out / ".shardrun/complete").unlink()
    assert "Run the same command again" in lab.command("status", "out").stdout


@pytest.mark.parametrize("words", ["statsu", "statsu out", "stats out --watch"])
def test_a_mistyped_command_is_guessed_and_not_taken_for_in(lab, words):
    said = lab.command(*words.split(), code=2).stderr
    assert said == f"Error: There is no command {words.split()[0]!r}, and no IN of that name. Did you mean 'status'?\n"


def test_a_folder_without_a_job_is_refused(lab):
    lab.inputs(1)
    assert "does not exist" in lab.command("status", "out", code=2).error
    assert "holds no job" in lab.command("status", "in", code=2).error


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sta", "status"),
        ("--workers", "--workers-per-gpu"),
        ("in out --drop", "--drop-extension"),
        ("redo out --ch", "--changed"),
    ],
)
def test_shell_completion(lab, typed, offered):
    words = {
        "_SHARDRUN_COMPLETE": "bash_complete",
        "COMP_WORDS": f"shardrun {typed}",
        "COMP_CWORD": str(len(typed.split())),
    }
    assert f"plain,{offered}\n" in lab.command(env=words).stdout
