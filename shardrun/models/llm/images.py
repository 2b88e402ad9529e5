"""An image as a data URL, showing what `read_image` shows: engines ignore EXIF, and know few formats."""

import base64
import io

from PIL import Image

from shardrun.inputs.decode.images import orientation_of, read_image
from shardrun.inputs.items import DecodedItem
from shardrun.item import Item

_LOSSY = ("JPEG", "MPO", "HEIF", "AVIF", "WEBP")


def data_url(item: Item, longest_side: int | None, max_pixels: int) -> str:
    """A sound, upright RGB JPEG or PNG goes as it is. Anything else is encoded anew, as JPEG only if it was lossy."""
    if isinstance(item, DecodedItem):  # a page has fine print, which JPEG would blur
        data, image, is_plain = b"", read_image(item, max_pixels=max_pixels), False
        kind = "JPEG" if "frame" in (item.part or ()) else "PNG"
    else:
        file = io.BytesIO(data := item.read_bytes())
        file.name = item.name
        image = read_image(file, max_pixels=max_pixels, at_least=longest_side)
        kind, is_plain = _as_stored(data, image.size)
    if longest_side and max(image.size) > longest_side:
        image.thumbnail((longest_side, longest_side), Image.Resampling.LANCZOS)
        is_plain = False
    if not is_plain:
        kind, image.info, buffer = "JPEG" if kind in _LOSSY else "PNG", {}, io.BytesIO()
        image.save(buffer, kind, quality=95, compress_level=1)
        data = buffer.getvalue()
    return f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}"


def _as_stored(data: bytes, size: tuple[int, int]) -> tuple[str, bool]:
    """The file's format, and whether any decoder will make of it what ours did."""
    try:
        with Image.open(io.BytesIO(data), formats=[each for each in (*_LOSSY, "PNG") if each in Image.OPEN]) as stored:
            is_rgb = stored.mode == "RGB" and not stored.has_transparency_data and stored.size == size
            kind = stored.format or ""
            return kind, kind in ("JPEG", "PNG") and is_rgb and orientation_of(stored) in (None, 1)
    except OSError:
        return "", False
