"""The one interface to storage. A key is a path under the storage's root, with forward slashes; "" is the root."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

FOLDER = "/"
"""What a folder has in place of a stamp."""

Stamps = list[str]


class Listing(NamedTuple):
    """The names in one folder, in no order. Links are followed; a dangling one counts as a file."""

    files: list[str]
    folders: list[str]


class Info(NamedTuple):
    size: int
    modified: float
    """Seconds since 1970, on whichever clock the storage uses."""
    is_folder: bool = False
    identity: object = None
    """Equal for two keys that lead to the same folder. None where there are no links."""
    changed: float = 0.0
    """When it was last written or renamed. Unlike `modified`, no program can set it back."""
    stamp: str = ""
    """A remote file's. `Storage.stamps` gives them on every storage."""


class Storage(ABC):
    """A tree of files. Every method may be called from several threads, and fails with `OSError`.

    Behind a URL, a fault of the whole store (credentials, the bucket, the network) is a `ShardrunError` instead. It
    has been waited out already, and is never an item's fault.
    """

    location: str
    """The absolute path or URL of the root, without any password or token. It is for showing and recording."""

    parallel: int = 1
    """How many calls are worth having in flight at once."""

    whole_files: bool = False
    """Whether a file appears only once it is complete, so that none is ever read while it is being copied."""

    holds_empty_placeholders: bool = True
    """Whether `--placeholder empty` can work here."""

    access_advice: str = "OUT must be a folder that you can write to; to share one with a group, chmod -R g+rwX it."

    def verify(self, scratch_key: str) -> None:  # noqa: B027 (a filesystem needs no proof)
        """Raise `UsageError` unless a second create is really refused. The key is the caller's own, and unused."""

    def parent(self) -> tuple["Storage", str]:
        """Return the storage one folder up, with the same credentials, and the root's name in it."""
        raise NotImplementedError(f"{self.location} has no parent")

    @abstractmethod
    def list(self, folder: str) -> Listing:
        """List one folder; a missing one is empty. On a network the answer may be old: see `refresh`."""

    def list_pages(self, folder: str) -> Iterator[Listing]:
        """List one folder in pages. A bucket's marker for a folder may come as a file of the folder's name."""
        yield self.list(folder)

    def refresh(self, folder: str) -> None:  # noqa: B027 (most storage has nothing to do)
        """Make the next listing of this folder a current one."""

    @abstractmethod
    def info(self, key: str) -> Info | None:
        """Describe a file or folder, or return None if there is none."""

    def exists(self, key: str) -> bool:
        """Whether the key exists. Behind a URL no folder but the root is seen, since that takes another request."""
        return self.info(key) is not None

    @abstractmethod
    def stamps(self, folder: str, names: Sequence[str]) -> Stamps:
        """Give each file's stamp: its size, and after a space some words that move whenever it may have changed.

        A folder has `FOLDER`. What is missing, cannot be looked at, or is a pipe or a device has "". A stamp's last
        word may be a time in nanoseconds, which is 0 if nothing tells one version from another.
        """

    def _stamp_each(self, stamp: Callable[[str], str], names: Sequence[str], at_once: int = 0) -> Stamps:
        if (count := min(at_once or self.parallel, len(names))) < 2:
            return list(map(stamp, names))
        found = [""] * len(names)
        with ThreadPoolExecutor(count, "stamps") as threads:
            for first, share in enumerate(threads.map(lambda at: list(map(stamp, names[at::count])), range(count))):
                found[first::count] = share
        return found

    def noting(self, seen: dict[str, str]) -> Self:
        """Return a view whose `open` and `local` put into `seen` the stamp that comes with each remote key's bytes."""
        return self

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """Open a file afresh, for reading and seeking."""

    def read(self, key: str) -> bytes | None:
        """Return a file's current content, or None if there is no such file."""
        try:
            with self.open(key) as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    @abstractmethod
    def local(self, key: str, spare: Path) -> Path:
        """Return the key as a local path. Remote storage copies it into the folder `spare`, which it makes."""

    # Only storage that can be OUT has the methods below.

    def create(self, key: str, data: bytes) -> bool:
        """Make a file unless the name is taken. Of any number of callers, one gets True.

        A reader may find the file empty for a moment, or for ever if its maker dies.
        """
        raise NotImplementedError

    def create_marker(self, key: str, data: bytes) -> bool:
        """Like `create`, for one of many files that hold the same bytes and are never changed."""
        return self.create(key, data)

    def overwrite(self, key: str, data: bytes) -> None:
        """Write over a file's start, making it if need be. A reader may get a mix of old and new."""
        raise NotImplementedError

    def remove(self, key: str) -> None:
        """Remove a file, if it is there."""
        raise NotImplementedError

    def remove_tree(self, key: str) -> None:
        """Remove a file or a whole folder, if it is there."""
        raise NotImplementedError

    def move(self, key: str, to: str) -> bool:
        """Give a file or folder an unused name. Return False if it is not there. It is safe to call again."""
        raise NotImplementedError

    # A draft is a result on its way to being published. It has a key, but only its writer uses it.

    def draft_path(self, draft: str) -> Path:
        """Return the local path at which to write a draft, as a file or a folder. Its parent exists."""
        raise NotImplementedError

    def write_draft(self, draft: str, data: bytes) -> None:
        """Write a draft anew, and flush it."""
        raise NotImplementedError

    def start_draft(self, draft: str, data: bytes) -> bool:
        """Write a draft anew. Return True if the waiting is left to `flush_draft`, for several drafts to share."""
        self.write_draft(draft, data)
        return False

    def flush_draft(self, draft: str) -> None:
        """Flush what was written or started. A failure is final: a second try would report a false success."""
        raise NotImplementedError

    def discard_draft(self, draft: str) -> None:
        """Remove a draft, or a folder of drafts, if it is there."""
        raise NotImplementedError

    def publish(self, draft: str, key: str, replace: bool = False) -> bool:
        """Give a draft the name `key` in one step, and discard it. Return False if the name was taken."""
        raise NotImplementedError

    def remove_if_empty(self, key: str, draft: str) -> None:
        """Remove a zero-byte file, but not one that is filled at the same moment. `draft` is a name to work with."""
        raise NotImplementedError(f"{self.location} cannot hold in-place placeholders")


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder else name


def split(key: str) -> tuple[str, str]:
    """Return a key's folder and name."""
    folder, _, name = key.rpartition("/")
    return folder, name
