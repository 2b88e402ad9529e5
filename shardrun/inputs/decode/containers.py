"""Open a file of sound or video with PyAV, and tell one that is not whole, which FFmpeg takes for a short one."""

import contextlib
import math
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from shardrun.errors import ItemError

_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_SIZE_UNKNOWN = 0xFFFFFFFF
_MOST_BOXES = 1000
_OGG_PAGE, _LAST_OGG_PAGE = 2**16, 4
_STATE_A_LENGTH = ("matroska", "avi", "asf", "flv", "mxf")
_INDEX_ENTRY_BYTES = 32
LEAST_LOST_SECONDS, _NEAR_SECONDS = 0.25, 2


@contextlib.contextmanager
def open_media(file: BinaryIO, cannot: str) -> Iterator[Any]:
    """No protocol is allowed, since a playlist may name URLs and other files."""
    import av

    own = {"protocol_whitelist": "none"}
    try:
        with av.open(file, "r", container_options=own, metadata_errors="replace", buffer_size=1 << 18) as container:
            yield container
    except av.FFmpegError as error:
        raise ItemError(f"{cannot}: {error.strerror}.") from None


def whole_packets(container: Any, file: BinaryIO, stream: Any, name: str) -> Iterator[Any]:
    """Yield a stream's packets, and raise if the file lacks a stretch, as an unfinished download of full size does.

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
            if (
                kind == "mpegts"
                and padding < unread < math.inf
                and _is_transport_stream(file, reach + int(unread) // 2)
            ):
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
    is_in_fragments = kind.startswith("mov") and not stream.frames  # its length is just that of the ones found
    tail = container.size - reach - count * _INDEX_ENTRY_BYTES
    missing = stated - max(end, own_end + gap)  # a time-lapse's last frame may not say how long it lasts
    if missing > 0.05 * stated + 1 or is_lost(missing, max(hole, tail)) or (is_in_fragments and is_lost(1, tail)):
        raise ItemError(f"{name} is cut off or damaged: it ends after {end:.1f} s. Copy it again.")


def _is_transport_stream(file: BinaryIO, at: int) -> bool:
    """Whether MPEG-TS's packets of 188 or 192 bytes lie at this place. The file is left where it was."""
    before = file.tell()
    file.seek(at)
    data = file.read(1200)
    file.seek(before)
    return any(data[start::size].startswith(b"GGGGG") for size in (188, 192) for start in range(size))


def refuse_if_cut_off(file: BinaryIO, name: str) -> None:
    """MP4, Matroska, WMV and AVI state their sizes, and MPEG-TS and Ogg those of their last packets."""
    head, size = file.read(1024), file.seek(0, os.SEEK_END)
    if not size:
        raise ItemError(f"{name} is empty. Copy it again, or leave it out with --exclude.")
    if head[4:8] == b"ftyp":
        stated = _end_of_boxes(file, size)
    elif head.startswith(_MATROSKA):
        stated = _end_of_segment(head)
    elif (at := head.find(_ASF_FILE_PROPERTIES)) > 0:
        stated = int.from_bytes(head[at + 40 : at + 48], "little")
    elif b"GGGGG" in (head[:940:188], head[4:960:192]):
        file.seek(size - 188)
        stated = size + (file.read(1) != b"G")
    elif head.startswith(b"OggS"):
        stated = size + _ends_within_a_page(file, size)
    else:
        stated = int.from_bytes(head[4:8], "little") % _SIZE_UNKNOWN if head[8:12] == b"AVI " else 0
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


def _ends_within_a_page(file: BinaryIO, size: int) -> bool:
    """Some recorders never mark an Ogg file's last page, and some taggers append bytes to a marked one."""
    file.seek(max(size - _OGG_PAGE, 0))
    page = b"OggS\0" + file.read().rpartition(b"OggS\0")[2]
    header = 27 + sum(page[26:27])
    excess = len(page) - header - sum(page[27:header])
    return excess < 0 or (excess > 0 and not page[5] & _LAST_OGG_PAGE)
