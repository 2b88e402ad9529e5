"""Read a remote or compressed file in large blocks, and tell corrupt data from storage errors."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from shardrun.errors import ItemError, missing_extra

BLOCK = 4 << 20
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst")

_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
}


def borrowed(
    file: BinaryIO,
    on_read: Callable[[int, bytes], None] = lambda offset, data: None,
    on_close: Callable[[], None] = lambda: None,
) -> BinaryIO:
    """Return a view of the caller's file, which stays open when the view is closed."""
    return cast(BinaryIO, _Borrowed(file, on_read, on_close))


class _Borrowed(io.RawIOBase):
    def __init__(self, file: BinaryIO, on_read: Callable[[int, bytes], None], on_close: Callable[[], None]) -> None:
        self._file = file
        self._on_read, self._on_close = on_read, on_close

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._file.seek(offset, whence)
        return self._file.tell()

    def read(self, size: int = -1) -> bytes:
        offset, data = self._file.tell(), self._file.read(size)
        self._on_read(offset, data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def close(self) -> None:
        super().close()
        self._on_close()

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        memoryview(buffer)[: len(data)] = data
        return len(data)


def buffered(file: BinaryIO) -> BinaryIO:
    """Return the file from its start, to be fetched a block at a time."""
    file.seek(0)
    return io.BufferedReader(cast(io.RawIOBase, borrowed(file)), BLOCK)


def peek(file: BinaryIO, size: int) -> bytes:
    file.seek(0)
    return file.read(size)


def compression(file: BinaryIO) -> str | None:
    """Return the compression that the first bytes show. A download is often unpacked but keeps its extension."""
    head = peek(file, 10)
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head)), None)


def unpacked(file: BinaryIO, kind: str | None) -> BinaryIO:
    """Return the file's content from its start, for reading forwards."""
    source = buffered(file)
    if kind is None:
        return source
    if kind == "zstd":
        try:
            import pyarrow
        except ImportError:
            raise missing_extra("Reading zstd", "tables") from None
        return cast(BinaryIO, pyarrow.CompressedInputStream(source, "zstd"))
    openers: dict[str, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    return cast(BinaryIO, openers[kind](source))


def blocks(file: BinaryIO, offset: int = 0, size: int | None = None) -> Iterator[bytes]:
    """Yield that range of the content. Compressed content has to be unpacked from its start."""
    kind = compression(file)
    stream, position = (unpacked(file, kind), 0) if kind else (file, offset)
    if not kind:
        file.seek(offset)
    while position < offset and (skipped := stream.read(min(BLOCK, offset - position))):
        position += len(skipped)
    while block := stream.read(BLOCK if size is None else min(BLOCK, offset + size - position)):
        position += len(block)
        yield block


@contextmanager
def reporting_damage(name: str, *signs: type[Exception]) -> Iterator[None]:
    """Turn a decompressor's error, or one of `signs`, into an `ItemError`. Errors of the storage pass through."""
    try:
        yield
    except Exception as error:
        # bz2 and Arrow report bad data as a bare OSError, while disk and network errors have an errno or a subclass.
        is_bare = type(error) is OSError and error.errno is None
        if is_bare or isinstance(error, (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, *signs)):
            raise damaged(name, str(error)) from None
        raise


def damaged(name: str, cause: str) -> ItemError:
    cause = cause.strip().partition("\n")[0].rstrip(".") or "it ends too soon"
    return ItemError(f"{name} is damaged or cut off: {cause}.\nCopy or download it again.")
