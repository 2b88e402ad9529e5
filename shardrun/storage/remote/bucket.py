"""What S3, GCS and Azure have in common: one request a call, which no library retries or reads as a glob."""

import contextlib
import mimetypes
from abc import abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

import aiohttp.client

from shardrun.storage.base import Info, Listing, join
from shardrun.storage.remote import ranged
from shardrun.storage.remote.client import Send
from shardrun.storage.remote.error_kinds import ErrorKind, diagnose

T = TypeVar("T")

CONNECT_TIMEOUT = 3
READ_TIMEOUT = 30
_MAX_PARTS = 10_000

# When a connection drops, aiohttp sends these again and tells no one. By default PUT is among them, and a conditional
# one whose reply was lost would be refused because of its own object. There is no option for it.
vars(aiohttp.client)["IDEMPOTENT_METHODS"] = vars(aiohttp.client).get("IDEMPOTENT_METHODS", set()) - {"PUT"}


class BucketClient(ranged.RangedClient):
    """A path is the bucket's name, a slash and the key, taken as it stands."""

    @abstractmethod
    def head(self, path: str) -> Info:
        """Describe the object of exactly this name."""

    @abstractmethod
    def page(self, bucket: str, prefix: str, token: str | None, most: int | None) -> tuple[Listing, str | None]:
        """Return the whole keys and prefixes on one page of a listing, and the next page's token."""

    @abstractmethod
    def put_whole(self, path: str, data: bytes, exclusive: bool) -> None: ...

    def path(self, root: str, key: str) -> str:
        return join(root, key) if key else root

    def split(self, path: str) -> tuple[str, str]:
        bucket, _, key = path.partition("/")
        return bucket, key

    def info(self, path: str) -> Info:
        found = None
        with _unless(ErrorKind.ABSENT):
            found = self.head(path)
        if found is None:
            return self._folder_info(path)
        if not found.size and not found.is_folder:  # an empty object may be only a folder marker
            with _unless(ErrorKind.ABSENT, ErrorKind.DENIED):
                return self._folder_info(path)
        return found

    def root_info(self, path: str) -> Info:
        if not self.split(path)[1]:
            return self._folder_info(path)
        # A policy may grant the prefix and not the bare name, or one object and no listing.
        with _unless(ErrorKind.ABSENT, ErrorKind.DENIED):
            return self._folder_info(path)
        return self.head(path)

    def file_info(self, path: str) -> Info:
        if (found := self.head(path)).is_folder:
            raise FileNotFoundError(path)
        return found

    def _folder_info(self, path: str) -> Info:
        pages = self.list_pages(path, lambda request: request(), most=1)
        if any(files or folders for files, folders in pages) or not self.split(path)[1]:
            return Info(0, 0.0, is_folder=True)
        raise FileNotFoundError(path)

    def list(self, path: str, send: Send) -> Listing:
        listing = Listing([], [])
        for files, folders in self.list_pages(path, send):
            listing.files.extend(files)
            listing.folders.extend(folders)
        return listing

    def list_pages(self, path: str, send: Send, most: int | None = None) -> Iterator[Listing]:
        """A page may be empty and still not be the last."""
        (bucket, key), token = self.split(path), None
        prefix = f"{key}/" if key else ""
        while True:
            (keys, prefixes), token = send(partial(self.page, bucket, prefix, token, most))
            yield Listing([each[len(prefix) :] for each in keys], [each[len(prefix) : -1] for each in prefixes])
            if not token:
                return

    def put(self, path: str, content: bytes | Path, exclusive: bool, send: Send) -> None:
        if isinstance(content, Path) and content.stat().st_size > ranged.PART:
            self.put_in_parts(path, content, exclusive, send)
        else:
            data = content.read_bytes() if isinstance(content, Path) else content
            send(lambda: self.put_whole(path, data, exclusive))


def content_type(path: str) -> str:
    kind, compression = mimetypes.guess_type(f"file{Path(path).suffix}")
    return kind if kind and not compression else "application/octet-stream"


def send_parts(content: Path, send_part: Callable[[int, bytes], T]) -> list[T]:
    """Call `send_part` with the number, from 1, and the bytes of each part of a file, a few at a time."""
    total = content.stat().st_size
    size = max(ranged.PART, -(-total // _MAX_PARTS))

    def read_and_send(start: int) -> T:
        with content.open("rb") as file:
            file.seek(start)
            return send_part(start // size + 1, file.read(size))

    with ThreadPoolExecutor(ranged.PARTS_AT_ONCE, "upload") as threads:
        return list(threads.map(read_and_send, range(0, total, size)))


@contextlib.contextmanager
def _unless(*kinds: ErrorKind) -> Iterator[None]:
    """Suppress errors of these kinds."""
    try:
        yield
    except Exception as error:
        if diagnose(error)[0] not in kinds:
            raise
