"""Reads an object over HTTP by ranges of its stored bytes, and checks that they are complete and of one version."""

import contextlib
import errno
import io
import shutil
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, TypeVar, cast

from fsspec.asyn import sync  # type: ignore[import-untyped]
from fsspec.spec import AbstractBufferedFile  # type: ignore[import-untyped]

from shardrun.storage.remote import content_encoding
from shardrun.storage.remote.error_kinds import http_status
from shardrun.storage.remote.storage import BLOCK, RemoteStorage, stamp_of

T = TypeVar("T")

PART = 16 * 2**20
"""A larger file travels in parts of this size."""
PARTS_AT_ONCE = 4
CHUNK = 2**18
"""How much of a reply is held in memory on its way to a file."""

_BEYOND_THE_END = 416


class Stored(NamedTuple):
    """What a reply says of the whole object."""

    size: int
    version: str | None = None
    encoding: str = ""
    tag: str = ""
    """It tells versions apart in a stamp, where that is not left to `version`."""

    @property
    def stamp(self) -> str:
        return stamp_of(self.size, self.tag or self.version)


class RangedStorage(RemoteStorage):
    """Unpacks objects itself, because the libraries unpack only some replies and then cut them to the stored size."""

    @abstractmethod
    def _get(self, path: str, start: int, end: int, sink: IO[bytes]) -> Stored:
        """Write the stored bytes from `start` up to `end`, or all of them if the server ignores ranges."""

    def _name(self, path: str) -> str:
        return path

    def _run(self, call: Callable[..., Awaitable[T]], *arguments: object, **options: object) -> T:
        """Run a coroutine function on fsspec's event loop, and wait for its result."""
        return cast(T, sync(self._filesystem.loop, call, *arguments, **options))

    def _read(self, path: str) -> bytes:
        content = io.BytesIO()
        self._finish(path, self._get_range(path, 0, PART, content), content)
        return content.getvalue()

    def _copy(self, path: str, target: Path) -> str:
        with target.open("w+b") as file:
            stored = self._get_range(path, 0, PART, file)
            self._finish(path, stored, file)
        return stored.stamp

    def _open(self, path: str) -> tuple[str, BinaryIO]:
        """Opening gets the first block, which for most inputs is all of it."""
        with contextlib.ExitStack() as unless_returned:
            file = unless_returned.enter_context(tempfile.SpooledTemporaryFile(BLOCK))
            stored = self._get_range(path, 0, BLOCK, file)
            if file.tell() < stored.size and not content_encoding.compression(stored.encoding):
                file.seek(0)
                more = partial(self._get_more, path, stored)
                return stored.stamp, cast(BinaryIO, _Object(self._filesystem, path, stored.size, file.read(), more))
            self._finish(path, stored, file)
            file.seek(0)
            unless_returned.pop_all()
        return stored.stamp, cast(BinaryIO, file)

    def _get_more(self, path: str, stored: Stored, start: int, end: int) -> bytes:
        """Return exactly this range of the object that an earlier reply described."""
        part = io.BytesIO()
        while (at := start + part.tell()) < end:  # a server may send less than was asked for
            if self._get_range(path, at, end, part)._replace(tag=stored.tag) != stored:
                raise OSError(errno.EIO, "The object was replaced while it was being read")
            if not at < start + part.tell() <= end:
                raise OSError(errno.EIO, "The server did not send the range that was asked for")
        return part.getvalue()

    def _get_range(self, path: str, start: int, end: int, sink: IO[bytes]) -> Stored:
        try:
            return self._get(path, start, end, sink)
        except Exception as error:
            if http_status(error) != _BEYOND_THE_END:
                raise
        return Stored(0)  # an empty object has no first byte to ask for

    def _finish(self, path: str, stored: Stored, file: IO[bytes]) -> None:
        """Turn a file that holds an object's first stored bytes into its whole content."""
        packed, writing = content_encoding.compression(stored.encoding), threading.Lock()

        def add_part(start: int) -> None:
            part = self._get_more(path, stored, start, min(start + PART, stored.size))
            with writing:
                file.seek(start)
                file.write(part)

        if starts := range(file.tell(), stored.size, PART):
            with ThreadPoolExecutor(PARTS_AT_ONCE, "download") as threads:
                tuple(threads.map(add_part, starts))
        if packed:
            with tempfile.SpooledTemporaryFile(BLOCK) as copy:
                file.seek(0)
                shutil.copyfileobj(file, copy)
                file.seek(0)
                file.truncate()
                file.writelines(content_encoding.unpack(copy, packed, self._name(path)))


class _Object(AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, filesystem: Any, path: str, size: int, first: bytes, more: Callable[[int, int], bytes]) -> None:
        self._first, self._more = first, more
        super().__init__(filesystem, path, block_size=BLOCK, size=size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        known = self._first[start:end]
        return known + self._more(start + len(known), min(end, self.size))


def range_header(start: int, end: int) -> str:
    return f"bytes={start}-{end - 1}"


def whole_size(content_range: str | None, received: int) -> int:
    """Read the size in "bytes 0-9/100". A reply with no such header held the whole object."""
    return int(content_range.rpartition("/")[2]) if content_range else received


async def receive(reply: Any, sink: IO[bytes], version_header: str) -> Stored:
    """Write out the body of one of aiohttp's replies."""
    async for chunk in reply.content.iter_chunked(CHUNK):
        sink.write(chunk)
    size = whole_size(reply.headers.get("Content-Range"), sink.tell())
    return Stored(size, reply.headers.get(version_header), reply.headers.get("Content-Encoding", ""))
