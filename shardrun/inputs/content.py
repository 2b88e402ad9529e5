"""What an input holds. A stamp says cheaply whether it must be read again, and a digest says what was read."""

import contextlib
import hashlib
import io
import json
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from xxhash import xxh3_128

from shardrun.inputs.tables.streams import BLOCK, borrowed
from shardrun.storage import FOLDER, Storage, join, split
from shardrun.storage.posix import PosixStorage

LARGEST_HASHED = 256 << 20
_DEEPEST = 8
_MIB = 1 << 20
_SECOND = 10**9
_DOUBT = "!"
"""It ends a stamp that might stay the same through a change, so that no later stamp is equal to it."""

_Files = dict[str, str]
"""A stamp or a digest for each file in a folder, by its relative name. A file by itself has the name ""."""

_folder = lru_cache(256)(PosixStorage)


class Content(NamedTuple):
    stamp: str
    """It is "" if the input is missing."""
    digest: str
    """It is "" if the input could not be read, or changed while it was read."""

    @property
    def is_in_doubt(self) -> bool:
        return self.stamp.endswith(_DOUBT)


def digest_of(data: bytes) -> str:
    """XXH3 tells contents apart as well as SHA-256 does, if no one forges them, and takes a thirtieth of the time."""
    return xxh3_128(data).hexdigest()


def size_of(stamp: str) -> int:
    return int(stamp.partition(" ")[0] or -1)


def stamps(storage: Storage, names: Sequence[str]) -> list[str]:
    """Give the stamp of each file or folder, or "". A bucket's folder is listed once a call, so ask for many."""
    found, places = [""] * len(names), defaultdict(list)
    for at, name in enumerate(names):
        places[name[: name.rfind("/") + 1]].append(at)
    for prefix, ats in places.items():
        holder, folder = (_folder(prefix), "") if _is_absolute(storage, prefix) else (storage, prefix[:-1])
        start = len(prefix)
        for at, stamp in zip(ats, holder.stamps(folder, [names[at][start:] or "." for at in ats]), strict=True):
            if stamp != FOLDER:
                found[at] = stamp
                continue
            with contextlib.suppress(OSError):
                found[at] = _stamp(_walk(*_locate(storage, names[at])))
    return found


def content_of(storage: Storage, name: str) -> Content:
    """Read and hash a file or folder. One that is too large is known by its name, size and time instead."""
    found = _read(storage, name)
    if storage.whole_files or (now := stamps(storage, [name])[0]) == found.stamp.removesuffix(_DOUBT):
        return found
    return Content(now and now + _DOUBT, "")


def is_same(recorded: Content, storage: Storage, name: str, stamp: str | None = None) -> Content | None:
    """Return the input's present content if it is the recorded one. A caller that has its present stamp may give it."""
    stamp = stamps(storage, [name])[0] if stamp is None else stamp
    if not recorded.digest or size_of(stamp) != size_of(recorded.stamp):
        return None
    if stamp == recorded.stamp or recorded.digest == _unread(storage, name, {"": stamp}):
        return Content(stamp, recorded.digest)
    found = _read(storage, name)  # If the stamp moves meanwhile, as for a new link, the next look reads it again.
    return found if found.digest == recorded.digest else None


def result_digest(storage: Storage, key: str) -> str:
    """Hash an output whatever its name and times. Return "" if it is missing."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        if (found := storage.info(key)) and found.is_folder:
            files = _walk(storage, key).items()
            return _one({each: _hash(storage, join(key, each), size_of(stamp)) for each, stamp in files})
        if found:
            return _hash(storage, key, found.size)
    return ""


def result_digest_at(path: Path) -> str:
    return result_digest(_folder("/"), str(path.absolute())[1:])


class ContentHash:
    """The SHA-256 of a file. What is read in order through `file` need not be read again."""

    def __init__(self, file: BinaryIO, on_close: Callable[[], None] = lambda: None) -> None:
        self.file = borrowed(file, self._take, on_close)
        self._hash: hashlib._Hash | xxh3_128 = hashlib.sha256()
        self._size = 0

    def of_first(self, size: int) -> str | None:
        """Return None if the file is shorter."""
        self.file.seek(self._size)
        while self._size < size and self.file.read(min(BLOCK, size - self._size)):
            pass
        return self._hash.hexdigest() if self._size == size else None

    def _take(self, offset: int, data: bytes) -> None:
        if offset <= self._size < offset + len(data):
            self._hash.update(memoryview(data)[self._size - offset :])
            self._size = offset + len(data)


class Reading:
    """One input while a handler uses it. On a filesystem it is hashed at once, and elsewhere as it is read."""

    def __init__(self, storage: Storage, name: str) -> None:
        self._storage, self._name = storage, name
        self._lock = threading.Lock()
        self._opened: list[_Opened] = []
        self._known = [] if storage.whole_files else [_read(storage, name)]

    def open(self) -> BinaryIO:
        seen: _Files = {}
        storage, key = _locate(self._storage, self._name)
        file = storage.noting(seen).open(key)
        if not seen:
            return file
        self._opened.append(opened := _Opened(file, _doubted({"": seen[key]}, time.time_ns())))
        return io.BufferedReader(cast(io.RawIOBase, opened.file))

    def local(self, spare: Path) -> Path:
        seen: _Files = {}
        (storage, key), began = _locate(self._storage, self._name), time.time_ns()
        path = storage.noting(seen).local(key, spare)
        if storage.whole_files:  # The copy is hashed before the handler can change or remove it.
            here, copy = _folder("/"), str(path.absolute())[1:]
            files = {each: seen[_inside(key, each)] for each in _look(here, copy)}
            digest = _hash_all(here, copy, files) or _unread(storage, self._name, files)
            self._known.append(Content(_doubted(files, began), digest))
        return path

    def content(self) -> Content:
        """Say what the handler was given."""
        with self._lock:
            return self._fetched() if self._storage.whole_files else self._checked()

    def close(self) -> None:
        """Close the remote files that the handler has left open."""
        for opened in self._opened:
            opened.file.close()

    def _checked(self) -> Content:
        before, now = self._known[0], stamps(self._storage, [self._name])[0]
        if now == before.stamp:
            return before
        # A new link or mode moves only a stamp's last word. So does `cp -p`, and only the bytes tell them apart.
        if now.rpartition(" ")[0] == before.stamp.rpartition(" ")[0]:
            found = _read(self._storage, self._name)
            if found.digest == before.digest:
                self._known[0] = found
                return found
        return Content(now and now + _DOUBT, "")

    def _fetched(self) -> Content:
        if not (self._known or self._opened):
            self._known.append(_read(self._storage, self._name, hashes=False))
        reads = self._known + [opened.content() for opened in self._opened]
        stamp = max(each.stamp for each in reads)  # If any of them is in doubt, this one is.
        if not stamp or any(each.stamp.removesuffix(_DOUBT) != stamp.removesuffix(_DOUBT) for each in reads):
            return Content(stamp, "")
        digest = next((each.digest for each in reversed(reads) if each.digest), "")
        return Content(stamp, digest or _unread(self._storage, self._name, {"": stamp.removesuffix(_DOUBT)}))


class _Opened(ContentHash):
    """A remote file in a handler's hands. If no more than a block is left unread, that is read too."""

    def __init__(self, source: BinaryIO, stamp: str) -> None:
        super().__init__(source, self._close)
        self._source, self._stamp, self._digest = source, stamp, ""
        self._hash, self._lock = xxh3_128(), threading.RLock()

    def content(self) -> Content:
        with self._lock:
            if not self._source.closed:
                at = self._source.tell()
                self._finish()
                self._source.seek(at)
        return Content(self._stamp, self._digest)

    def _close(self) -> None:
        with self._lock, contextlib.closing(self._source):
            self._finish()
            self.file = self._source  # The view refers back to this, and the cycle would keep a block in memory.

    def _finish(self) -> None:
        if not (self._digest or self._source.closed) and size_of(self._stamp) <= min(
            self._size + BLOCK, LARGEST_HASHED
        ):
            with contextlib.suppress(OSError):
                self.of_first(sys.maxsize)
                self._digest = self._hash.hexdigest()


def _is_absolute(storage: Storage, name: str) -> bool:
    return name.startswith("/") and not storage.whole_files and "\0" not in name


def _locate(storage: Storage, name: str) -> tuple[Storage, str]:
    return (_folder("/"), name[1:]) if _is_absolute(storage, name) else (storage, name)


def _inside(key: str, name: str) -> str:
    return join(key, name) if name else key


def _look(storage: Storage, key: str) -> _Files:
    folder, name = split(key)
    stamp = storage.stamps(folder, [name])[0]
    return _walk(storage, key) if stamp == FOLDER else {"": stamp}


def _walk(storage: Storage, folder: str, depth: int = 0) -> _Files:
    """Hidden files are left out, since programs make and remove lock files in the folders that they read."""
    files, folders = ([name for name in names if name[0] != "."] for names in storage.list(folder))
    found = {name: stamp for name, stamp in zip(files, storage.stamps(folder, files), strict=True) if " " in stamp}
    for name in folders if depth < _DEEPEST else ():
        found |= {f"{name}/{each}": stamp for each, stamp in _walk(storage, join(folder, name), depth + 1).items()}
    return found


def _one(files: _Files) -> str:
    return files[""] if "" in files else digest_of(json.dumps(files, sort_keys=True).encode())


def _stamp(files: _Files) -> str:
    return files[""] if "" in files else f"{sum(map(size_of, files.values()))} {_one(files)}"


def _doubted(files: _Files, began: int) -> str:
    """As in git, a time in whole seconds says nothing about a file that was read within two seconds of it."""
    times = (int(last) for stamp in files.values() if (last := stamp.rpartition(" ")[2]).isdecimal())
    return _stamp(files) + _DOUBT * any(not at or (at % _SECOND == 0 and at > began - 2 * _SECOND) for at in times)


def _unread(storage: Storage, name: str, files: _Files) -> str:
    """Make a digest without the bytes. On a filesystem it takes only the size and time, which a move keeps."""
    words = None if storage.whole_files else 2
    return _one({each or f"/{name}": " ".join(stamp.split(" ")[:words]) for each, stamp in files.items()})


def _read(storage: Storage, name: str, hashes: bool = True) -> Content:
    """On a filesystem, the caller must check afterwards that the stamp has not moved."""
    seen: _Files = {}
    (storage, key), began, files, digest = _locate(storage, name), time.time_ns(), {"": ""}, ""
    with contextlib.suppress(OSError):
        if (files := _look(storage, key)) != {"": ""}:
            digest = (hashes and _hash_all(storage.noting(seen), key, files)) or _unread(storage, name, files)
    if seen:
        files = {each: seen.get(_inside(key, each), stamp) for each, stamp in files.items()}
    return Content(_doubted(files, began), digest)


def _hash_all(storage: Storage, key: str, files: _Files) -> str:
    """Return "" if there is too much to read."""
    if sum(map(size_of, files.values())) > LARGEST_HASHED:
        return ""
    return _one({each: _hash(storage, _inside(key, each), size_of(stamp)) for each, stamp in files.items()})


def _hash(storage: Storage, key: str, size: int) -> str:
    """The size is a hint, with which a small file takes one read and an empty one, or a pipe, is not opened."""
    hashed, asked = xxh3_128(), min(size + 2**16, _MIB)
    if size:
        with cast(io.BufferedReader, storage.open(key)) as file:
            while block := file.read1(asked):
                hashed.update(block)
                if (size := size - len(block)) == 0 and len(block) < asked:
                    break
    return hashed.hexdigest()
