"""The engine that a worker starts for itself."""

import contextlib
import http.client
import ipaddress
import os
import random
import secrets
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from shardrun.errors import DeviceError, UsageError
from shardrun.models import hub
from shardrun.models.base import Placement
from shardrun.models.llm.engine_log import EngineLog
from shardrun.models.llm.engines import HOST, EngineAddress, EngineCommand
from shardrun.storage import redact, without_secrets
from shardrun.util.logs import log
from shardrun.util.processes import describe_exit, die_with_parent, private_folder

_POLL = 0.1
_PORTS = range(20_000, 30_000)
"""These lie below the ports that the kernel gives to a program that asks for any."""
_TIME_TO_LEAVE = 5.0
_DEFAULTS = dict.fromkeys(("PYTHONUNBUFFERED", "VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY"), "1")


class EngineProcess:
    """An engine's process. Making one starts it and waits until it serves.

    It stays in the runner's process group and under the worker's reaper, which kills what it leaves behind: vLLM's
    children outlive their parent, and hold the GPU.
    """

    def __init__(self, command: EngineCommand, model: str, placement: Placement) -> None:
        self.key = secrets.token_hex()
        """A random API key, which keeps the machine's other users out. The user's own key is not passed on."""
        self.socket: str | None = None
        """The Unix socket that it listens on, if it has taken that in place of the port."""
        self._command = command
        self._folder = Path(private_folder())
        self._folder.mkdir(0o700)
        (key_file := self._folder / "key.yaml").write_text(f'api-key: "{self.key}"\n')
        with _after_the_first(model):
            self._reserved = _reserve_port(), _reserve_port()
            port, inner_port = (each.getsockname()[1] for each in self._reserved)
            self._at = EngineAddress(port, inner_port, str(self._folder / "engine.sock"), str(key_file))
            self._start(command.line(model, placement, self._at))
            try:
                self._wait_until_healthy()
            except BaseException:
                self.stop()
                raise
        if not self.socket:
            self._warn_if_exposed()

    @property
    def address(self) -> str:
        return "http://localhost/v1" if self.socket else f"http://{HOST}:{self._at.port}/v1"

    def death(self) -> tuple[str, str] | None:
        if (status := self._process.poll()) is None:
            return None
        return f"The engine, {self._command.name}, {describe_exit(status)}", self._log.explain_death()

    def stop(self) -> None:
        """End the engine and its children. Close the connections to it first, since llama-server waits for them."""
        tree = self._tree()
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_TIME_TO_LEAVE)
        for process in tree:
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._process.wait()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, line: list[str]) -> None:
        name = self._command.name
        log.info("Starting %s. Its output goes to the job's log, and -v shows it.", name, extra={"once": True})
        log.debug("%s", shlex.join(without_secrets(line)))
        environment = {key: value for key, value in os.environ.items() if key != "OPENAI_API_KEY"}
        private = {"VLLM_API_KEY": self.key, "LLAMA_API_KEY": self.key, "LLAMA_ARG_HOST": self._at.socket}
        try:
            self._process = subprocess.Popen(
                line,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=_DEFAULTS | environment | private,
                # For when the reaper is killed too. After SIGKILL the engine could not end its children.
                preexec_fn=partial(die_with_parent, signal.SIGTERM),
            )
        except OSError as error:
            raise UsageError(f"Cannot run the engine {line[0]}: {error.strerror}.") from None
        assert self._process.stdout
        label = f"{name} of worker {os.environ.get('SHARDRUN_WORKER', 0)}"
        self._log = EngineLog(self._process.stdout, label, lambda text: redact(text, *line, "--api-key", self.key))

    def _wait_until_healthy(self) -> None:
        """Wait until the engine answers or dies. There is no deadline, since loading may take an hour."""
        while not self._is_healthy():
            if death := self.death():
                cause, output = death
                lines = [f"{cause}, before it was ready.", output]
                if (known := self._command.known) and ("ImportError" in output or "NotFoundError" in output):
                    lines.append(f"If it lacks a package: pip install {known.package}")
                raise DeviceError("\n".join(filter(None, lines)))
            time.sleep(_POLL)
        self._log.forget()

    def _is_healthy(self) -> bool:
        self.socket = self._at.socket if os.path.exists(self._at.socket) else None
        status = self._status_of("/health") or 500
        return status < 500 or status == 501  # one that has no such route is at least listening

    def _status_of(self, path: str) -> int | None:
        """Return the status of a GET that is sent without the key, or None if there is no answer."""
        with contextlib.closing(http.client.HTTPConnection(HOST, self._at.port, timeout=10)) as connection:
            try:
                if self.socket:
                    connection.sock = socket.socket(socket.AF_UNIX)
                    connection.sock.settimeout(connection.timeout)
                    connection.sock.connect(self.socket)
                connection.request("GET", path)
                return connection.getresponse().status
            except (OSError, http.client.HTTPException):
                return None

    def _tree(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            if self._process.poll() is None:
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def _warn_if_exposed(self) -> None:
        if self._status_of("/invocations") not in (401, 403):  # the route that vLLM's key does not guard
            template = (
                "%s takes neither a Unix socket nor a key from shardrun, so this machine's other users can use it."
            )
            log.warning(template, self._command.name, extra={"once": True})
        for process in self._tree() if self._command.known is None else ():
            with contextlib.suppress(psutil.Error):
                hosts = [each.laddr.ip for each in process.net_connections("tcp") if _listens(each, self._at.port)]
                if not all(ipaddress.ip_address(host).is_loopback for host in hosts):
                    template = "%s can be reached from other machines. Give it --host %s, or its option for that."
                    log.warning(template, self._command.name, HOST, extra={"once": True})


def _listens(connection: "psutil._ntuples.pconn", port: int) -> bool:
    return connection.status == psutil.CONN_LISTEN and connection.laddr.port == port


def _reserve_port() -> socket.socket:
    """Return a UDP socket whose port number is free for TCP, and stays so for as long as that socket is open.

    An engine may listen only after minutes of loading. If another took its port meanwhile, that one would be asked.
    """
    for port in random.SystemRandom().sample(_PORTS, 100):
        lock = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            lock.bind((HOST, port))
            socket.create_server((HOST, port)).close()
            return lock
        except OSError:
            lock.close()
    raise DeviceError(f"No port on {HOST} is free for the engine.")


@contextlib.contextmanager
def _after_the_first(model: str) -> Iterator[None]:
    """Let one engine start alone, and then the rest together: several could corrupt a cold compile cache."""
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
