"""The signals that stop a run, how a process ended, in words, and who is a process's parent."""

import os
import signal
import sys
import tempfile
from functools import cache

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP)

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def describe_exit(status: int) -> str:
    """Put a process's return code into words."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    likely = {
        "SIGKILL": ", most likely for using too much memory",
        "SIGSEGV": ", a segmentation fault in native code",
        "SIGABRT": ", an abort in native code",
        "SIGBUS": ", which a full /dev/shm or a changed mapped file can cause",
        "SIGILL": ": a library was built for another processor",
    }
    return f"was killed by {name}{likely.get(name, '')}"


@cache
def private_folder() -> str:
    """Name a folder for a worker's sockets, whose paths must be short. Its reaper asks first, and removes it."""
    place = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    return f"{place}/shardrun-{os.urandom(8).hex()}"


def adopt_orphans(on: bool) -> None:
    """On Linux, make this process the parent of the orphans below it, so that they stay within reach."""
    _prctl(_PR_SET_CHILD_SUBREAPER, on)


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, by)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
