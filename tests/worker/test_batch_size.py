import random

import numpy as np
import pytest

from shardrun.worker.batch_size import LARGEST, FailedBatch, Sizes, shape_of


class Device:
    """Runs batches on a made-up clock."""

    def __init__(self, cost, fits=10**9, fixed=None, timeout=None, sure=1):
        self.now, self.cost, self.fits = 0.0, cost, fits
        self.sizes = Sizes(fixed, timeout, lambda: self.now, sure=sure)

    def run(self, batches, shape="any", example=None):
        search, ran = self.sizes.of(shape, example), []
        for _ in range(batches):
            size = search.size
            self.now += (seconds := self.cost(size))
            search.too_large(size) if size > self.fits else search.ran(size, seconds)
            ran.append(size)
        return ran


def gpu(size):
    return 0.02 + 0.001 * size


def test_it_grows_only_while_that_pays():
    assert max(Device(gpu).run(100)) == LARGEST
    assert max(Device(lambda size: 0.01 * size).run(1000)) == 2


@pytest.mark.parametrize(("timeout", "size"), [(None, 64), (0.7, 16)])
def test_it_grows_untimed_to_a_size_that_is_known_to_pay_but_not_past_a_timeout(timeout, size):
    assert Device(lambda size: 0.01 * size, timeout=timeout, sure=64).run(40)[-1] == size


@pytest.mark.parametrize("seed", range(40))
def test_it_settles_near_the_largest_size_that_fits_and_seldom_overshoots(seed):
    chance = random.Random(seed)
    fits = chance.randint(1, 40)
    ran = Device(gpu, fits, fixed=chance.choice([None, 64])).run(3000)[100:]
    assert sum(size > fits for size in ran) < 25
    assert sum(0.7 * fits <= size <= fits for size in ran) > 0.95 * len(ran)


@pytest.mark.parametrize("fixed", [None, 32])
def test_it_follows_a_neighbour_that_comes_and_goes(fixed):
    device = Device(gpu, 32, fixed)
    device.run(200)
    device.fits = 5
    assert 4 <= min(device.run(200)[-20:]) <= 5
    device.fits = 32
    assert min(device.run(10_000)[-20:]) >= 28


def test_each_shape_has_a_size_of_its_own():
    device = Device(gpu, 4, fixed=16)
    device.run(50, "large")
    assert device.sizes.of("small").size == 16


def test_it_keeps_clear_of_the_timeout_and_of_the_hosts_memory():
    assert gpu(max(Device(gpu, timeout=0.4).run(200))) <= 0.1
    assert max(Device(gpu).run(200, example={"x": np.broadcast_to(np.uint8(0), (2**26,))})) == 8


def test_only_arrays_tell_batches_apart():
    assert shape_of([1, 2]) == shape_of({"text": "a"}) == shape_of("a") is None
    assert shape_of(("a", np.zeros((2, 3)))) == shape_of(("b", np.ones((2, 3)))) != shape_of(("a", np.zeros((3, 2))))


def test_a_search_may_start_higher_unless_a_timeout_forbids_it():
    assert (Sizes(None, None, first=32).of("any").size, Sizes(None, 60, first=32).of("any").size) == (32, 1)
    assert Sizes(None, None, first=32).of("any", np.broadcast_to(np.uint8(0), (2**26,))).size == 8


@pytest.mark.parametrize(("passes", "size"), [(16, 8), (15, 16)])
def test_a_batch_was_too_large_only_if_all_its_items_pass_alone(passes, size):
    search = Sizes(16, None).of("any")
    search.failed(16)
    failed = FailedBatch(search, 16)
    for _ in range(passes):
        failed.count_a_pass()
    assert search.size == size


@pytest.mark.parametrize("fixed", [None, 64])
def test_passing_faults_do_not_wear_the_size_down(fixed):
    chance, device = random.Random(0), Device(gpu, fixed=fixed)
    search, sizes = device.sizes.of("any"), []
    for _ in range(3000):
        if chance.random() < 0.02:
            search.failed(size := search.size)
            search.failed_only_together(size)
        sizes += device.run(1)
    assert np.median(sizes) >= 64
