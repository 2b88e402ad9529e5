"""Decode an ordinary JPEG straight to the array that a model's resizer takes, with the same pixels as `read_image`.

This saves copying the pixels into a Pillow image and out again. Any other file is left to `read_image`.
"""

import io
import os

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from shardrun.inputs.decode import libjpeg
from shardrun.inputs.decode.images import orientation_of, turn_upright
from shardrun.inputs.items import DecodedItem
from shardrun.item import Item

_USUAL_FILE, _LARGEST_FILE = 2**19, 2**28


def read_jpeg(item: Item, max_pixels: int, at_least: int | None = None) -> NDArray[np.uint8] | None:
    """Return the upright pixels as height x width x 4 bytes, of which the last is padding, or None."""
    if isinstance(item, DecodedItem):
        return item.padded_pixels(max_pixels)
    # A URL or a cell of bytes often has no name to go by.
    if not libjpeg.IS_INSTALLED or not (item.name.lower().endswith((".jpg", ".jpeg")) or item.row is not None):
        return None
    with item.open() as file:
        if not file.seekable():
            return None
        data = file.read(_USUAL_FILE)
        if len(data) == _USUAL_FILE:
            if file.seek(0, os.SEEK_END) > _LARGEST_FILE:
                return None
            file.seek(0)
            data = file.read()
    if (pixels := libjpeg.decode_ordinary(data, "RGBX", max_pixels, at_least)) is None:
        return None
    try:
        # Pillow reads a header in Python, so it is asked only if there is EXIF or XMP.
        orientation = orientation_of(JpegImageFile(io.BytesIO(data))) if libjpeg.has_metadata(data) else None
    except Exception:  # Pillow raises many exception types
        return None
    return np.asarray(turn_upright(Image.fromarray(pixels), orientation) if orientation not in (None, 1) else pixels)
