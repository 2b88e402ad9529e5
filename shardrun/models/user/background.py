"""The processes that a command leaves running when it exits, such as the `tee` of `exec > >(tee log)`."""

import contextlib
import os
import sys
import time

from shardrun.util.logs import log
from shardrun.util.processes import adopt_orphans

_GRACE = 1.0


class Background:
    """Watches the processes that a command left. On Linux it adopts them, so one system call shows if any exist."""

    def __init__(self) -> None:
        adopt_orphans(True)
        self._foreign = self._children() if _has_children() else set()
        self._left: set[int] = set()

    def wait_for_writers(self, result: str, program: str) -> None:
        """Wait while a process that the command left has the result open, and for a moment in case one opens it."""
        if not _has_children():
            return
        result, quiet_since = os.path.realpath(result), time.monotonic()
        while running := self._running() - self._left:
            if any(_has_open(pid, result) for pid in running):
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since > _GRACE:
                template = "%s left a process running, whose later writing is in no result. End it with `wait`."
                log.warning(template, program, extra={"once": True})
                self._left |= running
            time.sleep(0.02)

    def close(self) -> None:
        adopt_orphans(False)

    def _running(self) -> set[int]:
        while True:  # one that has ended may have left children, which are ours only now
            children, ended = self._children() - self._foreign, set()
            for pid in children:
                with contextlib.suppress(ChildProcessError):
                    ended.add(os.waitpid(pid, os.WNOHANG)[0])
            self._left -= ended
            if not children & ended:
                return children

    def _children(self) -> set[int]:
        import psutil

        return {child.pid for child in psutil.Process().children()}


def _has_children() -> bool:
    if sys.platform == "linux":
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            return True
    return False


def _has_open(pid: int, result: str) -> bool:
    """Whether the process, or one below it, has that file open, or a file in that folder."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for process in (root := psutil.Process(pid), *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                if any(f"{file.path}/".startswith(f"{result}/") for file in process.open_files()):
                    return True
    return False
