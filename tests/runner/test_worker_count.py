import pytest

from shardrun.config.settings import Settings
from shardrun.devices import CPU, Choice, Device, Grant
from shardrun.models.spec import ModelSpec
from shardrun.runner import hardware
from shardrun.runner.worker_count import Footprint, count_cpu_workers, count_workers

GIB = 2**30
ROOMY = Footprint(2 * GIB, 128 * GIB)


@pytest.mark.parametrize(
    ("cores", "gpu", "host", "count", "reason"),
    [
        (12, ROOMY, ROOMY, 6, "12 cores"),
        (2, ROOMY, ROOMY, 1, "2 cores"),
        (5, ROOMY, ROOMY, 2, "5 cores"),
        (128, ROOMY, ROOMY, 8, "128 cores"),
        (16, Footprint(5 * GIB, 24 * GIB), ROOMY, 2, "its memory holds"),
        (16, Footprint(20 * GIB, 24 * GIB), ROOMY, 1, "its memory holds"),
        (16, Footprint(-3 * GIB, 5 * GIB), ROOMY, 2, "its memory holds"),  # a neighbour left meanwhile
        (16, ROOMY, Footprint(3 * GIB, 8 * GIB), 2, "machine's memory"),
        (16, None, ROOMY, 1, "not reported"),
    ],
)
def test_the_tightest_limit_decides_and_is_named(cores, gpu, host, count, reason):
    found, why = count_workers(cores, gpu, host)
    assert (found, reason in why) == (count, True)


@pytest.fixture
def machine(monkeypatch):
    """Two GPUs of 24 GiB, and 32 cores."""
    used = {"a": 0, "b": 0}

    def make(built_in=True, exclusive=False, **settings):
        devices = [Device(f"gpu {pin}", pin, "Test", 24 * GIB, exclusive) for pin in used]
        monkeypatch.setattr(hardware, "choose_devices", lambda *_, **__: Choice(devices))
        return hardware.Hardware(Settings(**settings), Grant(), ModelSpec("timm" if built_in else "file")), used

    monkeypatch.setattr(hardware, "allotted_cpus", lambda _: 32)
    monkeypatch.setattr(hardware, "allotted_memory", lambda: 128 * GIB)
    monkeypatch.setattr(hardware, "sample", lambda device: {"memory_used": used[device.pin]})
    return make


def test_each_gpu_starts_one_worker_and_divides_its_cores_among_those_that_fit(machine):
    devices, used = machine()
    first, second = devices.acquire()
    assert (first.placement.threads, second.placement.threads) == (2, 2)
    used |= {"a": 3 * GIB, "b": 6 * GIB}
    places = [place for each in (first, second) for place in devices.scale(each, GIB)]
    found = [(place.number, place.device.pin, place.placement.threads) for place in places]
    assert found == [(0, "a", 4), (2, "a", 4), (4, "a", 4), (6, "a", 4), (1, "b", 8), (3, "b", 8)]
    assert devices.scale(first, GIB) == []  # its replacement adds no more


@pytest.mark.parametrize("how", [{"built_in": False}, {"exclusive": True}, {"workers_per_gpu": 1}, {"gpu_memory": 0.4}])
def test_otherwise_a_gpu_keeps_one_worker_with_all_its_cores(machine, how):
    devices, _ = machine(**how)
    first, _ = devices.acquire()
    assert (first.placement.threads, devices.scale(first, GIB)) == (16, [])


@pytest.mark.parametrize(
    ("cores", "host", "unclaimed", "count", "reason"),
    [
        (16, ROOMY, 1000, 16, "16 cores"),
        (48, Footprint(GIB, 512 * GIB), 1000, 24, "48 cores"),
        (16, ROOMY, 2, 3, "no work"),
        (16, Footprint(12 * GIB, 64 * GIB), 1000, 2, "machine's memory"),
        (16, Footprint(12 * GIB, 16 * GIB), 1000, 1, "machine's memory"),
    ],
)
def test_a_cpu_gets_a_worker_for_each_core_if_there_is_work_and_memory(cores, host, unclaimed, count, reason):
    found, why = count_cpu_workers(cores, host, unclaimed)
    assert (found, reason in why) == (count, True)


@pytest.mark.parametrize(("how", "count"), [({}, 32), ({"timeout": 60.0}, 0), ({"workers_per_gpu": 1}, 0)])
def test_a_cpus_first_worker_has_all_its_cores_and_keeps_them_under_a_timeout(machine, monkeypatch, how, count):
    devices, _ = machine(**how)
    monkeypatch.setattr(hardware, "choose_devices", lambda *_, **__: Choice([CPU]))
    (first,) = devices.acquire()
    assert (first.placement.threads, len(devices.scale(first, GIB, 1000))) == (32, count)
