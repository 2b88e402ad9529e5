"""Count the parts of files for a plan. That runs decoders and the user's code, so other processes do it."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from shardrun.cutters.registry import Cutters, CutterSetup
from shardrun.errors import ShardrunError, StorageError, UnavailableError, UsageError, message_of
from shardrun.inputs.root import open_root
from shardrun.inputs.split.splitter import References
from shardrun.item import Item
from shardrun.models.spec import ModelSpec
from shardrun.storage import Storage
from shardrun.util.processes import describe_exit, die_with_parent

if TYPE_CHECKING:
    from shardrun.job.sources.source import RunContext

_START = "import sys; sys.path.append(sys.argv[1]); from shardrun.job.sources.part_counts import serve; serve()"
_HOME = str(Path(__file__).parents[3])
_MOST_PROCESSES = 8


def count_parts(
    run: "RunContext", shape: Mapping[str, Any], names: list[str], pause: Callable[[float], None]
) -> list[int | str]:
    """Return each file's number of parts, or the reason why it has none. `pause` raises if the run is stopping."""
    counts, waiting = dict[str, int | str](), names[::-1]
    busy: dict[Connection, tuple[subprocess.Popen[bytes], str]] = {}
    with contextlib.ExitStack() as stack:
        while waiting or busy:
            while waiting and len(busy) < min(_MOST_PROCESSES, os.cpu_count() or 1):
                link, process = stack.enter_context(_counter())
                link.send((run.source, shape, run.model))
                link.send(name := waiting.pop())
                busy[link] = process, name
            pause(0)
            ready = wait(busy, 0.1)
            for link in [link for link in busy if link in ready]:
                process, name = busy.pop(link)
                try:
                    answer = link.recv()
                except (EOFError, OSError):
                    counts[name] = f"the process that cut it {describe_exit(process.wait())}."
                    continue
                if isinstance(answer, ShardrunError):
                    raise answer
                counts[name] = answer
                if waiting:
                    link.send(name := waiting.pop())
                    busy[link] = process, name
    return [counts[name] for name in names]


@contextlib.contextmanager
def _counter() -> Iterator[tuple[Connection, "subprocess.Popen[bytes]"]]:
    """The run holds no GPU yet, so the process sees none."""
    ours, theirs = socket.socketpair()
    words = [sys.executable, "-P", "-c", _START, _HOME]
    with theirs:
        process = subprocess.Popen(words, stdin=theirs.fileno(), env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    with process, Connection(ours.detach()) as link:
        try:
            yield link, process
        finally:
            process.kill()


def serve() -> None:
    die_with_parent()
    link = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    with contextlib.suppress(EOFError, OSError, KeyboardInterrupt):
        try:
            source, shape, model = link.recv()
            count = _counting(source, shape, model)
            while True:
                link.send(count(link.recv()))
        except ShardrunError as error:
            link.send(error)


def _counting(source: str, shape: Mapping[str, Any], model: ModelSpec) -> Callable[[str], int | str]:
    from shardrun.models.user.python import load_function

    root = open_root(source).storage
    setup = CutterSetup(
        shape, root, References(), max_pixels=sys.maxsize, user_cut=load_function(model.cut_code, "--cut", "item")
    )
    cutter = Cutters(shape).splitting[0].make(setup)
    assert cutter

    def count(name: str) -> int | str:
        try:
            with tempfile.TemporaryDirectory() as spare:
                return cutter.count(_File(name, root, Path(spare, "copy")), name)
        except (UsageError, StorageError, UnavailableError):
            raise
        except Exception as error:
            return (message_of(error) or type(error).__name__).partition("\n")[0]

    return count


class _File(Item):
    """A file of IN, which is copied from a store only if its path is asked for."""

    def __init__(self, name: str, root: Storage, spare: Path) -> None:
        self.name, self._root, self._spare, self._out = name, root, spare, None

    @cached_property
    def path(self) -> Path:
        return self._root.local(self.name, self._spare)

    def open(self) -> BinaryIO:
        return self._root.open(self.name)
