"""What S3, GCS and Azure have in common. Writing relies on a conditional put, which fails if the key exists."""

import contextlib
import mimetypes
import os
import stat
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import aiohttp.client

from shardrun.errors import UsageError
from shardrun.storage.base import FOLDER, Info, Listing, Stamps, join
from shardrun.storage.posix import PosixStorage
from shardrun.storage.remote import ranged
from shardrun.storage.remote.connection import Send
from shardrun.storage.remote.storage import EMPTY

T = TypeVar("T")
Content = TypeVar("Content", bytes, Path)
Page = tuple[dict[str, str], list[str], str | None]
"""The objects' stamps by their names, the prefixes, and the next page's token."""

CONNECT_TIMEOUT = 3
READ_TIMEOUT = 30
_MAX_PARTS = 10_000
_FEW = 3
"""No listing is begun for so few stamps."""

# When a connection drops, aiohttp sends these again and tells no one. By default PUT is among them, and a conditional
# one whose reply was lost would be refused because of its own object. There is no option for it.
vars(aiohttp.client)["IDEMPOTENT_METHODS"] = vars(aiohttp.client).get("IDEMPOTENT_METHODS", set()) - {"PUT"}


class BucketStorage(ranged.RangedStorage):
    """A path is the bucket's name, a slash and the key. No library retries a request, or reads a path as a glob."""

    holds_empty_placeholders = False
    access_advice = "The credentials must allow listing, reading, writing and deleting under it."

    @abstractmethod
    def _info(self, path: str) -> Info:
        """Describe the object of exactly this name."""

    @abstractmethod
    def _page(self, bucket: str, prefix: str, token: str | None, most: int | None) -> Page:
        """Return one page of a listing, with whole keys and prefixes."""

    @abstractmethod
    def _put_whole(self, path: str, data: bytes, exclusive: bool) -> None: ...

    @abstractmethod
    def _put_in_parts(self, path: str, content: Path, exclusive: bool, send: Send) -> None: ...

    @abstractmethod
    def _delete(self, path: str) -> None: ...

    def _address(self, key: str) -> str:
        return join(self._root, key) if key else self._root

    def _split(self, path: str) -> tuple[str, str]:
        bucket, _, key = path.partition("/")
        return bucket, key

    def info(self, key: str) -> Info | None:
        if not key:
            return self._root_info()
        found = super().info(key)
        if found is None:
            return self._folder_info(key)
        if not found.size and not found.is_folder:  # an empty object may be only a folder's marker
            with contextlib.suppress(PermissionError):
                return self._folder_info(key) or found
        return found

    def _root_info(self) -> Info | None:
        if not self._split(self._root)[1]:
            return self._folder_info("")
        # A policy may grant the prefix and not the bare name, or one object and no listing.
        with contextlib.suppress(PermissionError):
            if found := self._folder_info(""):
                return found
        return super().info("")

    def _folder_info(self, key: str) -> Info | None:
        """A folder exists if any key begins with its name, or if it is the whole bucket."""
        path = self._path(key)
        with contextlib.suppress(FileNotFoundError):
            if any(files or folders for files, folders in self._pages(path, most=1)) or not self._split(path)[1]:
                return Info(0, 0.0, is_folder=True)
        return None

    def _pages(self, path: str, most: int | None = None) -> Iterator[Listing]:
        return (Listing([*files], folders) for files, folders, _ in self._stamped_pages(path, most))

    def _stamped_pages(self, path: str, most: int | None = None) -> Iterator[Page]:
        """A page may be empty and still not be the last."""
        (bucket, key), token = self._split(path), None
        prefix = f"{key}/" if key else ""
        while True:
            keys, prefixes, token = self._send(partial(self._page, bucket, prefix, token, most))
            files = {each[len(prefix) :]: stamp for each, stamp in keys.items()}
            yield files, [each[len(prefix) : -1] for each in prefixes], token
            if not token:
                return

    def stamps(self, folder: str, names: Sequence[str]) -> Stamps:
        """List until as many pages have been of no use as there are names left, and ask for those one by one."""
        found: dict[str, str] = {}
        left, useless = set(names), 0
        with contextlib.suppress(OSError):  # A policy may grant the objects and no listing.
            pages = self._stamped_pages(self._path(folder)) if len(left) > _FEW else ()
            for files, folders, more in pages:
                found |= (new := {name: stamp for name, stamp in files.items() if name in left})
                left -= {name for name, stamp in new.items() if stamp != EMPTY}  # That may be a folder's marker.
                found |= dict.fromkeys(left.intersection(folders), FOLDER)
                left.difference_update(folders if more else names)
                if len(left) <= (useless := useless + (not new)):
                    break
        found |= zip(left, super().stamps(folder, [*left]), strict=True)
        return [found.get(name, "") for name in names]

    def _put(self, path: str, content: bytes | Path, exclusive: bool, send: Send) -> None:
        if isinstance(content, Path) and content.stat().st_size > ranged.PART:
            self._put_in_parts(path, content, exclusive, send)
        else:
            data = content.read_bytes() if isinstance(content, Path) else content
            send(lambda: self._put_whole(path, data, exclusive))

    def create(self, key: str, data: bytes) -> bool:
        return self._put_new(key, data, self._put)

    def overwrite(self, key: str, data: bytes) -> None:
        self._put(self._path(key), data, False, self._send)

    def remove(self, key: str) -> None:
        self._request_or_none(self._delete, key)

    def remove_tree(self, key: str) -> None:
        files, folders = self.list(key)
        for name in folders:
            self.remove_tree(join(key, name))
        with ThreadPoolExecutor(self.parallel, "remove") as threads:
            tuple(threads.map(self.remove, [join(key, name) for name in files]))
        if key:
            self.remove(key)

    def move(self, key: str, to: str) -> bool:
        if (found := self.info(key)) is None:
            return self.info(to) is not None
        if found.is_folder:
            for name in {name for names in self.list(key) for name in names}:
                self.move(join(key, name), join(to, name))
            self.remove(key)
            return True
        with tempfile.TemporaryDirectory() as spare:
            self._download(key, copy := Path(spare, "copy"))
            # If an earlier try has left other bytes there, whatever has the old name now is new.
            if self._put_new(to, copy, self._put) or self._content_equals(to, copy.stat().st_size, copy):
                self.remove(key)
        return True

    @cached_property
    def _drafts(self) -> PosixStorage:
        """Results wait for their upload in a private folder in TMPDIR, which all of one user's runs share."""
        path = os.path.join(tempfile.gettempdir(), f"shardrun-drafts-{os.getuid()}")
        os.makedirs(path, 0o700, exist_ok=True)
        found = os.lstat(path)
        # Anyone can guess the name, and whoever could write there could choose what is published.
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
            raise UsageError(f"{path} is not a folder of yours alone.\nRemove it, or point TMPDIR somewhere else.")
        return PosixStorage(path, fsync=False)  # the store makes a result durable, not this disk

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
            self._put(self._path(key), file, False, self._send)
        elif not file.exists() and self.exists(key):
            first = False
        else:
            first = self._put_new(key, file, self._put)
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
            second = self.draft_path(scratch_key)
            # A large result is a multipart upload, and a server may check the condition on only one kind of put.
            replaced = self.create(scratch_key, b"second") or self._put_new(scratch_key, second, self._put_in_parts)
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
