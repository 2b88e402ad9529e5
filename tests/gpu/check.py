"""`make gpu-check`: try shardrun on this machine's real GPUs, through its command, with no network.

One check fills a GPU's memory for a few seconds, so only idle GPUs are used.
"""

import itertools
import shutil
import sys
import tempfile
import textwrap
import time
from collections import Counter
from functools import partial

from shardrun.cluster import current_task
from shardrun.devices import Busy, Grant, allotted_cpus, choose_devices, parse_gpus
from shardrun.errors import UsageError
from shardrun.words import duration
from tests.gpu import speed
from tests.gpu.bench import Bench, Skipped
from tests.gpu.checks import CHECKS


def idle_gpus(grant):
    """Reserve them for as long as the result is kept, or exit."""
    try:
        choose_devices(None, require_gpu=True, grant=grant).release()  # refuses GPUs that a scheduler did not give
        choice = choose_devices(parse_gpus("idle"), require_gpu=True, grant=grant)
    except UsageError as error:
        sys.exit(f"gpu-check needs a real NVIDIA GPU. {str(error).splitlines()[0]}")
    if isinstance(choice, Busy):
        sys.exit("gpu-check needs an idle GPU, since it fills one's memory.\n" + choice.message.partition("\n")[2])
    return choice


def attempt(name, check, verdicts):
    """Print one check's line, whatever becomes of it, and return its result if it passed."""
    started, result, details = time.monotonic(), None, ""
    try:
        result = check()
        verdict, remark = "pass", str(result)
    except Skipped as reason:
        verdict, remark = "skip", str(reason)
    except Exception as error:
        verdict, (remark, _, details) = "FAIL", f"{type(error).__name__}: {error}".partition("\n")
    verdicts[verdict] += 1
    print(f"{verdict}  {name:<22}{time.monotonic() - started:4.0f}s  {remark[:500]}", flush=True)
    if details:
        print(textwrap.indent("\n".join(details.splitlines()[-25:]), " " * 6), flush=True)
    return result


def run_all(bench):
    verdicts, speeds = Counter(), {}
    for name, check in CHECKS.items():
        attempt(name, partial(check, bench), verdicts)
    for precision, workers in itertools.product(("fp32", "fp16"), (1, 2)):
        name = f"{precision}, {workers} worker{'s' * (workers > 1)}"
        if measured := attempt(name, partial(speed.measure, bench, workers, precision), verdicts):
            speeds[precision, workers] = measured
    if speeds:
        print(f"\nResNet-50 on JPEGs of 500 by 375, on one {bench.device.name}:", *speed.table(speeds), sep="\n")
    return verdicts


def main():
    grant, started = task.grant if (task := current_task()) else Grant(), time.monotonic()
    choice = idle_gpus(grant)
    names = ", ".join(f"{device.label} ({device.name})" for device in choice.devices)
    print(f"Checking {names}, with {allotted_cpus(grant)} CPUs.\n", flush=True)
    folder = tempfile.mkdtemp(prefix="shardrun-gpu-check-")
    verdicts = run_all(Bench(folder, choice.devices))
    counts = f"{verdicts['pass']} passed, {verdicts['FAIL']} failed, {verdicts['skip']} skipped"
    print(f"\n{counts}, in {duration(time.monotonic() - started)}.")
    if verdicts["FAIL"]:
        sys.exit(f"Every run's log is kept in {folder}/*/runs.")
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
