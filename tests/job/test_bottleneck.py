from dataclasses import replace
from types import SimpleNamespace

import pytest

from shardrun.config.settings import Settings
from shardrun.job.ops.bottleneck import Setup, advice, bottleneck
from shardrun.runner.metrics import idle_cores

GPU = Setup(gpus=1, workers_per_device=1, cpus=8, loaders=8, fsync=True, can_pack=True, utilisation=95)
DECODING = {"predict": 22, "wait_load": 78, "load": 400, "load_cpu": 380}


@pytest.mark.parametrize(
    ("seconds", "setup", "stage", "words"),
    [
        (DECODING, GPU, "load", "the GPU waited 78 % of the time for decoding; try --workers-per-gpu 4, or ask for"),
        (DECODING, replace(GPU, workers_per_device=8), "load", "for decoding; ask for more CPUs"),
        (DECODING | {"load_cpu": 2}, GPU, "load", "for reading; try --loaders 16"),
        ({"predict": 1, "wait_save": 9, "save": 30, "storage": 1}, GPU, "save", "for saving"),
        ({"predict": 1, "wait_save": 9, "save": 1, "storage": 30}, GPU, "storage", "a new OUT, or --no-fsync"),
        ({"wait_claim": 9}, replace(GPU, can_pack=False), "storage", "output folder; try --no-fsync"),
        ({"wait_claim": 9}, replace(GPU, can_pack=False, fsync=False), "storage", "output folder; try faster storage"),
        ({"predict": 1, "wait_claim": 9}, GPU, "storage", "90 %"),
        ({"predict": 9}, GPU, "predict", "more GPUs"),
        ({"predict": 9}, replace(GPU, utilisation=20), "predict", "only 20 % busy; try --workers-per-gpu 4"),
        ({"predict": 9}, replace(GPU, throttled=("temperature",)), "predict", "cooling"),
        (DECODING, replace(GPU, spare_cpus=0.3), "load", "for decoding; ask for more CPUs"),
        (DECODING, replace(GPU, spare_cpus=1.2), "load", "try --workers-per-gpu 2,"),
        (DECODING, replace(GPU, has_work_for_more=False), "load", "for decoding; ask for more CPUs"),
        (DECODING, replace(GPU, has_work_for_more=False, can_split=True), "load", "for decoding; try --split 1000"),
        ({"predict": 9}, replace(GPU, gpus=0), "predict", "; try --workers-per-gpu 4, or use a GPU"),
        ({"predict": 9}, replace(GPU, gpus=0, spare_cpus=0.1), "predict", "; to go faster, use a GPU"),
        ({"predict": 9}, replace(GPU, gpus=0, spare_cpus=0.1, could_use_gpu=False), "predict", "on more machines"),
    ],
)
def test_the_advice_follows_from_the_figures(seconds, setup, stage, words):
    assert bottleneck(seconds) == stage
    assert words in advice(seconds, setup)


def test_without_figures_there_is_no_verdict():
    assert (bottleneck({}), advice({}, GPU)) == (None, None)


def test_more_gpus_are_not_advised_for_a_job_of_one_file():
    for awaits in ("", "engine"):
        assert advice({"predict": 9}, replace(GPU, has_work_for_more=False, awaits=awaits)) is None


def test_idle_cores_are_counted_only_while_there_is_work(monkeypatch):
    clock, idle = [0.0], [0.0]
    monkeypatch.setattr(idle_cores, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(idle_cores, "_idle_seconds", lambda: idle[0])
    cores = idle_cores.IdleCores()
    for is_at_work, free in ((False, 8), (True, 1.5), (False, 8), (True, 1.5)):
        for _ in range(20):
            clock[0], idle[0] = clock[0] + 0.5, idle[0] + 0.5 * free
            cores.sample(is_at_work)
    assert (cores.seconds, cores.cpus) == (20, 1.5)


def test_packing_is_advised_only_where_it_can_be_added():
    assert Settings().can_pack
    others = {"command": ("cat",), "folders": 1, "follow": True, "expect": ("*",)}
    for name, value in (others | {"placeholder": "empty"}).items():
        assert not Settings(**{name: value}).can_pack, name
