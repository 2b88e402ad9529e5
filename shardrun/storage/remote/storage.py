"""Storage behind a URL. Writing relies on one thing: a conditional put, which fails if the key exists."""

import contextlib
import errno
import io
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from shardrun.errors import UsageError, printable
from shardrun.storage import urls
from shardrun.storage.base import Info, Listing, Storage, join, split
from shardrun.storage.posix import PosixStorage
from shardrun.storage.remote.client import Client, Send
from shardrun.storage.remote.connection import Connection
from shardrun.storage.remote.drafts import local_drafts
from shardrun.storage.remote.error_kinds import absent
from shardrun.storage.remote.file import RemoteFile
from shardrun.util.logs import log

T = TypeVar("T")
Content = TypeVar("Content", bytes, Path)

PARALLEL = 32
_LONGEST_KEY = 1024
_HADOOP_MARKER = "_$folder$"


class RemoteStorage(Storage):
    whole_files = True
    holds_empty_placeholders = False
    access_advice = "The credentials must allow listing, reading, writing and deleting under it."

    def __init__(self, location: str, root: str, client: Client, connection: Connection) -> None:
        """`location` has no secret in it. `root` is what the client calls the same place."""
        self.location = location
        self._root = root
        self._client = client
        self._connection = connection
        # A library without an event loop, such as FTP's or tar's, has one stream for all its callers.
        concurrent = client.filesystem.async_impl
        self.parallel = PARALLEL if concurrent else 1
        self._lock = contextlib.nullcontext() if concurrent else threading.RLock()

    def parent(self) -> tuple[Storage, str]:
        root, name = self._client.parent(self._root)
        first, *rest = urls.links(self.location)
        scheme, _, path = first.partition("://")
        location = "::".join([f"{scheme}://{split(path)[0]}", *rest])
        return RemoteStorage(location, root, self._client, self._connection), name

    def list(self, folder: str) -> Listing:
        try:
            return self._tidy(folder, self._client.list(self._path(folder), self._send))
        except FileNotFoundError:
            return Listing([], [])

    def list_pages(self, folder: str) -> Iterator[Listing]:
        with contextlib.suppress(FileNotFoundError):
            yield from (self._tidy(folder, page) for page in self._client.list_pages(self._path(folder), self._send))

    def _tidy(self, folder: str, listing: Listing) -> Listing:
        files, folders = listing
        # Web consoles and Hadoop mark a folder with an empty object, and not every key is a valid path.
        inside = set(filter(_is_name, folders))
        if len(inside) < len(set(folders)):
            where = join(self.location, folder)
            log.warning("Leaving out keys in %s that have '//', '/./' or '/../' in them.", where, extra={"once": True})
        names = (name for name in files if _is_name(name) and not name.endswith(_HADOOP_MARKER))
        kept = [name for name in names if name not in inside or self._has_content(join(folder, name))]
        return Listing(kept, [*inside])

    def _has_content(self, key: str) -> bool:
        found = self._request_or_none(self._client.file_info, key)
        return found is not None and found.size > 0

    def info(self, key: str) -> Info | None:
        return self._request_or_none(self._client.info if key else self._client.root_info, key)

    def exists(self, key: str) -> bool:
        return self._request_or_none(self._client.file_info if key else self._client.root_info, key) is not None

    def open(self, key: str) -> BinaryIO:
        return io.BufferedReader(RemoteFile(self._request(self._client.open, key), self._send))

    def read(self, key: str) -> bytes | None:
        return self._request_or_none(self._client.read, key)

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
            self._request(lambda path: self._client.download(path, target), key)
        except BaseException:
            with contextlib.suppress(OSError):
                target.unlink()
            raise

    def _download_folder(self, key: str, target: Path) -> None:
        waiting = [(key, target)]
        with ThreadPoolExecutor(self.parallel, "download") as threads:
            while waiting:
                key, target = waiting.pop()
                target.mkdir(exist_ok=True)
                files, folders = self.list(key)
                waiting += [(join(key, name), target / name) for name in folders]
                tuple(threads.map(self._download, [join(key, n) for n in files], [target / n for n in files]))

    def create(self, key: str, data: bytes) -> bool:
        return self._put_new(key, data, self._client.put)

    def overwrite(self, key: str, data: bytes) -> None:
        self._client.put(self._path(key), data, False, self._send)

    def remove(self, key: str) -> None:
        self._request_or_none(self._client.remove, key)

    def remove_tree(self, key: str) -> None:
        files, folders = self.list(key)
        for name in folders:
            self.remove_tree(join(key, name))
        with ThreadPoolExecutor(self.parallel, "remove") as threads:
            tuple(threads.map(self.remove, [join(key, name) for name in files]))
        if key:
            self.remove(key)

    @cached_property
    def _drafts(self) -> PosixStorage:
        return local_drafts()

    def draft_path(self, draft: str) -> Path:
        return self._drafts.draft_path(draft)

    def write_draft(self, draft: str, data: bytes) -> None:
        try:
            self._drafts.write_draft(draft, data)
        except OSError as error:
            raise OSError(error.errno, f"{error.strerror} in {self._drafts.location}, where results wait") from None

    def flush_draft(self, draft: str) -> None:
        self._file_of(draft)

    def discard_draft(self, draft: str) -> None:
        self._drafts.discard_draft(draft)

    def publish(self, draft: str, key: str, replace: bool = False) -> bool:
        file, first = self._file_of(draft), True
        if replace:
            self._client.put(self._path(key), file, False, self._send)
        elif not file.exists() and self.exists(key):
            first = False
        else:
            first = self._put_new(key, file, self._client.put)
        self.discard_draft(draft)
        return first

    def _file_of(self, draft: str) -> Path:
        path = Path(self._drafts.location, draft)
        if path.is_dir():
            self.discard_draft(draft)
            raise UsageError(
                f"A result is a folder, and {self.location} cannot show a folder's files all at once.\n"
                "Write one file for each item, such as a .zip or a .tar, or use an OUT on a filesystem."
            )
        return path

    def verify(self, scratch_key: str) -> None:
        try:
            self.create(scratch_key, b"first")
            self.write_draft(scratch_key, b"second")
            second, multipart = self.draft_path(scratch_key), self._client.put_in_parts
            # A large result is a multipart upload, and a server may check the condition on only one kind of put.
            replaced = self.create(scratch_key, b"second") or self._put_new(scratch_key, second, multipart)
            kept = not replaced and self.read(scratch_key) == b"first"
        finally:
            self.discard_draft(scratch_key)
        self.remove(scratch_key)
        if not kept:
            raise UsageError(
                f"{self.location} let a second writer replace a file: it ignores conditional writes.\n"
                "Runners could not share work or keep results safe there. Use another store, or a filesystem."
            )

    def _put_new(self, key: str, content: Content, put: Callable[[str, Content, bool, Send], None]) -> bool:
        retried = threading.Event()
        try:
            put(self._path(key), content, True, partial(self._send, on_retry=retried.set))
        except (FileExistsError, FileNotFoundError) as error:
            # After a lost reply, the retry is refused because of the first try's object, or its upload has ended.
            if retried.is_set() and (found := self.info(key)):
                return self._content_equals(key, found.size, content)
            if isinstance(error, FileNotFoundError):
                raise
            return False
        return True

    def _content_equals(self, key: str, size: int, content: bytes | Path) -> bool:
        if not isinstance(content, Path):
            return self.read(key) == content
        if size != content.stat().st_size:
            return False
        with self.open(key) as theirs, content.open("rb") as ours:
            return all(theirs.read(len(block)) == block for block in iter(lambda: ours.read(2**22), b""))

    def _send(self, request: Callable[[], T], on_retry: Callable[[], None] = lambda: None) -> T:
        with self._lock:
            return self._connection.call(request, on_retry)

    def _request(self, request: Callable[[str], T], key: str) -> T:
        path = self._path(key)
        return self._send(lambda: request(path))

    def _request_or_none(self, request: Callable[[str], T], key: str) -> T | None:
        try:
            return self._request(request, key)
        except FileNotFoundError:
            return None

    def _path(self, key: str) -> str:
        try:
            if len(join(self._root.partition("/")[2], key).encode()) <= _LONGEST_KEY:
                return self._client.path(self._root, key)
        except UnicodeEncodeError:
            pass
        raise UsageError(
            f"{self.location} cannot hold the name {printable(key)}: keys are UTF-8, of {_LONGEST_KEY} bytes at most.\n"
            "Rename the input, or leave it out with --exclude."
        )


def _is_name(name: str) -> bool:
    return name not in ("", ".", "..") and "/" not in name and "\0" not in name
