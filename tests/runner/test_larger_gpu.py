"""The supervisor and the failure policy on GPUs of several sizes."""

import random

import pytest

from shardrun.devices import CPU, Device
from shardrun.errors import UnfinishedError
from shardrun.models.user.command import CommandError
from shardrun.runner.placement import plan_places
from shardrun.worker.tracebacks import lacked_gpu_memory
from tests.runner.pool import Pool, named


@pytest.mark.parametrize("seed", range(40))
def test_in_any_mix_every_long_item_is_done_and_no_gpu_is_dropped(seed):
    chance = random.Random(seed)
    groups = [named(**{kind: chance.choice((1, 5, 45))}) for kind in ("long", "bad", "crash")] + [named(good=30)]
    groups = [group[:3] if group[0] == "crash-0" else group for group in chance.sample(groups, 4)]
    items = [item for group in groups for item in group]
    if seed % 2:
        chance.shuffle(items)
    sizes = chance.choice(([15, 80], [80, 15, 15], [15, 40, 80]))
    with Pool(items, sizes, done_before=["good-before"]) as pool:
        assert pool.run().error is None
        assert sorted(pool.failures) == sorted(item for item in items if item.startswith(("bad", "crash")))
        assert len(pool.supervisor.working) == len(sizes)


def test_a_canary_that_a_larger_gpu_has_made_does_not_condemn_a_small_one():
    with Pool(named(bad=25), [15], done_before=["good-0", *named(long=5)]) as pool:
        assert (pool.run().error, len(pool.failures)) == (None, 25)


def test_where_no_canary_fits_the_larger_gpu_judges_the_failures():
    with Pool(named(bad=25), [15], done_before=named(long=5)) as pool:
        pool.gib_elsewhere = 80
        assert (pool.run().error, pool.failures, len(pool.elsewhere)) == (None, {}, 25)


def test_a_full_gpu_with_none_larger_is_still_dropped_and_no_item_is_blamed():
    with Pool(named(good=90), [15]) as pool:
        pool.run(until=lambda: len(pool.done) > 10).machines["gpu0"] = "full"
        assert (type(pool.run().error), pool.failures) == (UnfinishedError, {})


@pytest.mark.parametrize("tried", [3, 22])
def test_failures_that_are_held_go_to_a_larger_runner_that_joins(tried):
    with Pool(named(long=60), [15]) as pool:
        pool.run(until=lambda: len(pool.runs) >= tried).gib_elsewhere = 80
        assert (pool.run().error, pool.failures, len(pool.elsewhere)) == (None, {}, 60)


def test_with_the_large_gpu_dropped_they_fail_on_the_small_one():
    with Pool(named(long=4, good=40), [15, 80]) as pool:
        pool.machines["gpu1"] = "raises"
        assert {item: each.gpu_gib for item, each in pool.run().failures.items()} == dict.fromkeys(named(long=4), 15)


H100, A100 = Device("0", "GPU-0", "H100", 81559 << 20), Device("1", "GPU-1", "A100", 81920 << 20)


@pytest.mark.parametrize(
    ("devices", "workers", "cap", "sizes"),
    [
        ([H100, A100], 1, None, [80, 80]),
        ([A100], 2, None, [40, 40]),
        ([A100], 2, 0.25, [20, 20]),
        ([A100], 1, 1 << 20, [1]),
        ([Device.group([H100, A100])], 1, None, [159]),
        ([Device("cuda 0", "0", "unknown GPU")], 1, None, [0]),
        ([CPU], 1, 6 << 30, [0]),
    ],
)
def test_a_workers_size_is_its_share_of_its_gpus(devices, workers, cap, sizes):
    assert [place.gpu_gib for place in plan_places(devices, workers, 8, cap)] == sizes


@pytest.mark.parametrize(
    ("stderr", "is_gpus"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 20.00 GiB\nSee the documentation", True),
        ("jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Failed to allocate request for 9.5GiB", True),
        ("ResourceExhaustedError: OOM when allocating tensor with shape[8,4096,4096]", True),
        ("[ONNXRuntimeError] : 1 : FAIL : Failed to allocate memory for requested buffer of size 99", True),
        ("main.cu:40 code=2(cudaErrorMemoryAllocation)", True),
        ("cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY", True),
        ("DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes", False),
        ("java.lang.OutOfMemoryError: Java heap space", False),
        ("FATAL ERROR: JavaScript heap out of memory", False),
        ("CUDA error: an illegal memory access was encountered", False),
    ],
)
def test_what_a_command_says_when_the_gpus_memory_runs_out(stderr, is_gpus):
    assert lacked_gpu_memory(CommandError("fold exited with status 1", stderr)) == is_gpus
