"""Decode an image file to upright 8-bit RGB, or raise an error naming it.

`import shardrun` loads this module, so Pillow, NumPy and the decoders are imported where they are used.
"""

from __future__ import annotations

import errno
import functools
import io
import math
import os
import threading
import warnings
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, BinaryIO

from shardrun.errors import ItemError, ShardrunError, UsageError
from shardrun.inputs.items import MAX_PIXELS as MAX_PIXELS
from shardrun.inputs.items import DecodedItem
from shardrun.item import Item

if TYPE_CHECKING:
    from PIL.Image import Image

    from shardrun.inputs.decode.request import ImageRequest

_EXTENSIONS = "jpg jpeg jpe jfif mpo png apng webp tif tiff bmp gif ppm pgm pbm pnm jp2 avif heic heif"
IMAGE_GLOBS = tuple(f"*.{extension}" for extension in _EXTENSIONS.split())

_EXIF_ORIENTATION = 274
_setup_lock = threading.Lock()


def read_image(
    source: Item | str | os.PathLike[str] | bytes | BinaryIO,
    *,
    max_pixels: int = MAX_PIXELS,
    at_least: int | None = None,
    value_range: tuple[float, float] | None = None,
) -> Image:
    """Decode an item, a path, bytes or a binary file into an upright 8-bit RGB image. Safe to call from many threads.

    Transparency is laid over white, ICC profiles are ignored, and of several frames the first is used.

    `at_least` lets the JPEG decoder shrink by 2, 4 or 8 while the shorter side stays at least that long.
    `value_range` gives the values of black and white in an image of more than 8 bits. Float images need it.

    Raises `ItemError` for what is wrong with the content, and `OSError` when the file cannot be read at all.
    """
    from shardrun.inputs.decode.request import ImageRequest

    if value_range is not None and not (-math.inf < value_range[0] < value_range[1] < math.inf):
        raise ValueError(f"value_range must be (black, white) with black below white, not {value_range!r}")
    if isinstance(source, DecodedItem):
        return _to_rgb(source.image(ImageRequest(source.name, max_pixels, at_least, value_range)))
    name, opened = _open_source(source)
    with opened as file:
        return decode_file(file, ImageRequest(name, max_pixels, at_least, value_range))


def decode_file(file: BinaryIO, request: ImageRequest) -> Image:
    from shardrun.inputs.decode.pillow import decode_image

    _set_up_pillow(request.max_pixels)
    try:
        image = decode_image(file if file.seekable() else io.BytesIO(file.read()), request)
        return turn_upright(_to_rgb(image), orientation_of(image))
    except (ShardrunError, MemoryError):
        raise
    except ImportError as error:
        raise UsageError(f"A library that decodes images cannot be loaded: {error}. Install shardrun again.") from error
    except Exception as error:  # the parsers raise many types on bad data
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # the storage failed; EINVAL is a seek to an offset that a damaged file gave
        raise ItemError(f"{request.name} is cut off or damaged ({error}). Copy or export it again.") from error


def _open_source(source: Item | str | os.PathLike[str] | bytes | BinaryIO) -> tuple[str, AbstractContextManager[Any]]:
    if isinstance(source, Item):
        return source.name, source.open()
    if isinstance(source, str | os.PathLike):
        return os.fsdecode(source), open(source, "rb")
    if isinstance(source, bytes | bytearray | memoryview):
        return "The image", io.BytesIO(source)
    name = getattr(source, "name", None)
    return name if isinstance(name, str) else "The image", nullcontext(source)


@functools.cache
def _set_up_pillow(max_pixels: int) -> None:
    from PIL import Image

    with _setup_lock:
        # `Image.open` loads plugins lazily, and a thread that races the loading fails to identify a good file.
        Image.preinit()
        Image.init()
        # Pillow's own limit is one global. It is raised, not removed, so it still guards other callers.
        if Image.MAX_IMAGE_PIXELS is not None:
            Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, max_pixels)
        warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def _to_rgb(image: Image) -> Image:
    import PIL.Image

    if image.has_transparency_data:
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        canvas = PIL.Image.new("RGB", image.size, "white")
        canvas.paste(layer, mask=layer)
        return canvas
    return image if image.mode == "RGB" else image.convert("RGB")


def orientation_of(image: Image) -> object:
    """Return the EXIF orientation, or None. Call it after decoding, since Pillow turns a TIFF itself."""
    try:
        return image.getexif().get(_EXIF_ORIENTATION)
    except Exception:  # viewers show a photo with damaged EXIF as it is stored
        return None


def turn_upright(image: Image, orientation: object) -> Image:
    from PIL import ImageOps

    if orientation not in range(2, 9):
        return image
    image.info = {}  # Pillow would write the other EXIF tags again, and fails on damaged ones
    image.getexif()[_EXIF_ORIENTATION] = orientation
    return ImageOps.exif_transpose(image)
