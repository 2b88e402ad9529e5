"""Start the command and its workers by forking a server that has already imported the package.

Imports are nine tenths of a small job's cost. A forked command is still a process of its own, with its own group,
folder, variables, signals and exit code. It differs from a fresh one in that its modules are loaded, and in that its
workers are the server's children. So tests of start-up, of imports and of the process tree are marked `fresh`.

A test that is marked `torch` gets workers that have imported torch, timm and Transformers too. It cannot set a variable
that those read as they are imported, such as HF_HOME, and must not use a bucket.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import pkgutil
import runpy
import select
import signal
import site
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import types
import warnings
from pathlib import Path
from typing import NamedTuple

FOLDER = "LAB_FORK_SERVERS"
"""The variable that names the folder of the servers' sockets."""

_COMMON = ("aiohttp", "av", "chardet", "filelock", "jsonschema", "psutil", "pyarrow.parquet", "pyarrow.csv", "pynvml")
_LIBRARIES = {
    "plain": _COMMON,
    "torch": (*_COMMON, "timm", "torch._dynamo", "transformers.pipelines"),
}
_STORAGE_CLIENTS = ("adlfs", "azure", "botocore", "fsspec", "gcsfs", "google", "s3fs")
_LEFT_OUT = {*_STORAGE_CLIENTS, "huggingface_hub", "onnxruntime", "timm", "torch", "transformers"}
"""Libraries that read a test's variables as they are imported. Without its token, gcsfs would look for a real one."""
_NUMBER = struct.Struct("i")


class Request(NamedTuple):
    words: list[str]
    """What follows `python`: perhaps -P, then -m or -c with its arguments."""
    cwd: str
    env: dict[str, str]
    fds: list[int]
    """The numbers that the descriptors sent with the request are to have."""
    group: int
    """The process group to join, or 0 for a new one."""
    blocked: set[int]
    workers_from: str | None
    """The address of the server that forks this process's workers, if it is a runner."""


class Forked:
    """A forked process, with the part of Popen's interface that the lab and the runner use."""

    def __init__(self, server, words, cwd, env, fds, group=0, workers_from=None):
        """`fds` maps the number that a descriptor has in the new process to the one that it has here."""
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        request = Request(words, str(cwd), dict(env), list(fds), group, blocked, workers_from)
        self.returncode = None
        self._reading = threading.Lock()
        self._link = socket.socket(socket.AF_UNIX)
        self._link.connect(server)
        socket.send_fds(self._link, [b"."], list(fds.values()))
        self._link.sendall(pickle.dumps(tuple(request)))
        self.pid = self._read_number()

    def _read_number(self):
        return _NUMBER.unpack(self._link.recv(_NUMBER.size, socket.MSG_WAITALL))[0]

    def wait(self, timeout=None):
        with self._reading:
            if self.returncode is None:
                poller = select.poll()
                poller.register(self._link, select.POLLIN)
                if not poller.poll(timeout and timeout * 1000):
                    raise subprocess.TimeoutExpired(str(self.pid), timeout)
                self.returncode = self._read_number()
                self._link.close()
        return self.returncode

    def poll(self):
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def kill(self):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)


def address(name):
    return os.path.join(os.environ[FOLDER], name)


@contextlib.contextmanager
def servers():
    """Run the servers. Each imports nothing until it is first asked for a process."""
    with tempfile.TemporaryDirectory(prefix="forks-") as folder, contextlib.ExitStack() as stack:
        os.environ[FOLDER] = folder
        for name in _LIBRARIES:
            with socket.create_server(address(name), family=socket.AF_UNIX) as listener:
                words = [sys.executable, "-P", __file__, name, str(listener.fileno())]
                streams = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
                stack.enter_context(subprocess.Popen(words, pass_fds=[listener.fileno()], process_group=0, **streams))
        yield


class _Barrier:
    @staticmethod
    def find_spec(name, *_):
        if name.partition(".")[0] in _LEFT_OUT:
            raise RuntimeError(f"{name} is left out")  # a module might take an ImportError to mean that it is absent


def _import_each(modules):
    for module in modules:
        with contextlib.suppress(Exception):  # the command that needs it imports it, and shows any error
            importlib.import_module(module)


def _import_all(name):
    """Import the server's libraries, and each module of the package that needs none of those that are left out."""
    _import_each(_LIBRARIES[name])
    sys.meta_path.insert(0, _Barrier)
    package = pkgutil.walk_packages(importlib.import_module("shardrun").__path__, "shardrun.", lambda _: None)
    _import_each(each.name for each in package if each.name != "shardrun.__main__")
    sys.meta_path.remove(_Barrier)
    gc.freeze()  # or each child's collector would touch every page, and so copy it


def _serve(name, listener):
    """Fork for each request, until standard input closes. Return only in a child: its link, request and descriptors."""
    links = {}

    def report_exits():
        for pid in list(links):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with links.pop(pid) as link, contextlib.suppress(OSError):
                    link.send(_NUMBER.pack(os.waitstatus_to_exitcode(status)))

    woken, waker = socket.socketpair()
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while sys.stdin not in (ready := select.select([sys.stdin, listener, woken], [], [])[0]):
        if woken in ready:
            woken.recv(4096)
            report_exits()
            continue
        if "shardrun" not in sys.modules:
            _import_all(name)
        link, fds = listener.accept()[0], []
        try:
            fds = socket.recv_fds(link, 1, 16)[1]
            with link.makefile("rb") as file:
                request = Request(*pickle.load(file))
        except (EOFError, OSError, pickle.UnpicklingError):  # a runner was killed as it asked
            link.close()
        else:
            with warnings.catch_warnings(action="ignore"):  # about NumPy's and Arrow's idle threads
                pid = os.fork()
            if pid == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                for each in (listener, woken, waker, *links.values()):
                    each.close()
                return link, request, fds
            links[pid] = link
        for fd in fds:
            os.close(fd)
    os._exit(0)


def _become(link, request, fds):
    """Take on what a new interpreter would have had from the process that started it."""
    signal.pthread_sigmask(signal.SIG_SETMASK, request.blocked)
    try:
        os.setpgid(0, request.group)
        link.send(_NUMBER.pack(os.getpid()))
    except OSError:  # the runner that asked is dead
        os._exit(1)
    link.close()
    spares = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(request.fds) + 1) for fd in fds]
    for fd in fds:
        os.close(fd)
    for spare, number in zip(spares, request.fds, strict=True):
        os.dup2(spare, number)
        os.close(spare)
    os.chdir(request.cwd)
    paths, libraries = _entries("PYTHONPATH"), _entries("LD_LIBRARY_PATH")
    os.environ.clear()
    os.environ.update(request.env)
    tempfile.tempdir = None
    sys.path[:] = [*_entries("PYTHONPATH"), *(entry for entry in sys.path if entry not in paths)]
    # The loader has read its variable already, but it finds a library by name once that is loaded.
    for folder in set(_entries("LD_LIBRARY_PATH")) - set(libraries):
        for library in Path(folder).glob("*.so.*"):
            ctypes.CDLL(library)
    sys.modules.pop("sitecustomize", None)
    site.execsitecustomize()


def _entries(variable):
    return [os.path.abspath(entry) for entry in os.environ.get(variable, "").split(os.pathsep) if entry]


def _fork_workers(server):
    """Make the runner's Popen ask the server for its workers."""
    plain = subprocess.Popen

    class Popen(plain):
        def __new__(cls, args, *others, **more):
            if list(args[:3]) != [sys.executable, "-P", "-c"] or "shardrun.worker" not in args[3]:
                return super().__new__(cls)
            with open(os.devnull) as nothing:
                fds = {0: nothing.fileno()} | {fd: fd for fd in (1, 2, *more["pass_fds"])}
                return Forked(server, args[1:], os.getcwd(), more["env"], fds, os.getpgrp())

    subprocess.Popen = Popen


def _run(words):
    """Do as `python WORDS` does."""
    if words[0] == "-P":
        words = words[1:]
    else:
        sys.path.insert(0, os.getcwd())
    flag, target, *arguments = words
    sys.argv[:] = [flag, *arguments]
    if flag == "-m":
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        sys.modules["__main__"] = main = types.ModuleType("__main__")
        exec(compile(target, "<string>", "exec"), vars(main))


def _leave(code):
    """Exit without taking the modules apart, which would cost more than most commands do."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _main():
    link, request, fds = _serve(sys.argv[1], socket.socket(fileno=int(sys.argv[2])))
    _become(link, request, fds)
    if request.workers_from:
        _fork_workers(request.workers_from)
    try:
        _run(request.words)
    except SystemExit as leaving:
        if not isinstance(leaving.code, int):
            raise
        _leave(leaving.code)
    _leave(0)


if __name__ == "__main__":
    _main()
