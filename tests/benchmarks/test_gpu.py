"""What can be tested of `python -m benchmarks.gpu` in a moment. `make gpu-rehearsal` runs all of it."""

import json
import sys

from benchmarks.gpu.rig import Rig, require
from benchmarks.gpu.speed import Speed
from benchmarks.gpu.stages import Stages
from shardrun.devices import CPU
from tests.lab import ROOT


def benchmark(lab, environment):
    return lab.start_program(sys.executable, "-m", "benchmarks.gpu", env={"PYTHONPATH": str(ROOT), **environment})


def test_without_a_gpu_it_says_so_and_fails(lab):
    run = benchmark(lab, {"CUDA_VISIBLE_DEVICES": ""}).wait(1)
    assert run.stderr.startswith("This needs a real NVIDIA GPU, or --rehearse. No GPU can be used: ")
    assert (run.stderr.count("\n"), run.stdout) == (1, "")


def test_it_keeps_off_a_gpu_that_someone_is_using(lab, fake_gpus):
    run = benchmark(lab, fake_gpus("gpu util=97 used=9000")).wait(1)
    assert "needs an idle GPU" in run.stderr and "gpu 0: 97% busy" in run.stderr


def test_a_stage_that_fails_or_hangs_gets_its_line_and_stops_no_other(tmp_path, capsys):
    def hangs(rig):
        with rig.lab() as lab:
            lab.start_program("sleep", "600").wait()

    stages = Stages(Rig(tmp_path, [CPU], 1), file := tmp_path / "gpu.json", seconds=600)
    stages.run("fails", lambda rig: 1 / 0, 60)
    stages.run("hangs", hangs, 0.2)
    stages.run("lacks", lambda rig: require("no_such_package"), 60)
    stages.run("passes", lambda rig: Speed(1234.0, 97.0), 60)
    lines = capsys.readouterr().out.splitlines()
    assert [line[:4] for line in lines] == ["FAIL", "LATE", "skip", "pass"]
    assert lines[2].endswith("no_such_package is not installed") and lines[3].endswith("1,234 a second, GPU 97 % busy")
    written = json.loads(file.read_text())["stages"]
    assert ([each["verdict"] for each in written], written[3]["per_second"]) == (["fail", "late", "skip", "pass"], 1234)


def test_no_stage_starts_once_the_whole_time_is_spent(tmp_path):
    stages = Stages(Rig(tmp_path, [CPU], 1), tmp_path / "gpu.json", seconds=0)
    stages.run("too late", lambda rig: "ran", 60)
    assert (stages.verdicts, stages.results) == ({"LATE": 1}, {})
