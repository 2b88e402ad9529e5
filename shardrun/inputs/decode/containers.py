"""Open a file of sound or video with PyAV, and refuse one that is cut off or lacks a stretch.

FFmpeg reads such a file as a shorter one, and for most formats it also shortens the duration that it reports. So the
size in the file's header is checked first, and the packets' times and positions are checked as they are read.
"""

import contextlib
import io
import math
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from shardrun.errors import ItemError
from shardrun.item import Item

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_AVI_SIZE_UNKNOWN, _WAV_SIZE_UNKNOWN_FROM = 0xFFFFFFFF, 0x7FFF0000  # what programs write when they write to a pipe
_MOST_BOXES = 1000
_OGG_PAGE, _LAST_OGG_PAGE = 2**16, 4
_STATE_A_LENGTH = ("matroska", "avi", "asf", "flv", "mxf")
_INDEX_ENTRY_BYTES = 32
LEAST_LOST_SECONDS, _NEAR_SECONDS = 0.25, 2


@contextlib.contextmanager
def open_media(item: Item, cannot: str) -> Iterator[tuple[Any, BinaryIO]]:
    """Yield PyAV's container and the file under it. `cannot` begins the message if FFmpeg fails."""
    import av

    own = {"protocol_whitelist": "none"}  # a playlist may name URLs and other files
    # PyAV 18, the last for Python 3.11, must be told to accept tags that are not UTF-8. Later ones have no such option.
    any_tags: dict[str, Any] = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    with item.open() as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        if not (size := file.seek(0, os.SEEK_END)):
            raise ItemError(f"{item.name} is empty. Copy it again, or leave it out with --exclude.")
        if (stated := _stated_size(file, size)) > size:
            raise ItemError(f"{item.name} is cut off: it has {size:,} bytes, of {stated:,} or more. Copy it again.")
        file.seek(0)
        try:
            with av.open(file, "r", container_options=own, buffer_size=1 << 18, **any_tags) as container:
                yield container, file
        except av.FFmpegError as error:
            raise ItemError(f"{cannot}: {error.strerror}.") from None


def whole_packets(container: Any, file: BinaryIO, stream: Any, name: str) -> Iterator[Any]:
    """Yield a stream's packets, and raise if the file ends early or lacks a stretch, as an unfinished download may.

    A pause in the timestamps is a loss only where FFmpeg has just passed over bytes, or found a packet broken.
    """
    kind, reach, count = container.format.name, 0, 0
    padding = 1 << 16 if kind.startswith(("mpeg", "asf")) else 2048
    end = own_end = gap = 0.0  # in seconds: of all streams, of this one, and before its last packet
    hole = hole_time = 0.0  # the bytes that were lately passed over, and when

    def is_lost(seconds: float, size: float) -> bool:
        return seconds > LEAST_LOST_SECONDS and size > max(padding, seconds * container.bit_rate / 8 / 4)

    with contextlib.suppress(IndexError):  # PyAV raises it at the end, if a stream has appeared on the way
        for packet in container.demux():
            unread = math.inf if packet.is_corrupt else (packet.pos or 0) - reach
            if kind == "mpegts" and padding < unread < math.inf and _is_transport_stream(file, reach + unread // 2):
                unread = 0  # a stream of constant rate is padded
            if unread > padding and reach and not kind.startswith("mov"):  # MP4's index leaves no packet out
                hole, hole_time = unread, own_end
            elif abs(own_end - hole_time) > _NEAR_SECONDS and kind != "avi":  # AVI's times close up after a hole
                hole = 0
            reach = max(reach, packet.pos or 0) + packet.size
            ticks, unit = packet.dts if packet.pts is None else packet.pts, float(packet.time_base or 0)
            until = own_end if ticks is None else (ticks + (packet.duration or 0)) * unit
            end = max(end, until)
            if packet.stream.index == stream.index:
                if count and ticks is not None and is_lost(gap := ticks * unit - own_end, hole):
                    raise ItemError(f"{name} is damaged: a stretch of {gap:.1f} s is missing. Copy it again.")
                if not own_end - _NEAR_SECONDS < until < own_end:  # frames are reordered, and joined files start anew
                    own_end = until
                count += 1
                yield packet
    stated = (container.duration or 0) / 1e6 if kind.startswith(_STATE_A_LENGTH) else 0
    is_in_fragments = kind.startswith("mov") and not stream.frames  # its duration covers only the fragments found
    tail = container.size - reach - count * _INDEX_ENTRY_BYTES
    missing = stated - max(end, own_end + gap)  # a time-lapse's last frame may not say how long it lasts
    if missing > 0.05 * stated + 1 or is_lost(missing, max(hole, tail)) or (is_in_fragments and is_lost(1, tail)):
        raise ItemError(f"{name} is cut off or damaged: it ends after {end:.1f} s. Copy it again.")


def read_at(file: BinaryIO, at: float, size: int) -> bytes:
    """Return the bytes at a position, and leave the file where it was, since FFmpeg may be reading it."""
    before = file.tell()
    file.seek(max(int(at), 0))
    data = file.read(size)
    file.seek(before)
    return data


def _is_transport_stream(file: BinaryIO, at: float) -> bool:
    """Return whether MPEG-TS packets lie at this position. Each has 188 or 192 bytes, and begins with a G."""
    data = read_at(file, at, 1200)
    return any(data[start::size].startswith(b"GGGGG") for size in (188, 192) for start in range(size))


def _stated_size(file: BinaryIO, size: int) -> int:
    """Return the least size that the file must have by its own account, or 0 if it does not say."""
    head = read_at(file, 0, 1 << 16)
    riff_size = int.from_bytes(head[4:8], "little")
    if head[4:8] == b"ftyp":
        return _end_of_boxes(file, size)
    if head.startswith(_MATROSKA):
        return _end_of_segment(head)
    if (at := head.find(_ASF_FILE_PROPERTIES, 0, 1024)) > 0:
        return int.from_bytes(head[at + 40 : at + 48], "little")
    if b"GGGGG" in (head[:940:188], head[4:960:192]):  # MPEG-TS, whose last packet must be whole
        return size + (read_at(file, size - 188, 1) != b"G")
    if head.startswith(b"OggS"):
        return size + _ends_within_a_page(read_at(file, size - _OGG_PAGE, _OGG_PAGE))
    if head[8:12] == b"AVI ":
        return riff_size % _AVI_SIZE_UNKNOWN
    if head.startswith(b"RIFF") and riff_size < _WAV_SIZE_UNKNOWN_FROM:
        at = head.find(b"data") + 8  # some programs overstate the whole file's size, but not that of the samples
        return riff_size if at < 8 else min(riff_size - 1, at + int.from_bytes(head[at - 4 : at], "little"))
    return 0


def _end_of_boxes(file: BinaryIO, size: int) -> int:
    """Return where an MP4's last box ends. Some phones append other data, so only boxes of the video count."""
    at = 0
    for _ in range(_MOST_BOXES):
        length = int.from_bytes((header := read_at(file, at, 16))[:4])
        at += (length := int.from_bytes(header[8:]) if length == 1 else length)
        if length < 8 or at >= size:
            return at if header[4:8] in (b"mdat", b"moov", b"moof") else 0
    return 0


def _end_of_segment(head: bytes) -> int:
    """Return where a Matroska file's segment ends."""
    if not 4 <= (at := head.find(_SEGMENT, 0, 1024) + 4) < len(head) or not head[at]:
        return 0
    width = 9 - head[at].bit_length()
    unknown = (1 << 7 * width) - 1  # the size that a live recording states
    return at + width + (int.from_bytes(head[at : at + width]) & unknown) % unknown


def _ends_within_a_page(tail: bytes) -> bool:
    """Return whether an Ogg file's last page is incomplete. Taggers may append bytes to a page that is marked last."""
    page = b"OggS\0" + tail.rpartition(b"OggS\0")[2]
    header = 27 + sum(page[26:27])
    excess = len(page) - header - sum(page[27:header])
    return excess < 0 or (excess > 0 and not page[5] & _LAST_OGG_PAGE)
