"""`--serve`: the engines that are known by name, and the command that starts one."""

import os
import shlex
import shutil
import sys
from typing import NamedTuple

from shardrun.errors import UsageError, suggest
from shardrun.models.base import Placement

HOST = "127.0.0.1"


class KnownEngine(NamedTuple):
    package: str
    """The name to give to `pip install`."""
    before_model: tuple[str, ...]
    gpus_flag: str | None
    memory_flag: str | None
    """The flag that takes a fraction of the GPU's memory."""
    inner_port_flag: str | None = None
    """The flag for an internal port, which the engine would otherwise pick in a race with its neighbours."""


class EngineAddress(NamedTuple):
    """The addresses that an engine is offered. It listens on the socket if it can, and otherwise on the port."""

    port: int
    inner_port: int
    socket: str
    key_file: str
    """SGLang reads its key only from its command line, which every user sees, or from this YAML file."""


ENGINES = {
    "vllm": KnownEngine("vllm", ("serve",), "--tensor-parallel-size", "--gpu-memory-utilization"),
    "sglang": KnownEngine(
        "sglang", ("serve", "--model-path"), "--tensor-parallel-size", "--mem-fraction-static", "--nccl-port"
    ),
    "transformers": KnownEngine("'transformers[serving]'", ("serve",), None, None),
}


class EngineCommand(NamedTuple):
    program: str
    words: tuple[str, ...]
    """The words that the user gave after the program."""
    known: KnownEngine | None
    """None for a command line with {port}."""

    @classmethod
    def parse(cls, serve: str) -> "EngineCommand":
        """Parse `--serve`, and make the checks that do not depend on the machine."""
        program, *words = shlex.split(serve)
        if any(word.partition("=")[0] == "--api-key" for word in words):
            raise UsageError("Leave --api-key out of --serve: each engine gets a random key, in its environment.")
        if any("{port}" in word for word in words):
            return cls(program, tuple(words), None)
        if program not in ENGINES:
            raise UsageError(
                f"--serve {program} is not an engine that is known by name.{suggest(program, ENGINES)}\n"
                f"Give {', '.join(ENGINES)}, or a whole command line with {{port}} where its port goes."
            )
        if ours := [word for word in words if word.partition("=")[0] in ("--host", "--port", "serve")]:
            raise UsageError(f"Leave {ours[0]} out of --serve {program}: the command, model and address are filled in.")
        return cls(program, tuple(words), ENGINES[program])

    @classmethod
    def find(cls, serve: str | None) -> "EngineCommand":
        """Return the engine that was asked for, or else the first that is installed. Raise if this machine lacks it."""
        if (serve := serve or next(filter(_which, ENGINES), None)) is None:
            raise UsageError(
                "llm: needs an engine, and none is installed. For a GPU: pip install vllm\n"
                "Or start any other with --serve 'COMMAND --port {port}', or name a running one with --endpoint URL."
            )
        if not _which((command := cls.parse(serve)).program):
            fix = f"Install it with: pip install {command.known.package}" if command.known else "No shell is involved."
            raise UsageError(f"The engine {command.program} was not found.\n{fix}")
        return command

    @property
    def name(self) -> str:
        return os.path.basename(self.program)

    def refuse_for(self, gpus: int, caps_memory: bool) -> None:
        if gpus > 1 and self.known and not self.known.gpus_flag:
            raise UsageError(f"{self.name} cannot spread a model over the {gpus} GPUs of --gpus-per-worker. Use vllm.")
        if caps_memory and not (self.known and self.known.memory_flag):
            raise UsageError(
                f"--gpu-memory cannot be passed on to {self.name}. Put its own option for that in --serve."
            )

    def line(self, model: str, placement: Placement, at: EngineAddress) -> list[str]:
        """Return the command line. The user's words come after ours, so that they win."""
        program = _which(self.program) or self.program
        private = {"vllm": ["--uds", at.socket], "sglang": ["--config", at.key_file]}.get(self.name, [])
        if private and any(word.partition("=")[0] == private[0] for word in self.words):
            private = []
        if (known := self.known) is None:
            return [program, *(word.replace("{port}", str(at.port)) for word in self.words), *private]
        flags = {
            "--host": HOST,
            "--port": at.port,
            known.gpus_flag: placement.gpus if placement.gpus > 1 else None,
            known.memory_flag: placement.memory_fraction and f"{placement.memory_fraction:.3f}",
            known.inner_port_flag: at.inner_port,
        }
        ours = [word for flag, value in flags.items() if flag and value for word in (flag, str(value))]
        return [program, *known.before_model, model, *ours, *private, *self.words]


def _which(program: str) -> str | None:
    """Find a program on PATH, or beside this Python, whose environment need not have been activated."""
    return shutil.which(program) or shutil.which(program, path=os.path.dirname(sys.executable))
