"""What can be tested of `make gpu-check` without a GPU."""

import sys
from collections import Counter

from tests.gpu.bench import Skipped
from tests.gpu.check import attempt
from tests.lab import ROOT


def gpu_check(lab, environment):
    return lab.start_program(sys.executable, "-m", "tests.gpu.check", env={"PYTHONPATH": str(ROOT), **environment})


def test_without_a_gpu_it_says_so_and_fails(lab):
    run = gpu_check(lab, {"CUDA_VISIBLE_DEVICES": ""}).wait(1)
    assert run.stderr.startswith("gpu-check needs a real NVIDIA GPU. No GPU can be used: ")
    assert (run.stderr.count("\n"), run.stdout) == (1, "")


def test_it_keeps_off_a_gpu_that_someone_is_using(lab, fake_gpus):
    run = gpu_check(lab, fake_gpus("gpu util=97 used=9000")).wait(1)
    assert "needs an idle GPU" in run.stderr and "gpu 0: 97% busy" in run.stderr


def test_a_check_that_fails_gets_its_line_and_stops_no_other(capsys):
    def skipped():
        raise Skipped("no such card")

    verdicts = Counter()
    results = [attempt("one", check, verdicts) for check in (lambda: 1 / 0, skipped, lambda: "fine")]
    assert (results, verdicts) == ([None, None, "fine"], {"FAIL": 1, "skip": 1, "pass": 1})
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == ["FAIL", "skip", "pass"]
