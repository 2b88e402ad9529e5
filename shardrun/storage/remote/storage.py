"""Reads any filesystem that fsspec opens. Subclasses override the requests that are cheaper or safer on theirs."""

import contextlib
import copy
import errno
import io
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar, cast

from fsspec.archive import AbstractArchiveFileSystem  # type: ignore[import-untyped]

from shardrun.errors import UsageError, printable
from shardrun.storage import urls
from shardrun.storage.base import FOLDER, Info, Listing, Stamps, Storage, join, split
from shardrun.storage.remote.connection import Connection
from shardrun.storage.remote.error_kinds import absent
from shardrun.storage.remote.file import RemoteFile
from shardrun.util.logs import log

T = TypeVar("T")

PARALLEL = 32
BLOCK = 4 * 2**20
"""An open file asks for this many bytes at a time."""
NO_CACHE = {"use_listings_cache": False, "skip_instance_cache": True}
EMPTY = "0 empty"
"""The stamp of every empty object."""

_LONGEST_KEY = 1024
_HADOOP_MARKER = "_$folder$"


class RemoteStorage(Storage):
    whole_files = True
    _seen: dict[str, str] | None = None

    def __init__(self, url: str, root: str, filesystem: Any) -> None:
        """`root` is the filesystem's own path for the URL."""
        first, *rest = urls.links(urls.scrub(url))
        self.location = "::".join([first if first.endswith("://") else first.rstrip("/"), *rest])
        self._root = root
        self._filesystem = filesystem
        self._connection = Connection(url)
        # A library without an event loop, such as FTP's or tar's, has one stream for all its callers.
        self.parallel = PARALLEL if filesystem.async_impl else 1
        self._lock = contextlib.nullcontext() if filesystem.async_impl else threading.RLock()

    def parent(self) -> tuple[Self, str]:
        parent, (folder, name) = copy.copy(self), split(self._root)
        first, *rest = urls.links(self.location)
        scheme, _, path = first.partition("://")
        parent.location = "::".join([f"{scheme}://{split(path)[0]}", *rest])
        parent._root = folder or ("/" if self._root.startswith("/") else "")
        return parent, name

    def list(self, folder: str) -> Listing:
        whole = Listing([], [])
        try:
            for files, folders in self._pages(self._path(folder)):
                whole.files.extend(files)
                whole.folders.extend(folders)
        except FileNotFoundError:
            return Listing([], [])
        return self._tidy(folder, whole)

    def list_pages(self, folder: str) -> Iterator[Listing]:
        with contextlib.suppress(FileNotFoundError):
            yield from (self._tidy(folder, page) for page in self._pages(self._path(folder)))

    def _tidy(self, folder: str, listing: Listing) -> Listing:
        """Leave out keys that are no valid path, and the empty objects with which consoles and Hadoop mark folders."""
        inside = set(filter(_is_name, listing.folders))
        if len(inside) < len(set(listing.folders)):
            where = join(self.location, folder)
            log.warning("Leaving out keys in %s that have '//', '/./' or '/../' in them.", where, extra={"once": True})
        names = (name for name in listing.files if _is_name(name) and not name.endswith(_HADOOP_MARKER))
        kept = [name for name in names if name not in inside or self._has_content(join(folder, name))]
        return Listing(kept, [*inside])

    def _has_content(self, key: str) -> bool:
        found = self._request_or_none(self._file_info, key)
        return found is not None and found.size > 0

    def info(self, key: str) -> Info | None:
        return self._request_or_none(self._info, key)

    def exists(self, key: str) -> bool:
        return (self._request_or_none(self._file_info, key) if key else self.info("")) is not None

    def stamps(self, folder: str, names: Sequence[str]) -> Stamps:
        return self._stamp_each(lambda name: self._stamp(join(folder, name)), names)

    def _stamp(self, key: str) -> str:
        with contextlib.suppress(OSError):
            if found := self.info(key):
                return FOLDER if found.is_folder else found.stamp
        return ""

    def noting(self, seen: dict[str, str]) -> Self:
        view = copy.copy(self)
        view._seen = seen
        return view

    def _note(self, key: str, stamp: str) -> None:
        if self._seen is not None:
            self._seen[key] = stamp

    def open(self, key: str) -> BinaryIO:
        stamp, file = self._request(self._open, key)
        self._note(key, stamp)
        return io.BufferedReader(RemoteFile(file, self._send))

    def read(self, key: str) -> bytes | None:
        return self._request_or_none(self._read, key)

    def local(self, key: str, spare: Path) -> Path:
        name = split(key)[1] if key else self.parent()[1]
        if not _is_name(name):
            raise OSError(errno.EINVAL, "No local file can have this name", key)
        spare.mkdir(parents=True, exist_ok=True)
        target = spare / name
        # Asking first what the key is would cost every file a request. A folder reads as missing, or as empty.
        with contextlib.suppress(FileNotFoundError):
            self._download(key, target)
            if target.stat().st_size:
                return target
        if (found := self.info(key)) and found.is_folder:
            target.unlink(missing_ok=True)
            self._download_folder(key, target)
        if not target.exists():
            raise absent()
        return target

    def _download(self, key: str, target: Path) -> None:
        try:
            self._note(key, self._request(partial(self._copy, target=target), key))
        except BaseException:
            with contextlib.suppress(OSError):
                target.unlink()
            raise

    def _download_folder(self, key: str, target: Path) -> None:
        target.mkdir(exist_ok=True)
        files, folders = self.list(key)
        with ThreadPoolExecutor(self.parallel, "download") as threads:
            tuple(threads.map(lambda name: self._download(join(key, name), target / name), files))
        for name in folders:
            self._download_folder(join(key, name), target / name)

    def _send(self, request: Callable[[], T], on_retry: Callable[[], None] = lambda: None) -> T:
        with self._lock:
            return self._connection.call(request, on_retry)

    def _request(self, request: Callable[[str], T], key: str) -> T:
        return self._send(partial(request, self._path(key)))

    def _request_or_none(self, request: Callable[[str], T], key: str) -> T | None:
        try:
            return self._request(request, key)
        except FileNotFoundError:
            return None

    def _path(self, key: str) -> str:
        with contextlib.suppress(UnicodeEncodeError):
            if len(join(self._root.partition("/")[2], key).encode()) <= _LONGEST_KEY:
                return self._address(key)
        raise UsageError(
            f"{self.location} cannot hold the name {printable(key)}: keys are UTF-8, of {_LONGEST_KEY} bytes at most.\n"
            "Rename the input, or leave it out with --exclude."
        )

    def _address(self, key: str) -> str:
        """Return the filesystem's path for a key."""
        path = self._root + key if self._root == "/" or not key else join(self._root, key)
        # Some libraries read every path as a URL, and would quietly use the file named by what precedes a "#".
        if not self._filesystem._strip_protocol(path).endswith(key):
            raise OSError(errno.EINVAL, f"{type(self._filesystem).__name__} cannot address this name")
        return path

    def _pages(self, path: str) -> Iterator[Listing]:
        """Yield a folder's names as the store gives them. Each request is retried on its own."""
        listing = Listing([], [])
        for entry in self._send(lambda: self._filesystem.ls(path, detail=True)):
            if entry["name"].strip("/") == path.strip("/"):  # the folder's own marker, or the path is a file's
                continue
            is_folder = entry["type"] == "directory" or entry["name"].endswith("/")
            if entry["type"] == "link":
                is_folder = self._send(partial(self._filesystem.isdir, entry["name"]))
            (listing.folders if is_folder else listing.files).append(split(entry["name"].rstrip("/"))[1])
        yield listing

    # The requests below are tried once, and raise the library's own errors. `_send` retries and explains them.

    def _info(self, path: str) -> Info:
        found = self._filesystem.info(path)
        tag = found.get("ETag") or found.get("CRC")
        return described(found.get("size") or 0, time_of(found), tag, self._is_folder(found))

    def _is_folder(self, found: dict[str, Any]) -> bool:
        return bool(found["type"] == "directory")

    def _file_info(self, path: str) -> Info:
        if (found := self._info(path)).is_folder:
            raise FileNotFoundError(path)
        return found

    def _read(self, path: str) -> bytes:
        try:
            return cast(bytes, self._filesystem.cat_file(path))
        except KeyError:  # a name that a zip or tar file lacks, before fsspec 2026.9
            if isinstance(self._filesystem, AbstractArchiveFileSystem):
                raise FileNotFoundError(path) from None
            raise

    def _open(self, path: str) -> tuple[str, BinaryIO]:
        """Like `_copy`, it also returns the stamp of what it reads."""
        return self._info(path).stamp, cast(BinaryIO, self._filesystem.open(path, "rb", block_size=BLOCK))

    def _copy(self, path: str, target: Path) -> str:
        found = self._file_info(path)  # it raises for a folder
        self._filesystem.get_file(path, str(target))
        return found.stamp


def stamp_of(size: int, tag: object, modified: float = 0.0) -> str:
    """Some replies quote an ETag and others do not, and none comes with an empty object's bytes."""
    word = str(tag or "").removeprefix("W/").strip('"')
    return f"{size} {word or round(modified * 1e6) * 1000}" if size else EMPTY


def described(size: int, modified: float, tag: object, is_folder: bool = False) -> Info:
    return Info(size, modified, is_folder, changed=modified, stamp=stamp_of(size, tag, modified))


def _is_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name


def time_of(found: Mapping[str, Any]) -> float:
    """Return a file's time, for which each library has its own name and type."""
    for name in ("mtime", "LastModified", "last_modified", "created"):
        if isinstance(when := found.get(name), datetime):
            return when.timestamp()
        if isinstance(when, int | float):
            return when
    with contextlib.suppress(KeyError, ValueError):
        return parsedate_to_datetime(found["Last-Modified"]).timestamp()
    return 0.0
