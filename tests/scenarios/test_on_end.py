"""`--on-end` runs once for each time that a job is completed."""

import os
import signal
import sys

from tests.lab import until

NOTE = 'echo "$SHARDRUN_EXIT $SHARDRUN_OUT ${SHARDRUN_ON_END-none}" >> ended'
HELD = "echo $$ >> started; while [ ! -e go ]; do sleep 0.02; done; echo >> ended"


def lines(lab, name="ended"):
    return (lab.path / name).read_text().splitlines() if (lab.path / name).exists() else []


def test_runners_that_end_together_run_it_once_and_only_new_work_makes_it_due_again(lab):
    lab.out = lab.path / "out $(touch oops)"
    lab.inputs(12)
    lab.handler("def work(path):\n note(1)\n hold()\n return 1 / (path.name != 'bad')")
    lab.env["SHARDRUN_ON_END"] = NOTE
    runs = [lab.start() for _ in range(3)]
    until(lambda: len(lab.notes()) == 3)
    lab.open_gate()
    for run in runs:
        run.wait()
    lab.run()
    assert lines(lab) == [f"0 {lab.out} none"]
    lab.inputs(["bad", "good", "better"])
    lab.run("--limit", 1, code=None)
    assert len(lines(lab)) == 1
    lab.run(code=1)
    lab.run(code=1)
    assert lines(lab)[1:] == [f"1 {lab.out} none"]
    assert "--on-end exited with status 4" in lab.run("--on-end", "exit 4", code=1).stderr
    assert not (lab.path / "oops").exists()


def test_it_is_taken_over_from_a_runner_that_is_stopped_or_killed(lab):
    lab.inputs(1)
    lab.handler()
    stopped = lab.start("--on-end", HELD)
    until(lambda: lines(lab, "started"))
    stopped.signal(signal.SIGTERM, group=False)
    assert "--on-end was stopped" in stopped.wait(143).stderr
    killed = lab.start("--on-end", HELD)
    until(lambda: len(lines(lab, "started")) == 2)
    lab.run("--on-end", HELD, "--no-wait")
    waiting = lab.start("--on-end", HELD)
    until(lambda: "Another runner is running --on-end" in waiting.stderr)
    killed.kill()
    lab.open_gate()
    waiting.wait()
    assert (len(lines(lab, "started")), len(lines(lab))) == (3, 1)


def test_it_can_collect_and_start_a_next_stage_that_reads_the_same_settings_file(lab):
    lab.inputs(3)
    lab.env["PATH"] = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    command = "shardrun collect out all.jsonl && shardrun out next -- cat && echo >> ended"
    (lab.path / "shardrun.toml").write_text(f'on_end = "{command}"')
    lab.run("--", "cat")
    assert (len(lines(lab, "all.jsonl")), len(lines(lab))) == (3, 1)
