"""Resize part of an image as Pillow does, with vector instructions where cykooz.resizer is installed."""

import functools
import math

import numpy as np
from PIL import Image

from shardrun.models.network import Array

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for this platform
    simd = None

Box = tuple[float, float, float, float]

_SAME_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
_REACH = {"nearest": 1, "box": 1, "bilinear": 1, "hamming": 1, "bicubic": 2, "lanczos": 3}
"""How far a filter looks to either side, in pixels of the smaller image."""


def resize_part(pixels: Array, box: Box, size: tuple[int, int], interpolation: str) -> Array:
    """Return the pixels of `box` at `size`, both as Pillow gives them: x first.

    It goes across and then down, as Pillow does with a whole image. The other order rounds a fifth of the values the
    other way, which is enough to move a score by 0.01.
    """
    (x0, y0, x1, y1), (width, height) = box, size
    across, down = (x1 - x0) / width, (y1 - y0) / height
    reach = _REACH[interpolation] * max(across, down, 1) + 1
    left, top = max(0, int(x0 - reach)), max(0, int(y0 - reach))
    pixels = pixels[top : math.ceil(y1 + reach), left : math.ceil(x1 + reach)]  # no other pixel is looked at
    box = (x0 - left, y0 - top, x1 - left, y1 - top)
    # A small image takes no time, and enlarging differs at the edges.
    if simd and min(across, down) > 1 and pixels.ndim == 3 and interpolation in _SAME_FILTERS:
        return unpadded(_with_vectors(pixels, box, size, interpolation))
    return _with_pillow(Image.fromarray(unpadded(pixels)), box, size, Image.Resampling[interpolation.upper()])


def unpadded(pixels: Array) -> Array:
    """Drop the fourth byte of each pixel, if it has one."""
    if pixels.shape[2:] != (4,):
        return pixels
    packed = np.empty((*pixels.shape[:2], 3), np.uint8)
    for channel in range(3):  # in one assignment, NumPy's inner loop would run over three bytes
        packed[:, :, channel] = pixels[:, :, channel]
    return packed


def _with_pillow(image: Image.Image, box: Box, size: tuple[int, int], resample: Image.Resampling) -> Array:
    (x0, y0, x1, y1), width = box, size[0]
    if image.height > image.width:  # given a tall image and a box, Pillow would swap its two passes
        image, x0, x1 = image.resize((width, image.height), resample, (x0, 0, x1, image.height)), 0, width
    return np.asarray(image.resize(size, resample, (x0, y0, x1, y1)))


def _with_vectors(pixels: Array, box: Box, size: tuple[int, int], interpolation: str) -> Array:
    (x0, y0, x1, y1), (width, height), (rows, columns, channels) = box, size, pixels.shape
    kind = simd.PixelType.U8x4 if channels == 4 else simd.PixelType.U8x3  # four fill a vector, and take half the time
    lines = pixels.reshape(rows, -1).view(f"V{columns * channels}")  # or NumPy may copy a crop byte by byte
    image, resizer = simd.ImageData(columns, rows, kind, lines.tobytes()), simd.Resizer()
    for to, part in (((width, rows), (x0, 0, x1 - x0, rows)), (size, (0, y0, width, y1 - y0))):
        source, image, options = image, simd.ImageData(*to, kind), _options(interpolation).copy()
        options.crop_box = _inside(part, source)
        resizer.resize(source, image, options)
    return np.frombuffer(image.get_buffer(), np.uint8).reshape(height, width, channels)


@functools.cache
def _options(interpolation: str) -> "simd.ResizeOptions":
    return simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType[_SAME_FILTERS[interpolation]]), False)


def _inside(part: Box, image: "simd.ImageData") -> "simd.CropBox":
    """Rounding can take a box that ends at the edge a hair past it, which would be refused."""
    left, top, width, height = part
    if left + width > image.width or top + height > image.height:
        width, height = width * (1 - 1e-12), height * (1 - 1e-12)
    return simd.CropBox(left, top, width, height)
