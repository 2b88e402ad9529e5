"""ResNet-50's throughput and the GPU's utilisation, as the runner's own heartbeat records them."""

import contextlib
import signal
import statistics
import subprocess
from typing import NamedTuple

from shardrun.job.status import sight_runners
from shardrun.storage import open_output
from tests.gpu.bench import RESNET, Skipped
from tests.lab import until

SECONDS = 12
IMAGES = 60_000


class Speed(NamedTuple):
    rate: float
    utilisation: float | None
    bottleneck: str | None

    def __str__(self):
        return f"{self.rate:,.0f} images/s"


def measure(bench, workers, precision):
    if workers > 1 and bench.device.exclusive:
        raise Skipped("the GPU is in exclusive mode")
    with bench.lab() as lab:
        bench.add_photos(lab, IMAGES)
        run = lab.start(*RESNET, "-o", f"precision={precision}", "--workers-per-gpu", workers)
        until(lambda: not run.is_running or any(lab.out.glob("*.json")), "the first result")
        with contextlib.suppress(subprocess.TimeoutExpired):
            run.process.wait(SECONDS)
        run.signal(signal.SIGTERM, group=False)
        assert run.wait(None).code in (0, 143), run.stderr
        status, (runner,) = lab.status(), sight_runners(open_output(str(lab.out)))
    assert not status["failed"], status["failures"][0]
    return Speed(*_steady(runner.beat.details["history"]), status["bottleneck"])


def _steady(history):
    """Leave out the stop, and the first third, in which the batch size is found and the second worker joins."""
    working = [point for point in history if 0 < point[1] < history[-1][1]]
    steady = working[len(working) // 3 :]
    assert len(steady) > 1, f"too few results to measure: {history[-1][1]}"
    (start, before, *_), (end, after, *_) = steady[0], steady[-1]
    busy = [point[3] for point in steady if point[3] is not None]
    return (after - before) / (end - start), statistics.mean(busy) if busy else None


def table(speeds):
    yield f"{'precision':<10}{'workers':>8}{'images/s':>10}{'GPU busy':>10}  bottleneck"
    for (precision, workers), speed in speeds.items():
        busy = "-" if speed.utilisation is None else f"{speed.utilisation:.0f} %"
        yield f"{precision:<10}{workers:>8}{speed.rate:>10,.0f}{busy:>10}  {speed.bottleneck or '-'}"
