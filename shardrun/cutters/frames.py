"""`--frames`: a video's frames as items."""

import struct
import threading
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from shardrun.cutters.cutter import Cutter
from shardrun.errors import ItemError
from shardrun.formats.piece_file import Line
from shardrun.inputs.decode.hdr import HDR, tone_map
from shardrun.inputs.decode.images import turn_upright
from shardrun.inputs.decode.request import ImageRequest
from shardrun.inputs.decode.video import count_frames, read_frames
from shardrun.inputs.items import DecodedItem
from shardrun.inputs.split.splitter import Part

_ORIENTATIONS = {(-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5, (0, 1, -1, 0): 6}
_ORIENTATIONS |= {(0, -1, -1, 0): 7, (0, -1, 1, 0): 8}
"""EXIF's numbers, by the signs in a display matrix."""
_UNREAD_COLOURS = dict.fromkeys((8, 16, 17), "YCgCo") | dict.fromkeys((10, 13), "constant luminance")
_UNREAD_COLOURS |= {11: "YDzDx", 12: "a chroma-derived matrix", 14: "ICtCp", 15: "Dolby Vision's IPT"}
"""The matrices that FFmpeg cannot turn into RGB, by their numbers in H.273."""
_EXACT = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_own = threading.local()


class Frames(Cutter):
    name, skips_cheaply = "frame", True

    def __init__(self, every: float | str, max_pixels: int, threads: int) -> None:
        self._every = Fraction(0 if every == "all" else str(every))
        self._max_pixels = max_pixels
        self._threads = threads

    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        orientation = None
        for number, time, frame in read_frames(whole, self._every, start, self._max_pixels, self._threads):
            line, own_name = {"time": round(float(time), 6), "frame": number}, f"{name}, frame {number}"
            if frame is None:
                yield Part(line, ItemError(f"{own_name} is damaged, and cannot be decoded."))
            elif colours := _UNREAD_COLOURS.get(frame.colorspace):
                raise ItemError(f"{name} stores its colours as {colours}, which PyAV cannot read. Export it as BT.709.")
            else:
                orientation = orientation or _orientation_of(frame)
                yield Part(line, FrameItem(own_name, frame, orientation))

    def count(self, whole: Any, name: str) -> int:
        return count_frames(whole, self._every, self._threads)

    def find(self, whole: Any, name: str, line: Line) -> Part | None:
        return next(Frames("all", self._max_pixels, self._threads).cut(whole, name, line["frame"]), None)


def _orientation_of(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    scale = max(abs(a), abs(b), 1), max(abs(c), abs(d), 1)
    return _ORIENTATIONS.get((round(a / scale[0]), round(b / scale[0]), round(c / scale[1]), round(d / scale[1])), 1)


class FrameItem(DecodedItem):
    """A video's frame. It stays as the decoder gave it, in half the memory of RGB, until a loader thread asks."""

    def __init__(self, name: str, frame: Any, orientation: int) -> None:
        self.name, self._frame, self._orientation = name, frame, orientation
        self.nbytes = sum(plane.buffer_size for plane in frame.planes)
        if frame.colorspace == 3:  # a reserved number, which some encoders write for "unspecified"
            frame.colorspace = 2

    def image(self, request: ImageRequest) -> Image.Image:
        request.check_size((frame := self._frame).width, frame.height)
        if frame.color_trc in HDR:
            image = Image.fromarray(self._pixels("rgb24", _EXACT))
            image = image.filter(tone_map(frame.color_trc, frame.color_primaries))
        else:
            image = Image.fromarray(self._pixels("rgb24"))
        return turn_upright(image, self._orientation)

    def padded_pixels(self, max_pixels: int) -> NDArray[np.uint8] | None:
        if (
            self._orientation != 1
            or self._frame.color_trc in HDR
            or self._frame.width * self._frame.height > max_pixels
        ):
            return None
        return np.ascontiguousarray(self._pixels("rgba"))

    def _pixels(self, layout: str, how: Interpolation = Interpolation.BICUBIC) -> NDArray[np.uint8]:
        if not hasattr(_own, "reformatter"):  # setting one up costs as much as a small frame
            _own.reformatter = VideoReformatter()
        converted = _own.reformatter.reformat(self._frame, format=layout, interpolation=how, threads=1)
        pixels: NDArray[np.uint8] = converted.to_ndarray()
        return pixels
