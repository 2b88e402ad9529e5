"""Open a file of sound or video with PyAV, and tell one that is cut off, which FFmpeg takes for a short one."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from shardrun.errors import ItemError

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_SIZE_UNKNOWN = 0xFFFFFFFF
_MOST_BOXES = 1000


@contextlib.contextmanager
def open_media(file: BinaryIO, cannot: str) -> Iterator[Any]:
    """No protocol is allowed, since a playlist may name URLs and other files."""
    import av

    own = {"protocol_whitelist": "none"}  # as plain `options`, PyAV 17.0 crashes on files that declare no streams
    try:
        with av.open(file, "r", container_options=own, metadata_errors="replace", buffer_size=1 << 18) as container:
            yield container
    except av.FFmpegError as error:
        raise ItemError(f"{cannot}: {error.strerror}.") from None


def refuse_if_cut_off(file: BinaryIO, name: str) -> None:
    """MP4, Matroska, WMV and AVI state their sizes."""
    head, size = file.read(256), file.seek(0, os.SEEK_END)
    if not size:
        raise ItemError(f"{name} is empty. Copy it again, or leave it out with --exclude.")
    if head[4:8] == b"ftyp":
        stated = _end_of_boxes(file, size)
    elif head.startswith(_MATROSKA):
        stated = _end_of_segment(head)
    elif (at := head.find(_ASF_FILE_PROPERTIES)) > 0:
        stated = int.from_bytes(head[at + 40 : at + 48], "little")
    else:
        stated = int.from_bytes(head[4:8], "little") % _SIZE_UNKNOWN if head.startswith(b"RIFF") else 0
    file.seek(0)
    if stated > size:
        raise ItemError(f"{name} is cut off: it has {size:,} bytes, of {stated:,} or more. Copy or export it again.")


def _end_of_boxes(file: BinaryIO, size: int) -> int:
    """Some phones append other data, so only the boxes that hold the video count."""
    at = 0
    for _ in range(_MOST_BOXES):
        file.seek(at)
        length = int.from_bytes((header := file.read(16))[:4])
        at += (length := int.from_bytes(header[8:]) if length == 1 else length)
        if length < 8 or at >= size:
            return at if header[4:8] in (b"mdat", b"moov", b"moof") else 0
    return 0


def _end_of_segment(head: bytes) -> int:
    if not 4 <= (at := head.find(_SEGMENT) + 4) < len(head) or not head[at]:
        return 0
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1  # as a live recording has it
    return at + width + (int.from_bytes(head[at : at + width]) & unknown) % unknown
