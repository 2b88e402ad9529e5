"""Choose a video's frames by their timestamps, and decode as few others as possible, through PyAV."""

import heapq
import itertools
import math
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, BinaryIO, NamedTuple

import av
from av.codec.context import Flags
from av.video.frame import PictureType

from shardrun.errors import ItemError
from shardrun.inputs.decode.bitstream import Role, read_packet
from shardrun.inputs.decode.containers import open_media, whole_packets
from shardrun.inputs.decode.request import ImageRequest
from shardrun.item import Item

_INDEXED_FORMATS = ("mov", "matroska")
"""In these formats a packet is one frame and has that frame's time, so frames can be chosen without decoding."""
_STARTS = (Role.START, Role.OPEN_START)
_DECODE_TIMES_ONLY = ("avi", "asf")
_MOST_REORDERED = 32
_MOST_HELD = _MOST_REFUSED = 8
_MOST_UNDECODED = 32 << 20


class TimedFrame(NamedTuple):
    number: int
    time: Fraction
    frame: Any
    """PyAV's frame, or None if it is damaged."""


class _Chooser:
    """Chooses the first frame at or after each multiple of `every`. It must be asked about every frame, in order."""

    def __init__(self, every: Fraction, skipped: int) -> None:
        self.number, self.chosen = -1, 0
        self.skipped, self._every, self._due = skipped, every, Fraction(0)

    def takes(self, time: Fraction) -> bool:
        self.number += 1
        if time < self._due:
            return False
        self._due = self._every and (time // self._every + 1) * self._every
        self.chosen += 1
        return self.chosen > self.skipped


def read_frames(item: Item, every: Fraction, start: int, max_pixels: int, threads: int) -> Iterator[TimedFrame]:
    """Yield the chosen frames, less the first `start`. Time counts from the file's beginning, as a player shows it."""
    return _read(item, _Chooser(every, start), max_pixels, threads)


def count_frames(item: Item, every: Fraction, threads: int) -> int:
    """Count the chosen frames, without decoding where the format allows that."""
    for _ in _read(item, chooser := _Chooser(every, sys.maxsize), sys.maxsize, threads):
        pass
    return chooser.chosen


def _read(item: Item, chooser: _Chooser, max_pixels: int, threads: int) -> Iterator[TimedFrame]:
    with open_media(item, f"Cannot read {item.name} as a video") as (container, file):
        stream = container.streams.best("video")
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise ItemError(f"{item.name} holds no video. Leave it out with --exclude.")
        if (codec := stream.codec_context) is None:
            raise ItemError(f"{item.name} is encrypted, or in a codec that PyAV cannot decode.")
        ImageRequest(item.name, max_pixels, None, None).check_size(codec.width, codec.height)
        codec.thread_type, codec.thread_count = "AUTO", min(threads, 8)
        zero = round(Fraction(container.start_time or 0, av.time_base) / _unit(stream))
        first = list(itertools.islice(packets := _packets(container, file, stream, item.name), 2))
        packets = itertools.chain(first, packets)
        if _can_skip(container, codec, first):
            decoded = _decode_chosen(codec, _choose(codec, packets, chooser, zero, _unit(stream)))
        else:
            decoded = _decode_all(stream, packets, chooser, zero, item.name)
        has_any = bool(chooser.skipped)
        for each in _without_damage(decoded):
            has_any |= each.frame is not None
            yield each
    if not has_any:
        raise ItemError(f"No frame of {item.name} can be decoded: it is encrypted or damaged.")


def _packets(container: Any, file: BinaryIO, stream: Any, name: str) -> Iterator[Any]:
    for packet in whole_packets(container, file, stream, name):
        if packet.has_sidedata("encryption_info"):  # now and then, the decoder would make a picture of it
            raise ItemError(f"{name} is encrypted.")
        if packet.size:
            yield packet


def _can_skip(container: Any, codec: Any, first: list[Any]) -> bool:
    """Return whether packets can be counted as frames. They cannot in interlaced video, or before the first start."""
    if not container.format.name.startswith(_INDEXED_FORMATS) or (codec.name == "h264" and codec.field_order > 1):
        return False
    return bool(first) and first[-1].pts is not None and read_packet(codec, first[0])[0] in _STARTS


def _unit(stream: Any) -> Fraction:
    return Fraction(stream.time_base.numerator, stream.time_base.denominator)


def _decode(codec: Any, packet: Any) -> list[Any]:
    """Return the frames that are ready, or one None for a packet that the decoder refuses."""
    try:
        return list(codec.decode(packet))
    except av.FFmpegError:
        return [None]


_Decoded = tuple[TimedFrame | None, Any]
"""A frame's number and time (None if it is not chosen), and the frame itself (None if it is lost)."""


def _without_damage(decoded: Iterator[_Decoded]) -> Iterator[TimedFrame]:
    """Yield the chosen frames. Damage spreads up to the next keyframe, and back to the B-frames just before it."""
    held, is_damaged = list[_Decoded](), False
    for chosen, frame in decoded:
        is_bad = frame is None or frame.is_corrupt
        is_damaged |= is_bad
        if is_bad or frame.pict_type != PictureType.B or len(held) == _MOST_HELD:
            yield from (each if is_damaged else each._replace(frame=its) for each, its in held if each)
            held = []
        is_damaged = is_bad or (is_damaged and not frame.key_frame)
        if frame and frame.pict_type == PictureType.B:
            held.append((chosen, chosen and frame))
        elif chosen:
            yield chosen if is_damaged else chosen._replace(frame=frame)
    yield from (each if is_damaged else each._replace(frame=its) for each, its in held if each)


@dataclass(slots=True)
class _Coded:
    """A packet that is not yet decoded, with what is known about its frame."""

    packet: Any
    role: Role
    is_needed: bool
    """Whether it must be decoded: it is chosen, or it sets the decoder up for later packets."""
    is_shown: bool
    goes_back: bool
    """Whether time steps back here, as it does between the stretches of an edit list."""
    is_judged: bool = False
    chosen: TimedFrame | None = None


def _choose(codec: Any, packets: Iterator[Any], chooser: _Chooser, zero: int, unit: Fraction) -> Iterator[_Coded]:
    """Yield the packets in decoding order, with the chosen ones marked. The chooser sees them in display order."""
    waiting, unjudged, known = deque[_Coded](), list[tuple[int, int, _Coded]](), b""
    pts = earliest = latest = zero

    def judge(leaving: int) -> Iterator[_Coded]:
        while len(unjudged) > leaving:
            (coded := heapq.heappop(unjudged)[2]).is_judged = True
            if coded.is_shown and chooser.takes(time := (coded.packet.pts - zero) * unit):
                coded.chosen, coded.is_needed = TimedFrame(chooser.number, time, None), True
                for earlier in itertools.takewhile(lambda each: each is not coded, waiting):
                    if earlier.role is Role.OPEN_START and not earlier.is_judged:  # it is one of its leading frames
                        earlier.role = Role.REFERENCE
        while waiting and waiting[0].is_judged:
            yield waiting.popleft()

    for count, packet in enumerate(packets):
        pts = packet.pts = pts + 1 if packet.pts is None else packet.pts
        role, sets = read_packet(codec, packet)
        if not count and role is Role.OPEN_START:  # its leading frames need packets that the file does not have
            earliest = max(zero, pts)
        if goes_back := count > 0 and role in _STARTS and pts <= latest:
            yield from judge(0)
        latest = pts if goes_back or not count else max(latest, pts)
        is_needed = not count or sets not in (b"", known) or packet.has_sidedata("new_extradata")
        is_shown, known = role is not Role.NO_PICTURE and not packet.is_discard and pts >= earliest, sets or known
        waiting.append(coded := _Coded(packet, role, is_needed, is_shown, goes_back))
        heapq.heappush(unjudged, (pts, count, coded))
        yield from judge(_MOST_REORDERED)
    yield from judge(0)


def _decode_chosen(codec: Any, packets: Iterator[_Coded]) -> Iterator[_Decoded]:
    """Decode only what the chosen frames need. A packet waits until a later one is needed, or a start drops it."""
    undecoded, size, has_skipped, earliest = list[_Coded](), 0, False, -math.inf
    awaited: list[tuple[int, int, TimedFrame | None]] = []
    order = itertools.count()

    def deliver(packet: Any) -> Iterator[_Decoded]:
        for frame in filter(None, _decode(codec, packet)):
            chosen = None
            while awaited and frame.pts is not None and awaited[0][0] < frame.pts:
                yield heapq.heappop(awaited)[2], None
            if awaited and awaited[0][0] == frame.pts:
                chosen = heapq.heappop(awaited)[2]
            yield chosen, frame
        while awaited and packet is None:
            yield heapq.heappop(awaited)[2], None

    for coded in packets:
        if coded.goes_back or (undecoded and coded.role in _STARTS):
            undecoded, size, has_skipped, earliest = [], 0, True, coded.packet.pts
        if coded.is_needed or coded.role not in (Role.DISPOSABLE, Role.NO_PICTURE):
            undecoded.append(coded)
            size += coded.packet.size
        if size < _MOST_UNDECODED and not coded.is_needed:
            continue
        if has_skipped:
            yield from deliver(None)
            codec.flush_buffers()
        for each in undecoded:
            if each.chosen or (each.is_shown and each.packet.pts >= earliest):  # a skip costs the leading frames
                heapq.heappush(awaited, (each.packet.pts, next(order), each.chosen))
            yield from deliver(each.packet)
        undecoded, size, has_skipped = [], 0, False
    yield from deliver(None)


def _decode_all(stream: Any, packets: Iterator[Any], chooser: _Chooser, zero: int, name: str) -> Iterator[_Decoded]:
    """Decode every frame. Where timestamps are missing or jump back, time goes on at the usual rate."""
    unit, rate = _unit(stream), stream.guessed_rate
    step = Fraction(rate.denominator, rate.numerator) if rate else Fraction(1, 25)
    before, offset, refused = -step, -zero * unit, 0
    for ticks, frame in _with_ticks(stream, packets):
        refused = refused + 1 if frame is None and chooser.number >= 0 else 0  # a recording may begin in mid-stream
        if refused > _MOST_REFUSED:
            raise ItemError(f"{name} is damaged: a stretch after {float(before):.1f} s is missing. Copy it again.")
        if frame is None:
            yield None, None
            continue
        stream.codec_context.flags |= Flags.output_corrupt  # from now on, or HEVC drops damaged frames in silence
        time = before + step if ticks is None else ticks * unit + offset
        if time <= before and chooser.number >= 0:
            offset, time = offset + before + step - time, before + step
        is_chosen = chooser.takes(before := max(time, Fraction(0)))
        yield TimedFrame(chooser.number, before, None) if is_chosen else None, frame


def _with_ticks(stream: Any, packets: Iterator[Any]) -> Iterator[tuple[int | None, Any]]:
    """Yield each frame with its timestamp. Formats that store only decoding times give those, in their order."""
    lacks_times, sent = stream.container.format.name in _DECODE_TIMES_ONLY, deque[int | None](maxlen=_MOST_REORDERED)
    for packet in itertools.chain(packets, [None]):
        if packet is not None:
            sent.append(packet.dts)
        for frame in _decode(stream.codec_context, packet):
            if lacks_times:
                yield sent.popleft() if sent else None, frame
            else:
                yield frame and frame.pts, frame
