"""Decode audio to mono float32 at a model's rate, through PyAV."""

import importlib.util
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardrun.errors import ItemError, missing_extra
from shardrun.inputs.decode.containers import LEAST_LOST_SECONDS, open_media, read_at, whole_packets
from shardrun.item import Item
from shardrun.util.logs import log

Samples = NDArray[np.float32]

_ZEROS = bytes(2**15)
_BARE = ("mp3", "aac", "ac3", "eac3", "flac")
"""These formats are a row of frames, with no container around them."""
_TAGS = re.compile(rb"ID3[\2-\4]\0|APETAGEX|LYRICSBEGIN")
_CANCELLED = 0.1
_LONGEST_BLOCK = 2**23
_JITTER, _JUMP_BACK = 0.1, 1.0


class Clock:
    """Tells a sound's times as a player shows them: a track may start after the picture, and may pause."""

    def __init__(self) -> None:
        self._places, self._delays, self._restart = [0.0], [0.0], 0.0

    def note(self, place: float, time: float) -> None:
        """The file gives this time to the sample at `place` seconds. Where its times jump back, the clock goes on."""
        ahead = time + self._restart - place - self._delays[-1]
        if ahead > _JITTER:
            self._places.append(place)
            self._delays.append(self._delays[-1] + ahead)
        elif ahead < -_JUMP_BACK:
            self._restart -= ahead

    def time_of(self, places: Any) -> NDArray[np.float64]:
        """Return the times of places that have been decoded, which are given in seconds of samples."""
        return np.asarray(places + np.take(self._delays, np.searchsorted(self._places, places, "right") - 1))


def read_audio(item: Item, rate: int, clock: Clock | None = None) -> Samples:
    return np.concatenate(list(stream_audio(item, rate, math.inf, clock)))


def stream_audio(item: Item, rate: int, seconds: float, clock: Clock | None = None) -> Iterator[Samples]:
    """Yield an item's sound in blocks of at most so many seconds, and set the clock on the way."""
    if importlib.util.find_spec("av") is None:
        raise missing_extra("Reading sound", "hf")
    has_sound = False
    with open_media(item, f"Cannot read sound from {item.name}") as (container, file):
        frames = _decode(container, file, item.name, clock or Clock())
        for block in _resample(frames, rate, int(min(seconds * rate, _LONGEST_BLOCK))):
            has_sound = True
            yield _to_mono(block, item.name)
    if not has_sound:
        raise ItemError(f"{item.name} holds no sound. Leave it out with --exclude.")


def _decode(container: Any, file: BinaryIO, name: str, clock: Clock) -> Iterator[Any]:
    """Yield the first track's frames. A lost stretch is an error, and slighter damage or a pause gets a notice."""
    import av

    if not container.streams.audio:
        return
    if len(container.streams.audio) > 1:
        log.warning("%s has several sound tracks. Only the first of such files is used.", name, extra={"once": True})
    stream, seconds, times, start = container.streams.audio[0], 0.0, list[float](), None
    used, reach, refused, has_tags = 0, 0, 0.0, False
    for packet in whole_packets(container, file, stream, name):
        try:
            frames = packet.decode()
        except av.FFmpegError:
            refused += (packet.duration or 1) * float(stream.time_base)
            has_tags |= bool(packet.size and _TAGS.search(packet))  # joined MP3 files have tags between them
            continue
        start = packet.pos if start is None else start
        used, reach = used + packet.size, max(reach, (packet.pos or 0) + packet.size)
        if frames and frames[0].time is not None:
            clock.note(seconds, frames[0].time - (container.start_time or 0) / av.time_base)
        for frame in frames:
            times[1:] = [] if frame.time is None else [frame.time]
            seconds, frame.pts = seconds + frame.samples / frame.rate, None
            yield frame
    if not seconds:
        return
    kind, stated = container.format.name, _stated_seconds(container, stream, container.size - (start or 0))
    ends_in_zeros = read_at(file, container.size - len(_ZEROS), len(_ZEROS)) == _ZEROS  # as an unfinished download does
    if kind not in _BARE:
        lost = max(refused, 0.98 * stated - max([seconds, *times]))
    elif stated:  # ffmpeg leaves the old length in a FLAC file that it trims, but no broken frame at its end
        is_trimmed = kind == "flac" and not (refused or ends_in_zeros)
        lost = 0.98 * (max(times, default=0) - min(times, default=0) if is_trimmed else stated) - seconds
    elif ends_in_zeros:  # these formats do not store even silence as zeros
        lost = math.inf
    else:
        reach = container.size if kind == "aac" and refused else reach  # AAC's positions omit skipped bytes
        lost = 0 if has_tags else ((reach - (start or 0)) / used - 1) * seconds
    if lost > LEAST_LOST_SECONDS:
        raise ItemError(f"{name} is cut off or damaged: only {seconds:.1f} s of it can be read. Copy it again.")
    if refused or seconds < 0.98 * max(stated, times[-1] - times[0] if times else 0) - 0.1:
        log.warning("%s may be damaged or cut off. The %.1f s that can be read are used.", name, seconds)


def _stated_seconds(container: Any, stream: Any, size: int) -> float:
    """Return the length that the file's header gives, or 0. A video gives 0, since its sound may be shorter."""
    if stream.duration is None or any(each.average_rate for each in container.streams.video):
        return 0
    seconds = float(stream.duration * stream.time_base)
    # Where there is no header, FFmpeg guesses from the size and the first frames' bit rate.
    kind = container.format.name
    is_a_guess = kind == "mp3" and seconds * (stream.bit_rate or 0) / 8 < 1.01 * size
    is_a_guess |= kind == "wav" and not stream.codec_context.name.startswith("pcm_")
    return 0 if is_a_guess or kind in ("aac", "ac3", "eac3", "amr") else seconds


def _resample(frames: Iterator[Any], rate: int, block_size: int) -> Iterator[Samples]:
    """Yield blocks of samples x channels. Joined recordings can change format, which takes a new resampler."""
    import av

    for _, alike in itertools.groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.rate)):
        resampler = av.AudioResampler("flt", rate=rate, frame_size=block_size)
        for frame in itertools.chain(alike, [None]):
            for block in resampler.resample(frame):
                yield np.asarray(block.to_ndarray(), np.float32).reshape(block.samples, -1)


def _to_mono(channels: Samples, name: str) -> Samples:
    if not np.isfinite(channels).all():
        log.warning(
            "%s has samples that are NaN or infinite. They are read as silence.", name, extra={"once": f"NaN {name}"}
        )
        np.nan_to_num(channels, copy=False, posinf=0, neginf=0)
    mean: Samples = channels.mean(axis=1)
    energies = np.array([channel.var() for channel in channels.T])  # a constant offset is not sound
    if mean.var() >= _CANCELLED * energies.mean() / len(energies):  # unrelated channels keep 1/n of their energy
        return mean
    log.warning(
        "The channels of %s cancel each other, so only the loudest is used.", name, extra={"once": f"cancel {name}"}
    )
    return channels[:, energies.argmax()]
