"""A cache of exported models and timings, in a private folder of the machine's temporary directory.

Nothing depends on it: an entry that is missing, out of date or unreadable is made again. It imports torch only for
entries that need it.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import importlib.util
import logging
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from shardrun.errors import UsageError
from shardrun.util.atomic_write import writing
from shardrun.util.logs import log

ROOM = 2 * 2**30
"""The bytes that all entries may take. Those used least recently go first."""
_LEAST_COUNTED = 2**18
"""Each entry counts as at least this many bytes, so that their number is limited too."""
_LONGEST_WAIT = 60.0

Value = TypeVar("Value")


def kept(key: object, make: Callable[[], Value], libraries: Iterable[str]) -> Value:
    """Return what `make` returned for this key, in any process. It must be tensors, numbers, text and containers.

    An entry is out of date once a source file that had been imported from `libraries` changes, even by an edit.
    The warnings that `make` logged are logged again.
    """
    packages = ("shardrun.models", *libraries)
    key = key, [getattr(importlib.util.find_spec(name), "origin", None) for name in packages]

    def current() -> Any:
        entry = recall(key)
        return entry if entry and _stamps(entry["sources"]) == entry["sources"] else None

    with contextlib.ExitStack() as lock:
        if not (entry := current()):
            _take_turn(key, lock)
        if entry := entry or current():
            for warning in entry["warnings"]:
                log.warning("%s", warning, extra={"once": True})
            return cast(Value, entry["value"])
        with _warnings_logged() as warnings:
            value = make()
        modules = (module for name, module in sys.modules.copy().items() if name.startswith(packages))
        files = filter(None, (vars(module).get("__file__") for module in modules if module))
        keep(key, {"value": value, "warnings": warnings, "sources": _stamps(files)})
    # Read back, so that the tensors are pages of the file, which all workers share.
    return cast(Value, entry["value"]) if (entry := current()) else value


def kept_file(key: object, write: Callable[[BinaryIO], None], read: Callable[[BinaryIO], Value]) -> Value:
    """Return what `read` makes of the file that `write` wrote for this key, in any process. The file stays open."""
    with contextlib.ExitStack() as lock:
        _take_turn(key, lock)
        with contextlib.suppress(Exception):
            os.utime(path := _path(key))
            return read(path.open("rb"))
        write(file := cast(BinaryIO, tempfile.TemporaryFile()))  # noqa: SIM115
        if file.tell() <= ROOM:
            file.seek(0)
            _store(key, lambda entry: shutil.copyfileobj(file, entry))
    file.seek(0)
    return read(file)


def recall(key: object) -> Any:
    import torch

    try:
        os.utime(path := _path(key))
        return torch.load(path, weights_only=True, mmap=True)
    except Exception:
        return None


def keep(key: object, value: object) -> None:
    import torch

    _store(key, lambda file: torch.save(value, file))


def _take_turn(key: object, until: contextlib.ExitStack) -> None:
    from filelock import FileLock

    with contextlib.suppress(OSError):  # a timeout is one too, since the lock's holder may be frozen
        until.enter_context(FileLock(_path(key).with_suffix(".lock"), _LONGEST_WAIT))


def _store(key: object, write: Callable[[BinaryIO], None]) -> None:
    try:
        if shutil.disk_usage((path := _path(key)).parent).free < ROOM:
            raise OSError("the temporary directory is nearly full")
        with writing(path) as file:
            write(file)
        taken = 0
        for info, each in sorted(((p.stat(), p) for p in path.parent.iterdir()), key=lambda pair: -pair[0].st_mtime):
            if (taken := taken + max(info.st_size, _LEAST_COUNTED)) > ROOM:
                each.unlink()
    except (OSError, RuntimeError, UsageError) as error:
        log.debug("Could not write to the cache: %s", error)


def _path(key: object) -> Path:
    folder = Path(tempfile.gettempdir(), f"shardrun-{os.getuid()}-cache")
    folder.mkdir(0o700, exist_ok=True)
    info = folder.lstat()
    if not stat.S_ISDIR(info.st_mode) or info.st_uid != os.getuid() or info.st_mode & 0o077:
        raise PermissionError(f"{folder} is not private")
    return folder / hashlib.sha256(ascii((_torch_version(), key)).encode()).hexdigest()[:32]


@functools.cache
def _torch_version() -> str:
    return importlib.metadata.version("torch")


def _stamps(files: Iterable[str]) -> dict[str, tuple[int, int]]:
    stamps = {}
    for file in files:
        with contextlib.suppress(OSError):
            stamps[file] = (info := os.stat(file)).st_size, info.st_mtime_ns
    return stamps


@contextlib.contextmanager
def _warnings_logged() -> Iterator[list[str]]:
    warnings: list[str] = []

    def note(record: logging.LogRecord) -> bool:
        if record.levelno == logging.WARNING:
            warnings.append(record.getMessage())
        return True

    log.addFilter(note)
    try:
        yield warnings
    finally:
        log.removeFilter(note)
