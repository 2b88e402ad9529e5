"""`-o precision=auto` on made-up models whose errors in half precision are known, with a clock that they advance."""

import numpy as np
import pytest
import torch

from shardrun.errors import HalfPrecisionError, ItemError
from shardrun.models.agreement import LABELS, MASKS, OBJECTS, VECTORS, Objects, Predictions
from shardrun.models.base import BuiltIn
from shardrun.worker.auto_precision import AutoPrecision


def label(item, noise):
    chance = np.random.default_rng(item)
    outputs = chance.normal(0, 5, 5) + noise * chance.laplace(size=5)
    order, scores = np.argsort(-outputs), np.exp(outputs) / np.exp(outputs).sum()
    return Predictions(order.tolist(), scores[order][:1].tolist(), "abcde", outputs[order].tolist())


def vector(item, noise):
    values, error = np.random.default_rng(item).normal(size=(2, 64))
    return values + noise * error


def mask(item, noise):
    return (np.random.default_rng(item).random((50, 50)) < noise).astype(np.uint8)


def objects(item, noise):
    chance = np.random.default_rng(item)
    scores, corners = chance.random(2) + noise * chance.normal(size=2), [0, 0, 200, 200 + int(2000 * noise**2)]
    box = dict(zip(("xmin", "ymin", "xmax", "ymax"), corners, strict=True))
    found = Objects(
        {"score": score, "label": name, "box": box} for score, name in zip(scores, "ab", strict=True) if score > 0.5
    )
    found.lead = float(abs(scores - 0.5).min())
    return found


class Model(BuiltIn):
    def __init__(self, job, seconds, noise):
        self.job, self.seconds, self.noise, self.ran, self.fault = job, seconds, noise, [], None

    def start(self, batch):
        if self.fault:
            self.fault(batch)
        self.job.now += self.seconds * len(batch)
        self.ran += batch
        return lambda: [self.job.compute(item, self.noise) for item in batch]


class Job:
    def __init__(self, compute=label, noise=0.01, half_seconds=0.01, device="cpu", precision="bf16"):
        self.now, self.compute, self.loads, self.results = 0.0, compute, 0, []
        self.exact, self.half = Model(self, 0.04, 0), Model(self, half_seconds, noise)
        self.exact.measure = {label: LABELS, vector: VECTORS, mask: MASKS, objects: OBJECTS}[compute]
        self.exact.device, self.exact.half_precision = device, precision
        self.auto = AutoPrecision(self.exact, self.load, lambda: self.now)

    def load(self, precision):
        self.loads += 1
        return self.half

    def run(self, count, batch=8):
        for first in range(len(self.results), len(self.results) + count, batch):
            if self.auto.wants_trial:
                self.auto.run_trial()
            self.results += self.auto.predict(list(range(first, first + batch)))
        return self

    @property
    def precision(self):
        return self.auto.arithmetic.precision

    def differences(self, first=0):
        pairs = list(enumerate(self.results))[first:]
        return [self.exact.measure.compare(self.compute(item, 0), result) for item, result in pairs]

    def is_exact(self, first=0):
        return set(self.differences(first)) == {(0, True)}


def test_a_small_job_is_exact_and_loads_no_second_model():
    job = Job().run(64)
    assert (job.loads, job.is_exact(), job.exact.ran) == (0, True, list(range(64)))


def test_a_quick_job_waits_until_a_trial_could_pay():
    job = Job(half_seconds=0)
    job.exact.seconds = 0.001
    assert (job.run(1600).loads, job.run(800).loads, job.precision) == (0, 1, "bfloat16")


def test_a_device_with_no_half_precision_says_so():
    job = Job(precision="").run(400)
    assert (job.loads, job.auto.arithmetic) == (0, ("float32", "the device has no faster arithmetic"))


@pytest.mark.parametrize("noise", [0.005, 0.02, 0.04])
def test_labels_keep_the_promise_by_running_close_calls_again(noise):
    job = Job(noise=noise).run(8000)
    errors, same = zip(*job.differences(), strict=True)
    unaided = sum(
        label(item, 0)["predictions"][0]["index"] != label(item, noise)["predictions"][0]["index"]
        for item in range(8000)
    )
    assert job.precision == "bfloat16" and same.count(False) <= min(4, unaided // 5) and 0 < np.mean(errors) < 0.01
    assert len(job.exact.ran) < 8000 * (0.03 + 2.5 * noise)


@pytest.mark.parametrize(
    ("compute", "slight", "gross"),
    [(label, 0.01, 0.5), (vector, 0.01, 0.03), (mask, 0.0003, 0.002), (objects, 0.003, 0.08)],
)
def test_each_task_takes_a_slight_difference_and_refuses_a_gross_one(compute, slight, gross):
    good, spoiled = Job(compute, slight).run(2000), Job(compute, gross).run(2000)
    assert (good.precision, good.is_exact()) == ("bfloat16", False)
    assert sum(not same for _, same in good.differences()) <= 2
    assert (spoiled.precision, spoiled.is_exact(), len(spoiled.half.ran) <= 256) == ("float32", True, True)
    assert "differs too much" in spoiled.auto.arithmetic.evidence


@pytest.mark.parametrize("batch", [1, 8, 512])
def test_a_later_check_sees_that_the_data_has_changed(batch):
    job = Job(vector).run(1024, batch)
    assert job.precision == "bfloat16"
    job.half.noise = 0.1
    assert job.run(1024, batch).precision == "float32" and job.is_exact(1024 + 512)
    assert "items in it" in job.auto.arithmetic.evidence


@pytest.mark.parametrize(("device", "precision"), [("cpu", "float32"), ("cuda:0", "bfloat16")])
def test_on_a_cpu_it_must_also_be_faster(device, precision):
    assert Job(half_seconds=0.05, device=device).run(200).precision == precision


def fails_on(item, error):
    def fault(batch):
        if item in batch:
            raise error

    return fault


@pytest.mark.parametrize("item", [3, 300])
def test_an_overflow_costs_no_item_and_ends_half_precision(item):
    job = Job()
    job.half.fault = fails_on(item, HalfPrecisionError("NaN"))
    assert (job.run(600).precision, job.is_exact(item), len(job.results)) == ("float32", True, 600)


def test_an_item_that_fails_in_float32_too_is_not_held_against_half_precision():
    job = Job().run(200)
    job.half.fault = job.exact.fault = fails_on(203, ItemError("bad"))
    with pytest.raises(ItemError, match="bad"):
        job.run(8)
    assert job.precision == "bfloat16"


def test_lack_of_memory_is_left_to_the_predictor_which_may_free_the_second_copy():
    job = Job().run(200)
    job.half.fault = fails_on(203, torch.OutOfMemoryError("CUDA out of memory."))
    with pytest.raises(torch.OutOfMemoryError):
        job.run(8)
    assert (job.precision, job.auto.make_room(), job.auto.make_room()) == ("bfloat16", True, False)
    assert job.run(80).is_exact(200)


def test_a_second_copy_that_does_not_load_is_tried_once():
    job = Job()
    job.auto = AutoPrecision(job.exact, lambda precision: job.load(precision) and 1 / 0, lambda: job.now)
    assert (job.run(400).loads, job.is_exact()) == (1, True)
