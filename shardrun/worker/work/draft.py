"""A result on its way to a file or folder of its own: written under a temporary name, checked and flushed."""

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from shardrun.errors import ItemError
from shardrun.formats.encode import encode
from shardrun.inputs.globs import Globs
from shardrun.job.content.aside import digest_of_result
from shardrun.job.protocol import layout
from shardrun.job.protocol.claims import Claim
from shardrun.job.protocol.cut_marks import publish_marked
from shardrun.storage import FAULTS
from shardrun.worker.work.base import Context


class Draft:
    __slots__ = ("_context", "_encoded", "_extension", "_key", "_needs_flush", "_output", "_path", "size")

    def __init__(self, context: Context, output: str, extension: str) -> None:
        """`output` is what was claimed. Only a draft that the user's code writes gets the `extension`."""
        self.size = 0
        self._context, self._output, self._extension = context, output, extension
        self._key: str | None = None
        self._path: Path | None = None
        self._encoded: bytes | None = None
        self._needs_flush = False

    @property
    def key(self) -> str:
        self._key = self._key or layout.draft(self._context.config.runner, self._output)
        return self._key

    @property
    def is_written(self) -> bool:
        """Whether the user's code has written it."""
        return self._path is not None and os.path.lexists(self._path)

    def path(self) -> Path:
        """Return the path for the user's code to write at."""
        if self._path is None:
            self._key = self._key or layout.draft(self._context.config.runner, self._output, self._extension)
            self._path = self._context.storage.retry(self._context.storage.raw.draft_path, self._key)
        return self._path

    def fill(self, result: Any, item: Any) -> float:
        """Write a result unless the handler has done so, and return the seconds that went into encoding it."""
        context, started, written = self._context, time.monotonic(), self.is_written
        if written and (result is None or (isinstance(result, Path) and result == self._path)):
            self._check_written("save()")
        elif context.traits.has_own_save:
            self.write_with(partial(context.handler.save, result, item), "save()")
        elif written:
            raise ItemError("The handler wrote to item.out and also returned a result. Return None for such an item.")
        else:
            self._encoded = encode(result, context.handler.suffix)
            self.size, seconds = len(self._encoded), time.monotonic() - started
            self._check_expected(None)
            self._needs_flush = context.storage.retry(context.storage.raw.start_draft, self.key, self._encoded)
            return seconds
        return time.monotonic() - started

    def write_with(self, write: Callable[[Path], object], writer: str) -> None:
        """Have the user's code, which messages call `writer`, write it. A fault of OUT is waited out."""

        def attempt() -> Exception | None:
            try:
                write(self.path())
            except Exception as error:
                if fault := self.storage_fault(error):
                    self.discard()
                    raise fault from None
                return error
            return None

        if (error := self._context.storage.retry(attempt)) is not None:
            raise error
        self._check_written(writer)

    def flush(self) -> None:
        storage = self._context.storage
        if self._key is None or not self._needs_flush:
            return
        try:
            storage.raw.flush_draft(self._key)
        except OSError as error:
            if self._encoded is not None:
                storage.retry(storage.raw.write_draft, self._key, self._encoded)
            elif error.errno != errno.ENOENT:  # cleared because the output is there, as publishing will find
                raise storage.explain(error) from None

    def digest(self) -> str:
        with contextlib.suppress(OSError):  # publishing will find what has become of the draft
            return digest_of_result(self._encoded, self.path)
        return ""

    def publish(self, claim: Claim, cut_off: list[str] | None) -> bool:
        """Make it the output, marked as by `publish_marked`. Return False if another runner's result was first."""
        context = self._context
        publish = partial(context.outputs.publish, self.key, claim.output, claim.number)
        is_first = publish_marked(context.storage, context.config.runner, claim.output, cut_off, publish)
        self.discard(is_published=True)
        return is_first

    def read(self) -> bytes | None:
        """Return None for a folder."""
        if self._encoded is not None:
            return self._encoded
        return None if self.path().is_dir() else self.path().read_bytes()

    def storage_fault(self, error: BaseException) -> OSError | None:
        """Return the error of OUT's behind a handler's exception, if any. Its words are no evidence: ask the disk."""
        if self._path is None:  # the handler was given nowhere to write
            return None
        drafts = str(self._path.parent)
        if (
            isinstance(error, OSError)
            and error.errno in FAULTS
            and str(error.filename2 or error.filename).startswith(drafts)
        ):
            return error
        raw, probe = self._context.storage.raw, layout.draft(self._context.config.runner, self._output)
        try:
            raw.write_draft(probe, os.urandom(65536))  # while the half-written result still takes its room
        except OSError as fault:
            return fault
        finally:
            with contextlib.suppress(OSError):
                raw.discard_draft(probe)
        return None

    def discard(self, is_published: bool = False) -> None:
        """Forget it, so that another can be written."""
        if self._key and not is_published:
            with contextlib.suppress(OSError):  # the runner clears its drafts when it leaves
                self._context.storage.raw.discard_draft(self._key)
        self._key = self._path = self._encoded = None

    def _check_written(self, writer: str) -> None:
        path, self._needs_flush = self.path(), True
        try:
            found = path.stat()
        except FileNotFoundError:
            raise ItemError(f"{writer} wrote nothing at the path that it was given.") from None
        if not stat.S_ISDIR(found.st_mode):
            self.size = found.st_size
            self._check_expected(None)
            return
        files = [Path(at, name) for at, _, names in os.walk(path) for name in names]
        if not files:
            raise ItemError("The result is an empty folder.")
        self._check_expected([file.relative_to(path).as_posix() for file in files])
        self.size = sum(file.lstat().st_size for file in files)

    def _check_expected(self, files: list[str] | None) -> None:
        for glob in self._context.settings.expect:
            if files is None:
                raise ItemError(f"--expect {glob} needs the result to be a folder, and it is a file.")
            if not any(map(Globs([glob]).match, files)):
                raise ItemError(f"The result has no file like {glob} (--expect). It has: {', '.join(files[:5])}.")
