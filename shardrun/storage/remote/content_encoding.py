"""An object stored with `Content-Encoding: gzip` stands for what it unpacks to, as it does for a browser."""

import errno
import gzip
import importlib.util
import zlib
from collections.abc import Iterator
from typing import IO

_BY_ARROW = {"br": "brotli", "zstd": "zstd"}
# Other values compress nothing: uploaders put "utf-8" or "aws-chunked" there.
_COMPRESSIONS = {"gzip", "x-gzip", "deflate", "compress", *_BY_ARROW}
_GZIP_NAMES = (".gz", ".tgz")
_GZIP_START = b"\x1f\x8b"


def compression(encoding: str) -> str:
    """Return the compression that a Content-Encoding header names, or "". One that cannot be unpacked raises."""
    used = ", ".join(word for word in encoding.lower().replace(",", " ").split() if word in _COMPRESSIONS)
    if "," in used or used == "compress":
        raise OSError(errno.EINVAL, f"It is stored with Content-Encoding: {used}, which cannot be unpacked")
    if used in _BY_ARROW and not importlib.util.find_spec("pyarrow"):
        raise OSError(errno.EINVAL, f"It is stored with Content-Encoding: {used}, which needs shardrun[tables]")
    return used


def unpack(stored: IO[bytes], kind: str, name: str = "") -> Iterator[bytes]:
    """Yield the content in blocks. Raise if it is damaged or cut off, which aiohttp's own unpacking may not."""
    stored.seek(0)
    try:
        if kind == "deflate":
            yield from _inflate(stored)
            return
        if kind in _BY_ARROW:
            import pyarrow

            content = pyarrow.CompressedInputStream(stored, _BY_ARROW[kind])
        else:
            content = gzip.GzipFile(fileobj=stored, mode="rb")
            # Many uploaders put the header on every .gz file. Its reader expects gzip, so the last layer stays on.
            if name.lower().endswith(_GZIP_NAMES) and not content.peek(2).startswith(_GZIP_START):
                stored.seek(0)
                content = stored
        yield from iter(lambda: content.read(1 << 18), b"")
    except (OSError, EOFError, zlib.error) as error:
        problem = f"It is stored with Content-Encoding: {kind}, and does not unpack: {error}"
        raise OSError(errno.EINVAL, problem) from None


def _inflate(stored: IO[bytes]) -> Iterator[bytes]:
    """Servers send deflate both with zlib's header and without."""
    block = stored.read(4096)
    inflater = zlib.decompressobj(15 if block and block[0] & 15 == zlib.DEFLATED else -15)
    while block and not inflater.unused_data:
        yield inflater.decompress(block)
        block = stored.read(4096)
    if not inflater.eof or inflater.unused_data:
        raise EOFError("its stream does not end where it should")
