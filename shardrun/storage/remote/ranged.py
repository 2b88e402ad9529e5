"""Reading over HTTP by ranges of the stored bytes: all of them, of one version, unpacked in one place."""

import contextlib
import errno
import io
import shutil
import tempfile
import threading
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, BinaryIO, NamedTuple, cast

from fsspec.spec import AbstractBufferedFile  # type: ignore[import-untyped]

from shardrun.storage.remote import content_encoding
from shardrun.storage.remote.client import BLOCK, Client
from shardrun.storage.remote.error_kinds import http_status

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


class RangedClient(Client, ABC):
    """The libraries unpack some replies and not others, and then cut them to the stored size. So none may unpack."""

    @abstractmethod
    def get(self, path: str, start: int, end: int, sink: IO[bytes]) -> Stored:
        """Write the stored bytes from `start` up to `end`, or all of them if the server ignores ranges."""

    def name(self, path: str) -> str:
        return path

    def read(self, path: str) -> bytes:
        content = io.BytesIO()
        self._finish(path, self._get(path, 0, PART, content), content)
        return content.getvalue()

    def download(self, path: str, target: Path) -> None:
        with target.open("w+b") as file:
            self._finish(path, self._get(path, 0, PART, file), file)

    def open(self, path: str) -> BinaryIO:
        """Opening gets the first block, which for most inputs is all of it."""
        with contextlib.ExitStack() as unless_returned:
            file = unless_returned.enter_context(tempfile.SpooledTemporaryFile(BLOCK))
            stored = self._get(path, 0, BLOCK, file)
            if file.tell() < stored.size and not content_encoding.compression(stored.encoding):
                file.seek(0)
                return cast(BinaryIO, _Object(self, path, stored, file.read()))
            self._finish(path, stored, file)
            file.seek(0)
            unless_returned.pop_all()
        return cast(BinaryIO, file)

    def get_more(self, path: str, stored: Stored, start: int, end: int) -> bytes:
        """Return exactly this range of the object that an earlier reply described."""
        part = io.BytesIO()
        while (at := start + part.tell()) < end:  # a server may send less than was asked for
            if self._get(path, at, end, part) != stored:
                raise OSError(errno.EIO, "The object was replaced while it was being read")
            if not at < start + part.tell() <= end:
                raise OSError(errno.EIO, "The server did not send the range that was asked for")
        return part.getvalue()

    def _get(self, path: str, start: int, end: int, sink: IO[bytes]) -> Stored:
        try:
            return self.get(path, start, end, sink)
        except Exception as error:
            if http_status(error) != _BEYOND_THE_END:
                raise
        return Stored(0)  # an empty object has no first byte to ask for

    def _finish(self, path: str, stored: Stored, file: IO[bytes]) -> None:
        """Turn a file that holds an object's first stored bytes into its whole content."""
        packed, writing = content_encoding.compression(stored.encoding), threading.Lock()

        def add_part(start: int) -> None:
            part = self.get_more(path, stored, start, min(start + PART, stored.size))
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
                file.writelines(content_encoding.unpack(copy, packed, self.name(path)))


class _Object(AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, client: RangedClient, path: str, stored: Stored, first: bytes) -> None:
        self._client, self._stored, self._first = client, stored, first
        super().__init__(client.filesystem, path, block_size=BLOCK, size=stored.size)

    def _fetch_range(self, start: int, end: int) -> bytes:
        known = self._first[start:end]
        return known + self._client.get_more(self.path, self._stored, start + len(known), min(end, self.size))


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
