"""A worker's parent, which does nothing but see that no process outlives its purpose.

When the worker dies, or the runner does, or the runner closes the lifeline, it kills the worker's whole tree. The
worker could not do that for itself after a segfault or inside a hung call, and the runner not after `kill -9`.
"""

import contextlib
import gc
import os
import resource
import select
import shutil
import signal
import sys
from typing import NoReturn

from shardrun.util.processes import adopt_orphans, die_with_parent, private_folder


def main() -> NoReturn:
    """Start with the stop signals blocked. The reaper leaves them so; the worker takes them up when it is ready to."""
    lifeline, link, board, journal = map(int, sys.argv[-4:])
    adopt_orphans(True)
    private = private_folder()
    worker = os.fork()
    if worker == 0:
        die_with_parent()
        os.close(lifeline)
        gc.disable()  # nothing that an import makes is garbage
        from shardrun.worker.main import serve

        gc.freeze()
        gc.enable()
        serve(link, board, journal)
    os.close(link)
    os.close(journal)
    status = _wait(worker, lifeline)
    _kill_descendants()
    shutil.rmtree(private, ignore_errors=True)
    _exit_like(status)


def _wait(worker: int, lifeline: int) -> int:
    """Return the worker's exit code, or that of a kill once the lifeline is cut."""
    wake_up, write_end = os.pipe()
    os.set_blocking(write_end, False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(write_end)
    while True:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                return os.waitstatus_to_exitcode(ended[1])
        if lifeline in select.select([lifeline, wake_up], [], [])[0]:
            return -signal.SIGKILL
        os.read(wake_up, 4096)


def _kill_descendants() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                import psutil

                for process in psutil.Process().children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                os.waitpid(-1, 0)


def _exit_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    os._exit(status)
