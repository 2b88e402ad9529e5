"""Sort more values than memory should hold, through a temporary file."""

import contextlib
import heapq
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import IO, Any, TypeVar

from shardrun.errors import TempFolderError

T = TypeVar("T")

RUN_LENGTH = 10_000
_BLOCK_LENGTH = 32


def external_sort(values: Iterable[T], key: Callable[[T], Any]) -> Iterator[T]:
    """As `sorted`, it is stable and takes every value before it returns. Less than one run needs no file."""
    values = iter(values)
    run = sorted(islice(values, RUN_LENGTH), key=key)
    if len(run) < RUN_LENGTH:
        return iter(run)
    with contextlib.ExitStack() as stack:
        with _blaming_tmpdir():  # unbuffered, so that closing has nothing left to fail on
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0, prefix="shardrun-"))
        runs = []
        while run:
            runs.append(_read(file, *_write(file, run)))
            run = sorted(islice(values, RUN_LENGTH), key=key)
        merged = heapq.merge(*runs, key=key)
        weakref.finalize(merged, stack.pop_all().close)
        return iter(merged)


def _write(file: IO[bytes], run: list[T]) -> tuple[int, int]:
    with _blaming_tmpdir(), open(file.fileno(), "ab", closefd=False) as buffered:
        start = buffered.tell()
        for at in range(0, len(run), _BLOCK_LENGTH):
            pickle.dump(run[at : at + _BLOCK_LENGTH], buffered)
        return start, buffered.tell()


def _read(file: IO[bytes], at: int, end: int) -> Iterator[Any]:
    """Only this process can write the file, so pickle is safe."""
    while at < end:
        with _blaming_tmpdir():
            file.seek(at)
            block, at = pickle.load(file), file.tell()
        yield from block


@contextlib.contextmanager
def _blaming_tmpdir() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TempFolderError(
            f"Cannot sort file names in {tempfile.tempdir or 'a temporary folder'}: {error.strerror}.\n"
            "Set TMPDIR to a folder with room, then run the same command again."
        ) from None
