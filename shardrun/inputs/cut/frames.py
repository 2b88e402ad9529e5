"""`--frames`: a video's frames as items."""

import struct
import threading
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from shardrun.errors import ItemError
from shardrun.inputs.cut.cutter import PartCutter
from shardrun.inputs.decode.images import turn_upright
from shardrun.inputs.decode.request import ImageRequest
from shardrun.inputs.decode.video import read_frames
from shardrun.inputs.items import DecodedItem
from shardrun.inputs.split.splitter import Part

_ORIENTATIONS = {(-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5, (0, 1, -1, 0): 6}
_ORIENTATIONS |= {(0, -1, -1, 0): 7, (0, -1, 1, 0): 8}
"""EXIF's numbers, by the signs in a display matrix."""
_own = threading.local()


class Frames(PartCutter):
    key, can_skip = ("frame",), True

    def __init__(self, every: float | str, max_pixels: int, threads: int) -> None:
        self._every = Fraction(0 if every == "all" else str(every))
        self._max_pixels = max_pixels
        self._threads = threads

    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        orientation = None
        for number, time, frame in read_frames(whole, self._every, start, self._max_pixels, self._threads):
            line, own_name = {"time": round(float(time), 6), "frame": number}, f"{name}, frame {number}"
            if frame is None or frame.is_corrupt:
                yield Part(line, ItemError(f"{own_name} is damaged, and cannot be decoded."))
            else:
                orientation = orientation or _orientation_of(frame)
                yield Part(line, FrameItem(own_name, frame, orientation))


def _orientation_of(frame: Any) -> int:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    scale = max(abs(a), abs(b), 1), max(abs(c), abs(d), 1)
    return _ORIENTATIONS.get((round(a / scale[0]), round(b / scale[0]), round(c / scale[1]), round(d / scale[1])), 1)


class FrameItem(DecodedItem):
    """It stays as the decoder gave it, in half the memory of RGB, until a loader thread asks."""

    def __init__(self, name: str, frame: Any, orientation: int) -> None:
        self.name, self._frame, self._orientation = name, frame, orientation
        self.nbytes = sum(plane.buffer_size for plane in frame.planes)

    def image(self, request: ImageRequest) -> Image.Image:
        request.check_size(self._frame.width, self._frame.height)
        return turn_upright(Image.fromarray(self._pixels("rgb24")), self._orientation)

    def padded_pixels(self, max_pixels: int) -> NDArray[np.uint8] | None:
        if self._orientation != 1 or self._frame.width * self._frame.height > max_pixels:
            return None
        return np.ascontiguousarray(self._pixels("rgba"))

    def _pixels(self, layout: str) -> NDArray[np.uint8]:
        if not hasattr(_own, "reformatter"):  # setting one up costs as much as a small frame
            _own.reformatter = VideoReformatter()
        converted = _own.reformatter.reformat(self._frame, format=layout, interpolation="BICUBIC", threads=1)
        pixels: NDArray[np.uint8] = converted.to_ndarray()
        return pixels
