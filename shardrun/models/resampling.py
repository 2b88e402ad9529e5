"""Resize part of an image as Pillow does, with vector instructions where cykooz.resizer is installed.

Nothing here copies pixels while it holds the GIL: the resizer reads and writes NumPy's memory directly.
"""

import functools
import math
import threading

import numpy as np
import PIL
from PIL import Image

from shardrun.models.network import Array, Box

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for this platform
    simd = None

# The resizer reads Pillow's C struct for an image, so it is given only those of releases that it was tested with.
if not 11 <= int(PIL.__version__.partition(".")[0]) <= 13:
    simd = None

_SAME_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}
REACH = {"nearest": 1, "box": 1, "bilinear": 1, "hamming": 1, "bicubic": 2, "lanczos": 3}
"""How far a filter looks to either side, in pixels of the smaller image."""

_own = threading.local()


def resize_part(pixels: Array, box: Box, size: tuple[int, int], interpolation: str) -> Array:
    """Return the pixels of `box` at `size`, both as Pillow gives them: x first. The result may be a view.

    It goes across and then down, as Pillow does with a whole image. The other order rounds a fifth of the values the
    other way, which is enough to move a score by 0.01.
    """
    # Enlarging differs at the edges.
    shrinks = box[2] - box[0] > size[0] and box[3] - box[1] > size[1]
    if simd and shrinks and pixels.ndim == 3 and interpolation in _SAME_FILTERS:
        return _with_vectors(pixels, box, size, interpolation)
    pixels, box = trimmed(pixels, box, size, interpolation)
    return _with_pillow(as_image(pixels), box, size, Image.Resampling[interpolation.upper()])


def trimmed(pixels: Array, box: Box, size: tuple[int, int], interpolation: str) -> tuple[Array, Box]:
    """Return a view of the pixels that the filter looks at, and the box within those."""
    (x0, y0, x1, y1), (width, height) = box, size
    reach = REACH[interpolation] * max((x1 - x0) / width, (y1 - y0) / height, 1) + 1
    left, top = max(0, int(x0 - reach)), max(0, int(y0 - reach))
    return pixels[top : math.ceil(y1 + reach), left : math.ceil(x1 + reach)], (x0 - left, y0 - top, x1 - left, y1 - top)


def unpadded(pixels: Array) -> Array:
    """A view without the fourth byte of each pixel, if it has one."""
    return pixels[:, :, :3] if pixels.ndim == 3 else pixels


def as_image(pixels: Array) -> Image.Image:
    """Grey, RGB, or RGBX if each pixel has a fourth byte."""
    return _shared(np.ascontiguousarray(pixels), "RGBX") if pixels.shape[2:] == (4,) else Image.fromarray(pixels)


def _shared(pixels: Array, mode: str) -> Image.Image:
    return Image.frombuffer(mode, (pixels.shape[1], pixels.shape[0]), pixels, "raw", mode, 0, 1)


def _with_pillow(image: Image.Image, box: Box, size: tuple[int, int], resample: Image.Resampling) -> Array:
    (x0, y0, x1, y1), width = box, size[0]
    if image.height > image.width:  # given a tall image and a box, Pillow would swap its two passes
        image, x0, x1 = image.resize((width, image.height), resample, (x0, 0, x1, image.height)), 0, width
    return unpadded(np.asarray(image.resize(size, resample, (x0, y0, x1, y1))))


def _with_vectors(pixels: Array, box: Box, size: tuple[int, int], interpolation: str) -> Array:
    (x0, y0, x1, y1), (width, height), (rows, columns, channels) = box, size, pixels.shape
    reach = REACH[interpolation] * (y1 - y0) / height + 1
    top, bottom = max(0, int(y0 - reach)), min(rows, math.ceil(y1 + reach))
    # CMYK is the one mode of four bytes, none of them alpha, that both libraries will share.
    if channels == 4:
        source = _shared(np.ascontiguousarray(pixels[top:bottom]), "CMYK")
    else:
        source = Image.fromarray(pixels[top:bottom])
    narrow = Image.new(source.mode, (width, bottom - top), None)
    result = np.empty((height, width, 4), np.uint8)
    if not hasattr(_own, "resizer"):
        _own.resizer = simd.Resizer()
    options = _options(interpolation).copy()
    options.crop_box = simd.CropBox(x0, 0, _within(x0, x1, columns), bottom - top)
    _own.resizer.resize_pil(source, narrow, options)
    options.crop_box = simd.CropBox(0, y0 - top, width, _within(y0 - top, y1 - top, bottom - top))
    _own.resizer.resize_pil(narrow, _shared(result, "CMYK" if channels == 4 else "RGBA"), options)
    return result[:, :, :3]


@functools.cache
def _options(interpolation: str) -> "simd.ResizeOptions":
    return simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType[_SAME_FILTERS[interpolation]]), False)


def _within(start: float, end: float, limit: int) -> float:
    """The length from `start` to `end`. Rounding can take it a hair past the edge, which would be refused."""
    return (end - start) * (1 - 1e-12) if start + (end - start) > limit else end - start
