"""Read a TIFF through tifffile, which knows every layout and type of sample, but few kinds of compression."""

import logging
import math
import struct
from contextvars import ContextVar
from typing import Any, BinaryIO

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image

from shardrun.errors import ItemError
from shardrun.inputs.decode.png import inflated_size
from shardrun.inputs.decode.request import ImageRequest, scaled
from shardrun.util.logs import log

_UNCOMPRESSED, _DEFLATE = 1, (8, 32946)
_WHITE_IS_ZERO = 0
_MODES = {_WHITE_IS_ZERO: "L", 1: "L", 2: "RGB", 5: "CMYK"}
_PREMULTIPLIED, _ALPHA = 1, 2
_MAX_SAFE_PACKED = 2**18
"""Deflate unpacks to at most 1,032 times the size. tifffile sets no limit, so a larger strip is measured first."""

_is_reading = ContextVar("is_reading", default=False)
# It logs each odd tag, without the file's name. A handler's own use of it is left as it is.
logging.getLogger("tifffile").addFilter(lambda record: not _is_reading.get())


def read_tiff(file: BinaryIO, request: ImageRequest) -> Image.Image | None:
    """One page in 8 bits, or None for a file that is left to Pillow."""
    token = _is_reading.set(True)
    try:
        file.seek(0)
        try:
            tiff = _open(file)
            page: Any = tiff.pages[request.page or 0]
        except (tifffile.TiffFileError, IndexError):
            return None
        if not _is_supported(page):
            return None
        _check(page, file, request)
        if page.compression == _UNCOMPRESSED:  # some programs get these wrong, and the pixels' size says the same
            page.databytecounts = _raw_sizes(page)
        if page.imagedepth > 1 or _has_second_page(tiff):
            request.note_frames()
        planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        image = _to_image(planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2), page, request)
        image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof(ExifTags.Base.Orientation, 1)
        return image
    finally:
        _is_reading.reset(token)


def list_pages(file: BinaryIO, name: str) -> list[int]:
    """The places of its pages among its images, of which some may be thumbnails or masks."""
    token = _is_reading.set(True)
    try:
        pages: list[Any] = list((tiff := _open(file)).pages)
        file.seek(tiff.pages.next_page_offset or 0)
        if not pages or file.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
            raise ValueError("its list of pages has no end")
        return [at for at, page in enumerate(pages) if not (page.is_reduced or page.is_mask)] or [0]
    except (tifffile.TiffFileError, ValueError, IndexError, struct.error) as error:
        raise ItemError(f"{name} is cut off or damaged ({error}). Copy or export it again.") from None
    finally:
        _is_reading.reset(token)


def _open(file: BinaryIO) -> tifffile.TiffFile:
    """For some microscopes' files, it would otherwise read every page's header."""
    return tifffile.TiffFile(file, name="image", is_lsm=False, is_ndpi=False, is_scanimage=False)


def _is_supported(page: Any) -> bool:
    return (
        page.compression in (_UNCOMPRESSED, *_DEFLATE)
        and page.predictor in (1, 2)
        and page.planarconfig in (1, 2)
        and "PhotometricInterpretation" in page.tags
        and page.photometric in _MODES
        and page.samplesperpixel >= len(_MODES[page.photometric])
        and page.dtype is not None
        and page.dtype.kind in "uif"
        and page.bitspersample == 8 * page.dtype.itemsize
    )


def _check(page: Any, file: BinaryIO, request: ImageRequest) -> None:
    request.check_size(page.imagewidth, page.imagelength)
    if page.size > 4 * request.max_pixels:
        raise request.too_large(f"has {page.size:,} samples, which at four to a pixel is")
    sizes = page.databytecounts if page.compression in _DEFLATE else page.dataoffsets
    parts = list(zip(page.dataoffsets, sizes, strict=False))  # in a sparse file, both are 0 for an empty tile
    if len(parts) < math.prod(page.chunked) or any(bool(offset) != bool(size) for offset, size in parts):
        raise ValueError("some of its strips or tiles are missing")
    request.check_size(page.tilewidth, page.tilelength)
    most = max(2 * math.prod(page.chunks) * page.dtype.itemsize, 1032 * _MAX_SAFE_PACKED)
    for offset, count in parts:
        if page.compression in _DEFLATE and 1032 * count > most:
            file.seek(offset)
            if inflated_size([file.read(count)], most) >= most:
                raise ValueError("a strip unpacks to far more than its pixels")


def _raw_sizes(page: Any) -> tuple[int, ...]:
    """The bytes in each uncompressed strip or tile. A plane's last strip may be short."""
    full = math.prod(page.chunks) * page.dtype.itemsize
    sizes = [full] * math.prod(page.chunked)
    if not page.is_tiled and (rows := page.imagelength % page.rowsperstrip):
        strips = -(-page.imagelength // page.rowsperstrip)
        sizes[strips - 1 :: strips] = [full // page.rowsperstrip * rows] * (len(sizes) // strips)
    return tuple(size if offset else 0 for offset, size in zip(page.dataoffsets, sizes, strict=False))


def _has_second_page(tiff: tifffile.TiffFile) -> bool:
    try:
        return tiff.pages[1] is not None
    except (tifffile.TiffFileError, IndexError):
        return False


def _to_image(samples: NDArray[Any], page: Any, request: ImageRequest) -> Image.Image:
    mode = _MODES[page.photometric]
    colours, extras = request.to_8_bits(samples[..., : len(mode)]), samples[..., len(mode) :]
    # An RGB image's one extra sample is its alpha even where the tag that says so is missing.
    kinds = list(page.extrasamples or [_ALPHA] * (mode == "RGB" and extras.shape[2] == 1))[: extras.shape[2]]
    alpha_at = next((at for at, kind in enumerate(kinds) if kind in (_PREMULTIPLIED, _ALPHA)), None)
    if extras.shape[2] > (alpha_at is not None):
        message = "%s has %d channels. Of such files only the grey or colour ones are used, here the first %d."
        log.warning(message, request.name, samples.shape[2], len(mode), extra={"once": True})
    if page.photometric == _WHITE_IS_ZERO:
        colours = 255 - colours
    image = Image.frombytes(mode, colours.shape[1::-1], colours.tobytes())
    if alpha_at is None:
        return image
    opaque = 1 if samples.dtype.kind == "f" else np.iinfo(samples.dtype).max
    bands = (*image.convert("RGB").split(), Image.fromarray(scaled(extras[..., alpha_at], 0, opaque)))
    return Image.merge("RGBa" if kinds[alpha_at] == _PREMULTIPLIED else "RGBA", bands).convert("RGBA")
