"""Choose a video's frames by their timestamps, and decode as few others as possible, through PyAV."""

import contextlib
import heapq
import io
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import av

from shardrun.errors import ItemError
from shardrun.inputs.decode.containers import open_media, refuse_if_cut_off
from shardrun.inputs.decode.request import ImageRequest
from shardrun.item import Item

_INDEXED_FORMATS = ("mov", "matroska")
_INDEXED_CODECS = ("h264", "hevc", "vp9", "av1", "libdav1d", "mpeg2video", "mpeg4", "mjpeg", "prores")
"""In these, a packet is one frame and has that frame's time, so frames can be chosen without decoding them."""
_STATE_A_LENGTH = ("matroska", "avi", "asf", "flv")
_DECODE_TIMES_ONLY = ("avi", "asf")
_MOST_REORDERED = 32
_MOST_UNDECODED = 32 << 20


class TimedFrame(NamedTuple):
    number: int
    time: Fraction
    frame: Any
    """None if it could not be decoded."""


class _Chooser:
    """It is shown every frame's time in order, and takes the first at or after each multiple of `every`."""

    def __init__(self, every: Fraction, skipped: int) -> None:
        self.number = -1
        self._every, self._to_skip, self._due = every, skipped, Fraction(0)

    def takes(self, time: Fraction) -> bool:
        self.number += 1
        if time < self._due:
            return False
        self._due = self._every and (time // self._every + 1) * self._every
        self._to_skip -= 1
        return self._to_skip < 0


def read_frames(item: Item, every: Fraction, start: int, max_pixels: int, threads: int) -> Iterator[TimedFrame]:
    """Yield the chosen frames, less the first `start`. Time counts from the file's beginning, as a player shows it."""
    chooser = _Chooser(every, start)
    with item.open() as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        refuse_if_cut_off(file, item.name)
        with open_media(file, f"Cannot read {item.name} as a video") as container:
            stream = container.streams.best("video")
            if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
                raise ItemError(f"{item.name} holds no video. Leave it out with --exclude.")
            if (codec := stream.codec_context) is None:
                raise ItemError(f"{item.name} is encrypted, or in a codec that PyAV cannot decode.")
            ImageRequest(item.name, max_pixels, None, None).check_size(codec.width, codec.height)
            codec.thread_type, codec.thread_count = "AUTO", min(threads, 8)
            zero = round(Fraction(container.start_time or 0, av.time_base) / _unit(stream))
            packets = _packets(container, stream, item.name)
            if container.format.name.startswith(_INDEXED_FORMATS) and codec.name in _INDEXED_CODECS:
                frames = _decode_chosen(codec, _runs(_choose(packets, chooser, zero, _unit(stream))))
            else:
                frames = _decode_all(stream, packets, chooser, zero)
            has_any = bool(start)
            for each in frames:
                has_any |= each.frame is not None
                yield each
    if not has_any:
        raise ItemError(f"No frame of {item.name} can be decoded: it is encrypted or damaged.")


def _packets(container: Any, stream: Any, name: str) -> Iterator[Any]:
    """A file may have its full size and still end early, as an unfinished download does. Sound may outlast video."""
    end = 0.0
    for packet in container.demux():
        if (ticks := packet.dts if packet.pts is None else packet.pts) is not None and packet.time_base:
            end = max(end, (ticks + (packet.duration or 0)) * float(packet.time_base))
        if packet.size and packet.stream.index == stream.index:
            if packet.has_sidedata("encryption_info"):  # now and then, the decoder would make a picture of it
                raise ItemError(f"{name} is encrypted.")
            yield packet
    stated = (container.duration or 0) / av.time_base if container.format.name.startswith(_STATE_A_LENGTH) else 0
    if end < 0.95 * stated - 1:
        raise ItemError(f"{name} is cut off or damaged: it ends after {end:.0f} s, of {stated:.0f} s. Copy it again.")


def _unit(stream: Any) -> Fraction:
    return Fraction(stream.time_base.numerator, stream.time_base.denominator)


def _decode(codec: Any, packet: Any) -> list[Any]:
    """A damaged packet costs its own frames."""
    with contextlib.suppress(av.FFmpegError):
        return list(codec.decode(packet))
    return []


@dataclass(slots=True)
class _Coded:
    packet: Any
    pts: int
    is_judged: bool = False
    chosen: TimedFrame | None = None


def _choose(packets: Iterator[Any], chooser: _Chooser, zero: int, unit: Fraction) -> Iterator[_Coded]:
    """Packets come in the order of decoding, and are judged in the order of showing."""
    waiting, unjudged, pts = deque[_Coded](), list[tuple[int, int, _Coded]](), zero

    def judge(leaving: int) -> Iterator[_Coded]:
        while len(unjudged) > leaving:
            (coded := heapq.heappop(unjudged)[2]).is_judged = True
            if chooser.takes(time := (coded.pts - zero) * unit):
                coded.chosen = TimedFrame(chooser.number, time, None)
        while waiting and waiting[0].is_judged:
            yield waiting.popleft()

    for count, packet in enumerate(packets):
        pts = packet.pts = pts + 1 if packet.pts is None else packet.pts
        waiting.append(coded := _Coded(packet, pts, is_judged=packet.is_discard or pts < zero))  # trimmed away
        if not coded.is_judged:
            heapq.heappush(unjudged, (pts, count, coded))
        yield from judge(_MOST_REORDERED)
    yield from judge(0)


def _runs(packets: Iterator[_Coded]) -> Iterator[list[_Coded]]:
    """Single packets; but a keyframe with its leading frames, which are shown before it and need earlier packets."""
    run: list[_Coded] = []
    for coded in packets:
        if run and not (run[0].packet.is_keyframe and coded.pts < run[0].pts and len(run) <= _MOST_REORDERED):
            yield run
            run = []
        run.append(coded)
    if run:
        yield run


def _decode_chosen(codec: Any, runs: Iterator[list[_Coded]]) -> Iterator[TimedFrame]:
    """Packets wait undecoded until a chosen frame needs them, or a keyframe makes them needless."""
    undecoded, size, has_skipped = list[_Coded](), 0, False
    awaited: list[tuple[int, TimedFrame]] = []

    def deliver(packet: Any) -> Iterator[TimedFrame]:
        for frame in _decode(codec, packet):
            while awaited and frame.pts is not None and awaited[0][0] <= frame.pts:
                pts, chosen = heapq.heappop(awaited)
                yield chosen._replace(frame=frame) if pts == frame.pts else chosen
        while awaited and packet is None:
            yield heapq.heappop(awaited)[1]

    for run in runs:
        if undecoded and run[0].packet.is_keyframe and not any(each.chosen for each in run[1:]):
            undecoded, size, has_skipped, run = [], 0, True, run[:1]
        undecoded += run
        size += sum(each.packet.size for each in run)
        if size < _MOST_UNDECODED and not any(each.chosen for each in run):
            continue
        if has_skipped:
            yield from deliver(None)
            codec.flush_buffers()
        for coded in undecoded:
            if coded.chosen:
                heapq.heappush(awaited, (coded.pts, coded.chosen))
            if codec.name == "h264":  # in HEVC, a frame that is marked so may still be another layer's reference
                codec.skip_frame = "DEFAULT" if coded.chosen else "NONREF"
            yield from deliver(coded.packet)
        undecoded, size, has_skipped = [], 0, False
    yield from deliver(None)


def _decode_all(stream: Any, packets: Iterator[Any], chooser: _Chooser, zero: int) -> Iterator[TimedFrame]:
    """Where timestamps are missing or jump back, as in joined recordings, time goes on at the usual rate."""
    unit, rate = _unit(stream), stream.guessed_rate
    step = Fraction(rate.denominator, rate.numerator) if rate else Fraction(1, 25)
    before, offset = -step, -zero * unit
    for ticks, frame in _with_ticks(stream, packets):
        time = before + step if ticks is None else ticks * unit + offset
        if time <= before and chooser.number >= 0:
            offset, time = offset + before + step - time, before + step
        if chooser.takes(before := max(time, Fraction(0))):
            yield TimedFrame(chooser.number, before, frame)


def _with_ticks(stream: Any, packets: Iterator[Any]) -> Iterator[tuple[int | None, Any]]:
    lacks_times, sent = stream.container.format.name in _DECODE_TIMES_ONLY, deque[int | None](maxlen=_MOST_REORDERED)
    while True:
        if (packet := next(packets, None)) is not None:
            sent.append(packet.dts)
        for frame in _decode(stream.codec_context, packet):
            yield (sent.popleft() if sent else None) if lacks_times else frame.pts, frame
        if packet is None:
            return
