"""Thumbnails, coloured masks and pictures of arrays, as data URLs. All are re-encoded, so no metadata survives."""

import base64
import colorsys
import io
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from shardrun.errors import ItemError
from shardrun.inputs.decode.images import read_image
from shardrun.item import Item
from shardrun.report.labels import Box, Prediction

SIDE = 360
_MAX_PIXELS = 120_000_000
_MAX_MASK_VALUES = 32
_LEGEND = 6
_BARS = 128
_MOST_BOXES = 300


class Class(NamedTuple):
    number: int
    colour: str | None
    share: float


class DrawnBox(NamedTuple):
    """A box on a picture. The page draws it, so that its label is sharp, and in any script."""

    prediction: Prediction
    colour: str
    edges: Box
    """In per cent of the picture's sides."""


def thumbnail(
    source: bytes | Item, predictions: Sequence[Prediction] = (), crop: Box | None = None
) -> tuple[Image.Image, list[DrawnBox]]:
    """Make a thumbnail of an image or a part of it. Only for boxes or a part is the image decoded at full size."""
    boxes = [(each, each.box) for each in predictions if each.box][:_MOST_BOXES]
    image = read_image(source, max_pixels=_MAX_PIXELS, at_least=None if boxes or crop else SIDE)
    if crop:
        left, top, right, low = map(round, _in_pixels(crop, image))
        if left == right or top == low:
            raise ItemError(f"Its box covers nothing of the image, which is {image.width} by {image.height} pixels.")
        image = image.crop((left, top, right, low))
    marks = []
    for each, box in boxes:
        colour = bytes(_colour(1 + zlib.crc32(ascii(each.label).encode()) % 999)).hex()
        edges = (round(100 * at / side, 1) for at, side in zip(_in_pixels(box, image), image.size * 2, strict=True))
        marks.append(DrawnBox(each, f"#{colour}", tuple(edges)))
    image.thumbnail((SIDE, SIDE))
    return image, marks


def _in_pixels(box: Box, image: Image.Image) -> Box:
    """Return the part of a box that is inside the image. One with no edge beyond 1 is in shares of its sides."""
    edges = zip(box, image.size * 2, strict=True)
    return tuple(min(max(at * side if max(box) <= 1 else at, 0), side) for at, side in edges)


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
