"""Resize part of an image as Pillow does, with vector instructions where cykooz.resizer is installed."""

import numpy as np
from PIL import Image

from shardrun.models.network import Array

try:
    import cykooz_resizer as simd
except ImportError:  # it has no wheel for this platform
    simd = None

Box = tuple[float, float, float, float]

_SAME_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}


def resize_part(image: Image.Image, box: Box, size: tuple[int, int], interpolation: str) -> Array:
    """Return the pixels of `box` at `size`, both as Pillow gives them: x first.

    It goes across and then down, as Pillow does with a whole image. The other order rounds a fifth of the values the
    other way, which is enough to move a score by 0.01.
    """
    (x0, y0, x1, y1), (width, height) = box, size
    shrinks = x1 - x0 > width and y1 - y0 > height  # a small image takes no time, and enlarging differs at the edges
    if simd is None or not shrinks or image.mode == "L" or interpolation not in _SAME_FILTERS:
        resample = Image.Resampling[interpolation.upper()]
        if image.height > image.width:  # given a tall image and a box, Pillow would swap its two passes
            image, x0, x1 = image.resize((width, image.height), resample, (x0, 0, x1, image.height)), 0, width
        return to_array(image.resize(size, resample, (x0, y0, x1, y1)))
    # Through bytes, and not its way into Pillow's own memory, whose layout changes between releases.
    padded = simd.PixelType.U8x4  # four bytes a pixel fill its vectors, and resize in half the time of three
    pixels, resizer = simd.ImageData(*image.size, padded, image.tobytes("raw", "RGBX")), simd.Resizer()
    method = simd.ResizeAlg.convolution(simd.FilterType[_SAME_FILTERS[interpolation]])
    for to, part in (((width, image.height), (x0, 0, x1 - x0, image.height)), (size, (0, y0, width, y1 - y0))):
        source, pixels = pixels, simd.ImageData(*to, padded)
        resizer.resize(source, pixels, simd.ResizeOptions(method, use_alpha=False, crop_box=_inside(part, source)))
    return to_array(Image.frombuffer("RGBX", size, pixels.get_buffer(), "raw", "RGBX", 0, 1))


def to_array(image: Image.Image) -> Array:
    """The pixels of an image in the mode L, RGB or RGBX, without the padding."""
    if image.mode != "RGBX":
        return np.asarray(image)
    return np.frombuffer(image.tobytes("raw", "RGB"), np.uint8).reshape(image.height, image.width, 3)


def _inside(part: Box, image: "simd.ImageData") -> "simd.CropBox":
    """Rounding can take a box that ends at the edge a hair past it, which would be refused."""
    left, top, width, height = part
    if left + width > image.width or top + height > image.height:
        width, height = width * (1 - 1e-12), height * (1 - 1e-12)
    return simd.CropBox(left, top, width, height)
