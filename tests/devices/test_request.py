import subprocess
import sys

import pytest

from shardrun.devices import GpuRequest, parse_gpus
from shardrun.errors import UsageError


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("all", GpuRequest("all")),
        (" None ", GpuRequest("none")),
        ("idle", GpuRequest("idle")),
        ("idle:12", GpuRequest("idle", count=12)),
        ("2, 00", GpuRequest("named", ("2", "0"))),
        ("gpu-1A2b,MIG-77-0,3", GpuRequest("named", ("GPU-1a2b", "MIG-77-0", "3"))),
    ],
)
def test_every_form_is_read(text, expected):
    assert parse_gpus(text) == expected


@pytest.mark.parametrize("text", ["", "0,", "0-3", "idle:0", "idle:", "idle:x", "0,idle", "GPU-", "cuda:0", "²"])
def test_a_bad_value_is_answered_with_the_legal_ones(text):
    with pytest.raises(UsageError, match=r"numbers as in nvidia-smi.*idle:N"):
        parse_gpus(text)


@pytest.mark.parametrize(("text", "hint"), [("idel", "'idle'"), ("cpu", "'none'"), ("0,0", "--workers-per-gpu")])
def test_a_likely_slip_gets_a_hint(text, hint):
    with pytest.raises(UsageError, match=hint):
        parse_gpus(text)


def test_reading_the_option_and_the_scheduler_loads_no_library():
    code = (
        "import sys, shardrun.cluster, shardrun.devices as d; d.parse_gpus('idle'); shardrun.cluster.current_task();"
        "print({'pynvml', 'filelock', 'psutil', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
