"""Decode audio to mono float32 at a model's rate, through PyAV."""

import importlib.util
import io
import itertools
import math
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from shardrun.errors import ItemError, missing_extra
from shardrun.inputs.decode.containers import open_media
from shardrun.item import Item
from shardrun.util.logs import log

Samples = NDArray[np.float32]


_SIZE_UNKNOWN_FROM = 0x7FFF0000  # what programs that write WAV to a pipe put in its header
_OGG_PAGE, _LAST_OGG_PAGE = 2**16, 4
_CANCELLED = 0.1


def read_audio(item: Item, rate: int) -> Samples:
    return np.concatenate(list(stream_audio(item, rate, math.inf)))


def stream_audio(item: Item, rate: int, seconds: float) -> Iterator[Samples]:
    """Yield it in blocks of about so many seconds."""
    if importlib.util.find_spec("av") is None:
        raise missing_extra("Reading sound", "hf")
    has_sound = False
    with item.open() as opened:
        file = opened if opened.seekable() else io.BytesIO(opened.read())
        size, lacks_end = _check_ends(file, item.name)
        with open_media(file, f"Cannot read sound from {item.name}") as container:
            for block in _resample(_decode(container, item.name, size, lacks_end), rate, seconds * rate):
                has_sound = True
                yield _to_mono(block, item.name)
    if not has_sound:
        raise ItemError(f"{item.name} holds no sound. Leave it out with --exclude.")


def _check_ends(file: BinaryIO, name: str) -> tuple[int, bool]:
    """FFmpeg takes a cut-off WAV or Ogg file for a short one. Return the size, and whether an Ogg lacks its end."""
    head, size = file.read(_OGG_PAGE), file.seek(0, os.SEEK_END)
    if not size:
        raise ItemError(f"{name} is empty. Copy it again, or leave it out with --exclude.")
    if head[:4] == b"RIFF" and size + 1 < int.from_bytes(head[4:8], "little") < _SIZE_UNKNOWN_FROM:
        at = head.find(b"data") + 8  # some programs overstate the whole, and not the samples
        if at < 8 or at + int.from_bytes(head[at - 4 : at], "little") > size:
            raise ItemError(f"{name} is cut off. Copy or export it again.")
    lacks_end = False
    if head[:4] == b"OggS":
        file.seek(max(size - _OGG_PAGE, 0))
        page = b"OggS\0" + file.read().rpartition(b"OggS\0")[2]
        header = 27 + sum(page[26:27])
        lacks_end = len(page) < header + sum(page[27:header]) or not page[5] & _LAST_OGG_PAGE
    file.seek(0)
    return size, lacks_end


def _decode(container: Any, name: str, size: int, is_damaged: bool) -> Iterator[Any]:
    import av

    if not container.streams.audio:
        return
    if len(container.streams.audio) > 1:
        log.warning("%s has several sound tracks. Only the first of such files is used.", name, extra={"once": True})
    stream, seconds, times, start = container.streams.audio[0], 0.0, list[float](), None
    try:
        for packet in container.demux(stream):
            start = packet.pos if start is None else start
            try:
                for frame in packet.decode():
                    times[1:] = [] if frame.time is None else [frame.time]
                    seconds, frame.pts = seconds + frame.samples / frame.rate, None
                    yield frame
            except av.FFmpegError:
                is_damaged = True
    except av.FFmpegError:
        if not seconds:
            raise
        is_damaged = True
    stated = max(_stated_seconds(container, stream, size - (start or 0)), times[-1] - times[0] if times else 0)
    if seconds and (is_damaged or seconds < 0.98 * stated - 0.1):
        log.warning("%s may be damaged or cut off. The %.1f s that can be read are used.", name, seconds)


def _stated_seconds(container: Any, stream: Any, size: int) -> float:
    """The length that the file's header gives, or 0."""
    if stream.duration is None:
        return (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
    seconds = float(stream.duration * stream.time_base)
    # Where these have no header, FFmpeg guesses from the size and the first frames' bit rate.
    is_a_guess = container.format.name in ("mp3", "aac") and seconds * (stream.bit_rate or 0) / 8 < 1.01 * size
    return 0 if is_a_guess else seconds


def _resample(frames: Iterator[Any], rate: int, block: float) -> Iterator[Samples]:
    """Yield samples x channels in blocks, each of one format: joined recordings can change it."""
    import av

    for (_, _, _, channels), alike in itertools.groupby(frames, _format_of):
        resampler = av.AudioResampler("flt", rate=rate)
        resampled = itertools.chain.from_iterable(map(resampler.resample, itertools.chain(alike, [None])))
        arrays, count = list[Any](), 0
        for frame in itertools.chain(resampled, [None]):
            if frame is not None:
                arrays.append(frame.to_ndarray())
                count += frame.samples
            if count and (frame is None or count >= block):
                yield np.concatenate(arrays, axis=1).reshape(-1, channels)
                arrays, count = [], 0


def _format_of(frame: Any) -> tuple[str, str, int, int]:
    return frame.format.name, frame.layout.name, frame.rate, len(frame.layout.channels)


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
