"""Storage on a filesystem, local or shared. It relies on `O_EXCL`, `link` and `rename`, and on no lock."""

import contextlib
import errno
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, TypeVar

from shardrun.storage import mounts
from shardrun.storage.base import FOLDER, Info, Listing, Stamps, Storage, join
from shardrun.storage.marker_links import MarkerLinks

T = TypeVar("T")

_ABSENT = {errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG}
_UNSUPPORTED = {errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL}
_EXCLUSIVE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_NUDGE = ".shardrun-refresh"
_PAGE_LENGTH = 1000
STAMPS_AT_ONCE = 32
"""On a network. One runner looks at every input while all the others wait, so it may keep the server busy."""


class PosixStorage(Storage):
    def __init__(self, root: str, fsync: bool = True) -> None:
        self.location = root
        self.filesystem = mounts.filesystem_of(root)
        self.parallel = 1 if mounts.is_local(self.filesystem) else 16
        self._root = os.path.join(root, "")
        self._fsync = fsync
        self._links = MarkerLinks() if mounts.is_local(self.filesystem) and MarkerLinks.possible else None

    def parent(self) -> tuple[Storage, str]:
        folder, name = os.path.split(self.location)
        return PosixStorage(folder, self._fsync), name

    def list(self, folder: str) -> Listing:
        with self._scandir(folder) as entries:
            return _listing_of(entries)

    def list_pages(self, folder: str) -> Iterator[Listing]:
        with self._scandir(folder) as entries:
            while page := list(islice(entries, _PAGE_LENGTH)):
                yield _listing_of(page)

    def _scandir(self, folder: str) -> contextlib.AbstractContextManager[Iterable[os.DirEntry[str]]]:
        try:
            return os.scandir(self._root + folder)
        except (FileNotFoundError, NotADirectoryError):
            return contextlib.nullcontext(())

    def refresh(self, folder: str) -> None:
        # An NFS client keeps a listing until it sees the folder's time move. A change of its own makes it look.
        if self.filesystem.startswith("nfs"):
            path = os.path.join(self._root + folder, _NUDGE)
            with contextlib.suppress(OSError):
                os.close(os.open(path, _EXCLUSIVE, 0o666))
            with contextlib.suppress(OSError):
                os.unlink(path)

    def info(self, key: str) -> Info | None:
        try:
            found = os.stat(self._root + key)
        except OSError as error:
            if error.errno in _ABSENT:
                return None
            raise
        identity = found.st_dev, found.st_ino
        return Info(found.st_size, found.st_mtime, stat.S_ISDIR(found.st_mode), identity, found.st_ctime)

    def stamps(self, folder: str, names: Sequence[str]) -> Stamps:
        fd = None

        def stamp(name: str) -> str:
            try:
                found = os.stat(name, dir_fd=fd)
            except (OSError, ValueError):
                return ""
            if stat.S_ISREG(found.st_mode):  # The device is left out, since each machine has its own number for it.
                return f"{found.st_size} {found.st_mtime_ns} {found.st_ino} {found.st_ctime_ns}"
            return FOLDER if stat.S_ISDIR(found.st_mode) else ""

        if len(names) > 1:
            with contextlib.suppress(OSError, ValueError):
                fd = os.open(self._root + folder, os.O_RDONLY | os.O_DIRECTORY)
        if fd is None:
            return [stamp(self._root + join(folder, name)) for name in names]
        try:
            return self._stamp_each(stamp, names, STAMPS_AT_ONCE if self.parallel > 1 else 1)
        finally:
            os.close(fd)

    def open(self, key: str) -> BinaryIO:
        return open(self._root + key, "rb", io.DEFAULT_BUFFER_SIZE)  # told no size, Python asks if it is a terminal

    def local(self, key: str, spare: Path) -> Path:
        return Path(self._root + key)

    def create(self, key: str, data: bytes) -> bool:
        return self._create(key, data, None)

    def create_marker(self, key: str, data: bytes) -> bool:
        return self._create(key, data, self._links)

    def _create(self, key: str, data: bytes, links: MarkerLinks | None) -> bool:
        path = self._root + key
        try:
            if links and links.link(path, data):
                return True
            fd = self._open(path, _EXCLUSIVE)
        except FileExistsError:
            return False
        try:
            _write_and_close(fd, data, partial(links.link_to, data=data) if links else None)
        except OSError:
            self.remove(key)  # an empty placeholder would block the item for a whole timeout
            raise
        return True

    def overwrite(self, key: str, data: bytes) -> None:
        # No O_TRUNC, which shows readers an empty file, and no rename, which gives NFS readers ESTALE.
        _write_and_close(self._open(self._root + key, os.O_WRONLY | os.O_CREAT), data)

    def remove(self, key: str) -> None:
        try:
            os.unlink(self._root + key)
        except OSError as error:
            if error.errno not in _ABSENT:
                raise

    def remove_tree(self, key: str) -> None:
        path = self._root + key
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path, ignore_errors=True)  # others may be clearing the same folder
            if os.path.lexists(path):
                _make_writable(path)
                with contextlib.suppress(FileNotFoundError):
                    shutil.rmtree(path)
        else:
            self.remove(key)

    def move(self, key: str, to: str) -> bool:
        source, target = self._root + key, self._root + to
        if os.path.lexists(target):  # An earlier try has worked, and whatever has the old name now is new.
            return True
        try:
            os.lstat(source)  # No folder is made for a file that is not there.
            self._in_its_folder(target, _rename, source, target)
        except OSError as error:
            if error.errno not in _ABSENT or os.path.lexists(source):
                raise
            return os.path.lexists(target)
        return True

    def draft_path(self, draft: str) -> Path:
        path = self._root + draft
        if not os.path.isdir(folder := os.path.dirname(path)):
            self._make_folder(folder)
        return Path(path)

    def write_draft(self, draft: str, data: bytes) -> None:
        _write_and_close(self._new_draft(draft), data, _fsync if self._fsync else None)

    def start_draft(self, draft: str, data: bytes) -> bool:
        # On a network, closing a file waits for its data anyway, and opening it again costs round trips.
        if not (self._fsync and mounts.is_local(self.filesystem)):
            return super().start_draft(draft, data)
        _write_and_close(self._new_draft(draft), data, _start_writing_out)
        return True

    def _new_draft(self, draft: str) -> int:
        try:
            return self._open(self._root + draft, _EXCLUSIVE)
        except FileExistsError:
            # Never truncate it: it may already be linked under an output's name.
            self.remove_tree(draft)
            return self._open(self._root + draft, _EXCLUSIVE)

    def flush_draft(self, draft: str) -> None:
        if self._fsync or self._group is not None:
            self._flush(self._root + draft)

    def _flush(self, path: str) -> None:
        kind = os.lstat(path).st_mode
        if stat.S_ISDIR(kind):
            for name in os.listdir(path):
                with contextlib.suppress(FileNotFoundError):  # a program's temporary file; the rest must be flushed
                    self._flush(f"{path}/{name}")
        elif not stat.S_ISREG(kind):
            return
        fd = os.open(path, os.O_RDONLY)
        try:
            self._share(fd)
            if self._fsync:
                _fsync(fd)
        finally:
            os.close(fd)

    def discard_draft(self, draft: str) -> None:
        self.remove_tree(draft)

    def publish(self, draft: str, key: str, replace: bool = False) -> bool:
        source, target = self._root + draft, self._root + key
        try:
            self._in_its_folder(target, os.rename if replace else self._name, source, target)
        except OSError as error:
            # The name is taken, or someone has cleared the draft because it is.
            taken = (errno.EEXIST, errno.ENOTEMPTY, errno.EISDIR, errno.ENOTDIR, errno.ENOENT, errno.ESTALE)
            if error.errno != errno.EEXIST:
                self.refresh(os.path.dirname(key))  # NFS remembers, from the claim, that the name was free
                if not (error.errno in taken and os.path.lexists(target)):
                    raise
            self.discard_draft(draft)
            return False
        self.remove(draft)
        return True

    def remove_if_empty(self, key: str, draft: str) -> None:
        found = self.info(key)
        if found is None or found.size or found.is_folder:
            return
        # A result may replace it between that look and an unlink. Moved aside, it can be looked at in peace.
        aside = self.draft_path(draft)
        with contextlib.suppress(FileNotFoundError):
            os.rename(self._root + key, aside)
            if aside.is_dir() or aside.stat().st_size:
                self.publish(draft, key, replace=True)
            self.remove(draft)

    def _name(self, source: str, target: str) -> None:
        """Give `source` the name `target`, or raise FileExistsError."""
        try:
            return os.link(source, target)
        except OSError as error:
            # Not remembered: a folder, or a file that a container wrote as another user, gets the same refusal.
            if error.errno not in _UNSUPPORTED:
                raise
        # Renaming never replaces a folder that has content. For a file, one whole result may replace another here.
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
        return _rename(source, target)

    def _open(self, path: str, flags: int) -> int:
        fd = self._in_its_folder(path, os.open, path, flags, 0o666)
        self._share(fd)
        return fd

    def _in_its_folder(self, path: str, call: Callable[..., T], *arguments: object) -> T:
        try:
            return call(*arguments)
        except FileNotFoundError:
            self._make_folder(os.path.dirname(path))
            return call(*arguments)

    def _make_folder(self, path: str) -> None:
        try:
            self._in_its_folder(path, os.mkdir, path)
        except FileExistsError:
            return
        if path.startswith(self._root):
            self._share(path)

    @cached_property
    def _group(self) -> int | None:
        """The group that may write the root, if one may."""
        root = os.stat(self.location)
        return root.st_gid if root.st_mode & stat.S_IWGRP else None

    def _share(self, file: int | str) -> None:
        """Give the root's group the owner's rights on a new file or folder, whatever the umask."""
        try:
            if self._group is None:
                return
            found = os.stat(file)
            if found.st_nlink > 1 and not stat.S_ISDIR(found.st_mode):  # it has another name, perhaps an input's
                return
            mode = stat.S_IMODE(found.st_mode)
            if found.st_gid != self._group:
                os.chown(file, -1, self._group)
            if (wanted := mode | (mode & stat.S_IRWXU) >> 3) != mode:
                os.chmod(file, wanted)
        except OSError:  # not a member of the group, or a filesystem without modes
            pass


def _rename(source: str, target: str) -> None:
    if stat.S_ISDIR(mode := os.lstat(source).st_mode) and not mode & stat.S_IWUSR:
        os.chmod(source, stat.S_IMODE(mode) | stat.S_IWUSR)  # a read-only folder cannot be moved
    os.rename(source, target)


def _make_writable(folder: str) -> None:
    """A copy of a read-only folder is read-only too, and cannot be emptied as it is."""
    with contextlib.suppress(OSError):
        os.chmod(folder, stat.S_IMODE(os.stat(folder).st_mode) | stat.S_IRWXU)
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                _make_writable(entry.path)


def _write_and_close(fd: int, data: bytes, then: Callable[[int], None] | None = None) -> None:
    try:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(fd, rest) :]
        if then:
            then(fd)
    finally:
        os.close(fd)  # NFS reports a full disk here


def _start_writing_out(fd: int) -> None:
    """On Linux this advice sends a file's new pages to the disk, and does not wait for them."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def _fsync(fd: int) -> None:
    try:
        os.fsync(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def _listing_of(entries: Iterable[os.DirEntry[str]]) -> Listing:
    listing = Listing([], [])
    for entry in entries:
        if entry.is_file(follow_symlinks=False):
            listing.files.append(entry.name)
        elif os.path.isdir(entry):
            listing.folders.append(entry.name)
        elif entry.is_symlink() and (os.path.isfile(entry) or not os.path.exists(entry)):
            listing.files.append(entry.name)
    return listing
