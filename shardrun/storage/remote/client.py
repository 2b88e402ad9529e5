"""The few requests that shardrun makes of an fsspec filesystem. Errors are the library's own."""

import contextlib
import errno
from collections.abc import Callable, Iterator
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, cast

from fsspec.archive import AbstractArchiveFileSystem  # type: ignore[import-untyped]

from shardrun.storage.base import Info, Listing, join, split

Send = Callable[[Callable[[], Any]], Any]
"""Makes a request, and retries it after a transient error."""

BLOCK = 4 * 2**20
"""How much an open file asks for at a time."""
NO_CACHE = {"use_listings_cache": False, "skip_instance_cache": True}


class Client:
    """Reads any filesystem. Subclasses override what is cheaper or safer on theirs, and those for buckets write."""

    def __init__(self, filesystem: Any) -> None:
        self.filesystem = filesystem

    def path(self, root: str, key: str) -> str:
        path = root + key if root == "/" or not key else join(root, key)
        # Some libraries read every path as a URL, and would quietly use the file named by what precedes a "#".
        if not self.filesystem._strip_protocol(path).endswith(key):
            raise OSError(errno.EINVAL, f"{type(self.filesystem).__name__} cannot address this name")
        return path

    def parent(self, root: str) -> tuple[str, str]:
        folder, name = split(root)
        return folder or ("/" if root.startswith("/") else ""), name

    def info(self, path: str) -> Info:
        found = self.filesystem.info(path)
        return Info(found.get("size") or 0, modified(found), found["type"] == "directory")

    def root_info(self, path: str) -> Info:
        return self.info(path)

    def file_info(self, path: str) -> Info:
        found = self.info(path)
        if found.is_folder:
            raise FileNotFoundError(path)
        return found

    def list(self, path: str, send: Send) -> Listing:
        listing = Listing([], [])
        for entry in send(lambda: self.filesystem.ls(path, detail=True)):
            if entry["name"].strip("/") == path.strip("/"):  # the folder's own marker, or the path is a file's
                continue
            is_folder = entry["type"] == "directory" or entry["name"].endswith("/")
            if entry["type"] == "link":
                is_folder = send(partial(self.filesystem.isdir, entry["name"]))
            (listing.folders if is_folder else listing.files).append(split(entry["name"].rstrip("/"))[1])
        return listing

    def list_pages(self, path: str, send: Send) -> Iterator[Listing]:
        yield self.list(path, send)

    def read(self, path: str) -> bytes:
        try:
            return cast(bytes, self.filesystem.cat_file(path))
        except KeyError:  # a name that a zip or tar file lacks, before fsspec 2026.9
            if isinstance(self.filesystem, AbstractArchiveFileSystem):
                raise FileNotFoundError(path) from None
            raise

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self.filesystem.open(path, "rb", block_size=BLOCK))

    def download(self, path: str, target: Path) -> None:
        """Copy a file. For a folder, raise."""
        self.file_info(path)
        self.filesystem.get_file(path, str(target))

    def put(self, path: str, content: bytes | Path, exclusive: bool, send: Send) -> None:
        raise NotImplementedError

    def put_in_parts(self, path: str, content: Path, exclusive: bool, send: Send) -> None:
        """Put a file by multipart upload, as a large one is."""
        raise NotImplementedError

    def remove(self, path: str) -> None:
        raise NotImplementedError


def modified(found: dict[str, Any]) -> float:
    """Each library has its own name and type for a file's time."""
    for name in ("mtime", "LastModified", "last_modified", "created"):
        if isinstance(when := found.get(name), datetime):
            return when.timestamp()
        if isinstance(when, int | float):
            return when
    with contextlib.suppress(KeyError, ValueError):
        return parsedate_to_datetime(found["Last-Modified"]).timestamp()
    return 0.0
