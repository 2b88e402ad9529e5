"""Thumbnails, coloured masks and pictures of arrays, as data URLs. All are re-encoded, so no metadata survives."""

import base64
import colorsys
import io
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from shardrun.inputs.decode.images import read_image
from shardrun.item import Item
from shardrun.report.labels import Prediction

SIDE = 360
_MAX_PIXELS = 120_000_000
_MAX_MASK_VALUES = 32
_LEGEND = 6
_BARS = 128


class Class(NamedTuple):
    number: int
    colour: str | None
    share: float


def thumbnail(source: bytes | Item, predictions: Sequence[Prediction] = ()) -> Image.Image:
    """Make a thumbnail and draw the predictions' boxes on it. Only an image with boxes is decoded at full size."""
    boxes = [(each.label, each.box) for each in predictions if each.box]
    image = read_image(source, max_pixels=_MAX_PIXELS, at_least=None if boxes else SIDE)
    width = image.width
    image.thumbnail((SIDE, SIDE))
    for label, box in boxes:
        left, top, right, low = (min(max(each * image.width / width, -1), SIDE + 1) for each in box)
        corners = min(left, right), min(top, low), max(left, right), max(top, low)
        ImageDraw.Draw(image).rectangle(corners, outline=_colour(1 + zlib.crc32(ascii(label).encode()) % 999), width=3)
    return image


def data_url(image: Image.Image) -> str:
    image.save(buffer := io.BytesIO(), "JPEG", quality=82)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def read_mask(data: bytes, is_mask: bool) -> Any:
    """Return a PNG's classes at the size of a thumbnail, or None if it is more likely a picture."""
    if not data.startswith(b"\x89PNG"):
        return None
    with Image.open(io.BytesIO(data), formats=["PNG"]) as image:
        if image.mode not in ("1", "L", "P", "I", "I;16") or image.width * image.height > _MAX_PIXELS:
            return None
        scale = min(1.0, SIDE / max(image.size))
        size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
        classes = np.asarray(image.resize(size, Image.Resampling.NEAREST)).astype(np.int64)
    return classes if is_mask or len(np.unique(classes)) <= _MAX_MASK_VALUES else None


def overlay(classes: Any, photo: Image.Image | None) -> tuple[Image.Image, list[Class]]:
    """Colour every class but 0, over the photo if the two have one shape. The largest classes make the legend."""
    numbers, where, counts = np.unique(classes, return_inverse=True, return_counts=True)
    colours = np.array([_colour(int(number)) for number in numbers], np.uint8)
    image = Image.fromarray(colours[where.reshape(classes.shape)])
    if photo and abs(photo.width / photo.height * image.height / image.width - 1) < 0.03:
        opacity = Image.fromarray(np.where(classes, 150, 0).astype(np.uint8))
        image, opacity = (each.resize(photo.size, Image.Resampling.NEAREST) for each in (image, opacity))
        image = Image.composite(image, photo.convert("L").convert("RGB"), opacity)
    legend = [
        Class(int(numbers[at]), f"#{colours[at].tobytes().hex()}" if numbers[at] else None, counts[at] / classes.size)
        for at in np.argsort(-counts, kind="stable")[:_LEGEND]
    ]
    return image, legend


def heat_map(grid: Any) -> Image.Image:
    """Draw a two-dimensional array in grey, from black at its minimum to white at its maximum."""
    step = max(1, max(grid.shape) // SIDE)
    return Image.fromarray((255 * _normalised(grid[::step, ::step])).astype(np.uint8))


def profile(vector: Any) -> str:
    """Return an SVG path of a vector's first values as bars, in a box of 128 by 32."""
    heights = 32 - 32 * _normalised(np.append(vector[:_BARS], 0))
    width, zero = _BARS / (len(heights) - 1), heights[-1]
    bars = (f"M{at * width:.1f},{zero:.1f}V{y:.1f}h{0.8 * width:.1f}V{zero:.1f}z" for at, y in enumerate(heights[:-1]))
    return "".join(bars)


def _normalised(array: Any) -> Any:
    values = np.nan_to_num(array.astype(np.float64), nan=0, posinf=0, neginf=0) / 2  # halved, so no range overflows
    return (values - values.min()) / (np.ptp(values) or 1)


def _colour(number: int) -> tuple[int, ...]:
    """Return a class's colour. Hues advance by the golden ratio, so that neighbouring numbers look different."""
    rgb = colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.8, 0.95) if number else (0.1, 0.1, 0.1)
    return tuple(round(255 * part) for part in rgb)
