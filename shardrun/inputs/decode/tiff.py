"""Read a TIFF with tifffile, which knows every layout and type of sample. It unpacks them with imagecodecs."""

import math
import struct
from typing import Any, BinaryIO

import imagecodecs  # noqa: F401 (without it, tifffile raises the same errors as for a damaged file)
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags, Image

from shardrun.errors import ItemError
from shardrun.inputs.decode.request import ImageRequest, scaled, without_decoder_logs
from shardrun.util.logs import log

_UNCOMPRESSED, _DEFLATE = 1, (8, 32946)
_OTHER_LOSSLESS = (5, 32773, 34925, 50000)
"""These are LZW, PackBits, LZMA and Zstandard, which like deflate never unpack to more than a strip's size."""
_WHITE_IS_ZERO = 0
_MODES = {_WHITE_IS_ZERO: "L", 1: "L", 2: "RGB", 5: "CMYK"}
_INTERLEAVED, _PLANES = 1, 2
_PREMULTIPLIED, _ALPHA = 1, 2


@without_decoder_logs()
def read_tiff(file: BinaryIO, request: ImageRequest) -> Image.Image | None:
    """Return one page in 8 bits, or None if Pillow should read it."""
    file.seek(0)
    tiff = _open(file)
    if not tiff.pages:
        raise ValueError("it has no page")
    page: Any = tiff.pages[request.page or 0]
    if _is_for_pillow(page):
        return None
    _check(page, request)
    if page.compression == _UNCOMPRESSED and page.bitspersample == 8 * page.dtype.itemsize:
        page.databytecounts = _raw_sizes(page)  # some programs state wrong sizes
    elif not page.is_tiled:  # some programs pad the last strip to the full size, which tifffile allows only in a tile
        page.tilewidth, page.tilelength = page.imagewidth, page.rowsperstrip
    if page.imagedepth > 1 or _has_second_page(tiff):
        request.note_frames()
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    image = _to_image(planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2), page, request)
    image.getexif()[ExifTags.Base.Orientation] = page.tags.valueof(ExifTags.Base.Orientation, 1)
    return image


@without_decoder_logs()
def list_pages(file: BinaryIO, name: str) -> list[int]:
    """Return the indices of the file's pages. Its other images are thumbnails and masks."""
    try:
        pages: list[Any] = list((tiff := _open(file)).pages)
        file.seek(tiff.pages.next_page_offset or 0)
        if not pages or file.read(tiff.tiff.offsetsize) != bytes(tiff.tiff.offsetsize):
            raise ValueError("its list of pages has no end")
        return [at for at, page in enumerate(pages) if not (page.is_reduced or page.is_mask)] or [0]
    except (tifffile.TiffFileError, ValueError, IndexError, struct.error) as error:
        raise ItemError(f"{name} is cut off or damaged ({error}). Copy or export it again.") from None


def _open(file: BinaryIO) -> tifffile.TiffFile:
    """Open the file as a plain TIFF. For some microscopes' files, tifffile would read every page's header."""
    return tifffile.TiffFile(file, name="image", is_lsm=False, is_ndpi=False, is_scanimage=False)


def _is_for_pillow(page: Any) -> bool:
    """Pillow knows faxes, palettes and JPEG, and unpacks LZW faster, but it misreads some deep samples and planes."""
    if page.dtype not in (np.uint8, np.bool_):
        return False
    if page.planarconfig == _PLANES and page.samplesperpixel == 2:  # Pillow would lose the alpha, and show nothing
        return False
    if page.bitspersample != 8 or "PhotometricInterpretation" not in page.tags or not _is_supported(page):
        return True
    return page.compression in _OTHER_LOSSLESS and page.planarconfig == _INTERLEAVED


def _is_supported(page: Any) -> bool:
    return (
        page.compression in (_UNCOMPRESSED, *_DEFLATE, *_OTHER_LOSSLESS)
        and (page.planarconfig in (_INTERLEAVED, _PLANES) or page.samplesperpixel == 1)
        and page.photometric in _MODES
        and page.samplesperpixel >= len(_MODES[page.photometric])
        and page.dtype is not None
        and page.dtype.kind in "uif"
    )


def _check(page: Any, request: ImageRequest) -> None:
    if not _is_supported(page):
        raise ItemError(
            f"{request.name} is damaged, or a kind of TIFF that shardrun does not read.\n"
            "Save it as grey or RGB with no compression, or decode it in a handler's own load()."
        )
    request.check_size(page.imagewidth, page.imagelength)
    request.check_size(page.tilewidth, page.tilelength)
    if page.size > 4 * request.max_pixels:
        raise request.too_large(f"has {page.size:,} samples, which at four to a pixel is")
    sizes = page.dataoffsets if page.compression == _UNCOMPRESSED else page.databytecounts
    parts = list(zip(page.dataoffsets, sizes, strict=False))  # in a sparse file, both are 0 for an empty tile
    if len(parts) < math.prod(page.chunked) or any(bool(offset) != bool(size) for offset, size in parts):
        raise ValueError("some of its strips or tiles are missing")


def _raw_sizes(page: Any) -> tuple[int, ...]:
    """Return the bytes in each uncompressed strip or tile. A plane's last strip may be short."""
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
    colours, extras = request.to_8_bits(samples[..., : len(mode)], page.bitspersample), samples[..., len(mode) :]
    # An RGB image's one extra sample is its alpha even where the tag that says so is missing.
    kinds = page.extrasamples[: extras.shape[2]]
    if not kinds and mode == "RGB" and extras.shape[2] == 1:
        kinds = [_ALPHA]
    alpha_at = next((at for at, kind in enumerate(kinds) if kind in (_PREMULTIPLIED, _ALPHA)), None)
    if extras.shape[2] > (alpha_at is not None):
        message = "%s has %d channels. Of such files only the grey or colour ones are used, here the first %d."
        log.warning(message, request.name, samples.shape[2], len(mode), extra={"once": True})
    if page.tags.valueof("PhotometricInterpretation") == _WHITE_IS_ZERO:  # tifffile assumes it where there is no tag
        colours = 255 - colours
    image = Image.frombytes(mode, colours.shape[1::-1], colours.tobytes())
    if alpha_at is None:
        return image
    value_bits = page.bitspersample - 1 if samples.dtype.kind == "i" else page.bitspersample
    opaque = 1 if samples.dtype.kind == "f" else 2**value_bits - 1
    bands = (*image.convert("RGB").split(), Image.fromarray(scaled(extras[..., alpha_at], 0, opaque)))
    return Image.merge("RGBa" if kinds[alpha_at] == _PREMULTIPLIED else "RGBA", bands).convert("RGBA")
