"""The engine that a worker starts for itself."""

import contextlib
import http.client
import ipaddress
import os
import secrets
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from functools import partial

import psutil
from filelock import FileLock, Timeout

from shardrun.errors import DeviceError, UsageError
from shardrun.models import hub
from shardrun.models.base import Placement
from shardrun.models.llm.engine_log import EngineLog
from shardrun.models.llm.engines import HOST, EngineCommand
from shardrun.storage import holds_secret
from shardrun.util.logs import log
from shardrun.util.processes import describe_exit, die_with_parent

_POLL = 0.1
_TIME_TO_LEAVE = 5.0
_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY")


class EngineProcess:
    """It is serving when it has been made, and until `death` says otherwise or `stop` is called.

    It stays in the runner's process group and under the worker's reaper, which kills what it leaves behind: vLLM's
    children outlive their parent, and hold the GPU.
    """

    def __init__(self, command: EngineCommand, model: str, placement: Placement) -> None:
        self.key = secrets.token_urlsafe()
        """Keeps a shared machine's other users out, where the engine reads it. The user's own key is not passed on."""
        self._command = command
        with _after_the_first(model):
            self._port, inner_port = _free_ports()
            self._start(command.line(model, placement, self._port, inner_port))
            try:
                self._wait_until_healthy()
            except BaseException:
                self.stop()
                raise
        self._warn_if_exposed()

    @property
    def address(self) -> str:
        return f"http://{HOST}:{self._port}/v1"

    def death(self) -> tuple[str, str] | None:
        if (status := self._process.poll()) is None:
            return None
        return f"The engine, {self._command.name}, {describe_exit(status)}", self._log.last_lines()

    def stop(self) -> None:
        """Close the connections first: llama-server waits for that."""
        tree = self._tree()
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_TIME_TO_LEAVE)
        for process in tree:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()

    def _start(self, line: list[str]) -> None:
        name = self._command.name
        log.info("Starting %s. Its output goes to the job's log, and -v shows it.", name, extra={"once": True})
        shown = ["***" if holds_secret(word) or holds_secret(f"{last}=") else word for last, word in _pairs(line)]
        log.debug("%s", shlex.join(shown))
        environment = {key: value for key, value in os.environ.items() if key != "OPENAI_API_KEY"}
        try:
            self._process = subprocess.Popen(
                line,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={"PYTHONUNBUFFERED": "1"} | environment | dict.fromkeys(_KEY_VARIABLES, self.key),
                # For when the reaper is killed too. After SIGKILL the engine could not end its children.
                preexec_fn=partial(die_with_parent, signal.SIGTERM),
            )
        except OSError as error:
            raise UsageError(f"Cannot run the engine {line[0]}: {error.strerror}.") from None
        assert self._process.stdout
        self._log = EngineLog(self._process.stdout, f"{name} of worker {os.environ.get('SHARDRUN_WORKER', 0)}")

    def _wait_until_healthy(self) -> None:
        """With no deadline: loading takes from a second to an hour."""
        while not self._is_healthy():
            if death := self.death():
                cause, last_lines = death
                lines = [f"{cause}, before it was ready.", *["Its last lines:", last_lines] * bool(last_lines)]
                if (known := self._command.known) and ("ImportError" in last_lines or "NotFoundError" in last_lines):
                    lines.append(f"If it lacks a package: pip install {known.package}")
                raise DeviceError("\n".join(lines))
            time.sleep(_POLL)

    def _is_healthy(self) -> bool:
        with contextlib.closing(http.client.HTTPConnection(HOST, self._port, timeout=10)) as connection:
            try:
                connection.request("GET", "/health")
                status = connection.getresponse().status
            except (OSError, http.client.HTTPException):
                return False
        return status < 500 or status == 501  # one that has no such route is at least listening

    def _tree(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._process.poll() is None:
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def _warn_if_exposed(self) -> None:
        for process in self._tree() if self._command.known is None else ():
            with contextlib.suppress(psutil.Error):
                hosts = [each.laddr.ip for each in process.net_connections("tcp") if _listens(each, self._port)]
                if not all(ipaddress.ip_address(host).is_loopback for host in hosts):
                    template = "%s can be reached from other machines. Give it --host %s, or its option for that."
                    log.warning(template, self._command.name, HOST, extra={"once": True})


def _listens(connection: "psutil._ntuples.pconn", port: int) -> bool:
    return connection.status == psutil.CONN_LISTEN and connection.laddr.port == port


def _pairs(words: list[str]) -> Iterator[tuple[str, str]]:
    return zip(["", *words], words, strict=False)


def _free_ports() -> tuple[int, int]:
    with socket.create_server((HOST, 0)) as one, socket.create_server((HOST, 0)) as other:
        return one.getsockname()[1], other.getsockname()[1]


@contextlib.contextmanager
def _after_the_first(model: str) -> Iterator[None]:
    """One engine starts, and then the rest together: those that fill a cold compile cache at once can corrupt it."""
    lock = FileLock(hub.lock_path("engine", f"{os.getcwd()}\0{model}"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        lock.acquire()
        lock.release()
    try:
        yield
    finally:
        lock.release()
