"""Kill, freeze or fail the real command at a chosen system call on OUT, with no hook in the product.

`Tripwire` copies this file to a `sitecustomize.py`, which the runner and its workers import as they start.
"""

import builtins
import errno
import fcntl
import io
import json
import os
import re
import signal

_PLAN = "TRIPWIRE_PLAN"


class Tripwire:
    """Calls are described as "link .shardrun/tmp/… a.txt.json". Those that match `calls` are counted from 1."""

    def __init__(self, folder, out, calls, action=None, first=1, last=None, twins=True):
        """`action` is an errno's name, or a signal's, which goes to the whole group just before the call.

        Without `twins`, every placeholder is created and written, as on a network.
        """
        folder.mkdir()
        with open(__file__) as source:
            (folder / "sitecustomize.py").write_text(source.read())
        self._log = folder / "calls"
        self._log.touch()
        plan = {"log": str(self._log), "out": f"{out}/", "calls": calls, "action": action, "span": (first, last)}
        plan["twins"] = twins
        path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
        self.env = {"PYTHONPATH": path, _PLAN: json.dumps(plan)}

    @property
    def calls(self):
        return self._log.read_text().splitlines()


def _install(log, out, calls, action, span, twins):
    paths_of, plain_open = {}, builtins.open

    def trip(name, paths):
        call = " ".join((name, *(path.removeprefix(out) for path in paths)))
        if not re.search(calls, call):
            return
        with plain_open(log, "a+") as file:  # one count for all processes and threads
            fcntl.flock(file, fcntl.LOCK_EX)
            print(call, file=file, flush=True)
            file.seek(0)
            number = len(file.readlines())
        if action and span[0] <= number <= (span[1] or number):
            if not action.startswith("SIG"):
                raise OSError(getattr(errno, action), os.strerror(getattr(errno, action)), paths[0])
            os.killpg(0, getattr(signal, action))

    def wrap(name, function, arity=1):
        def call(*arguments, **more):
            named = [paths_of.get(each, "") if isinstance(each, int) else str(each) for each in arguments[:arity]]
            if name == "link" and named[0].startswith("/proc/self/fd/"):
                if not twins:
                    raise OSError(errno.EPERM, os.strerror(errno.EPERM))
                trip("twin", named[1:])
            if name == "close":
                paths_of.pop(arguments[0], None)
            if not (named and named[0].startswith(out)):
                return function(*arguments, **more)
            if name == "close":  # a close that fails has still closed
                function(*arguments)
                return trip(name, named)
            trip(name, named)
            result = function(*arguments, **more)
            if name == "open":
                paths_of[result] = named[0]
            return result

        for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if function in able:
                able.add(call)  # or shutil would take another path than it does for users
        return call

    for name in ("open", "write", "fsync", "close", "stat", "scandir", "mkdir", "unlink"):
        setattr(os, name, wrap(name, getattr(os, name)))
    os.link, os.rename = wrap("link", os.link, 2), wrap("rename", os.rename, 2)
    builtins.open = io.open = wrap("fopen", plain_open)


if __name__ == "sitecustomize":
    _install(**json.loads(os.environ[_PLAN]))
