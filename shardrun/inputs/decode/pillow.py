"""Decode a file to a Pillow image of 8 bits a sample, around what Pillow alone would refuse, hide or get wrong."""

import io
import sys
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, UnidentifiedImageError

from shardrun.errors import ItemError, missing_extra
from shardrun.inputs.decode import libjpeg, png
from shardrun.inputs.decode.request import ImageRequest
from shardrun.util.logs import log

_JPEG, TIFF_SIGNATURES = b"\xff\xd8\xff", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_KINDS = {b"\xff\xd8": "JPEG", b"\x89PNG": "PNG", b"GIF8": "GIF", **dict.fromkeys(TIFF_SIGNATURES, "TIFF")}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TIFF_BITS, _TIFF_PHOTOMETRIC, _TIFF_PLANAR, _TIFF_SAMPLE_FORMAT = 258, 262, 284, 339
_SWAPPED_TWICE = {"F;32BF": "F;32NF", "I;32BS": "I;32NS", "I;16BS": "I;16NS"}
"""libtiff has put these in the machine's byte order, and Pillow would swap them again."""
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def decode_image(file: BinaryIO, request: ImageRequest) -> Image.Image:
    """The image is as it is stored, with its orientation in its EXIF."""
    file.seek(0)
    head = file.read(8)
    if head.startswith(TIFF_SIGNATURES):
        from shardrun.inputs.decode.tiff import read_tiff

        if (image := read_tiff(file, request)) is not None:
            return image
    elif head.startswith((_JPEG, png.SIGNATURE)):
        file.seek(0)
        return _jpeg(file.read(), request) if head.startswith(_JPEG) else _png(file.read(), request)
    return _in_8_bits(*_load(file, request), file, request)


def _jpeg(data: bytes, request: ImageRequest) -> Image.Image:
    info = {}
    try:
        info = _identify(io.BytesIO(data), request).info
        if (pixels := libjpeg.decode_ordinary(data, "RGB", request.max_pixels, request.at_least)) is not None:
            ordinary = Image.fromarray(pixels)
            ordinary.info = info
            return ordinary
        image, _ = _load(io.BytesIO(data), request)
    except MemoryError:
        raise
    except Exception:  # it may be for the metadata or the end marker alone
        bare, exif = libjpeg.bare_jpeg(data)
        image, _ = _load(io.BytesIO(bare), request)
        image.info = {"exif": exif, **info}
    if not ImageFile.LOAD_TRUNCATED_IMAGES:
        libjpeg.check_jpeg(data, request.name, lambda c: _load(io.BytesIO(c), request)[0].tobytes() == image.tobytes())
    return image


def _png(data: bytes, request: ImageRequest) -> Image.Image:
    try:
        image, raw_mode = _load(io.BytesIO(data), request)
    except MemoryError:
        raise
    except Exception:  # it may be for the metadata alone
        data, info = png.bare_png(data)
        image, raw_mode = _load(io.BytesIO(data), request)
        image.info.update(info)
    if not ImageFile.LOAD_TRUNCATED_IMAGES:
        png.check_png(data, image)
    return _in_8_bits(image, raw_mode, io.BytesIO(data), request)


def _identify(file: BinaryIO, request: ImageRequest) -> ImageFile.ImageFile:
    """Read the header only, so that a huge or non-image file is cheap to reject."""
    try:
        try:
            image = Image.open(file)
        except UnidentifiedImageError:
            image = _identify_rare(file, request.name)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise request.too_large("has") from None
    if image.format == "EPS":  # Pillow would hand it to Ghostscript, and PostScript is a program
        raise ItemError(
            f"{request.name} is PostScript, not an image. Convert it to PNG, or leave it out with --exclude."
        )
    if request.page:
        image.seek(request.page)
    request.check_size(*image.size)
    return image


def _identify_rare(file: BinaryIO, name: str) -> ImageFile.ImageFile:
    """Open a HEIC file, or say why Pillow cannot identify this file."""
    file.seek(0)
    head = file.read(32)
    if head[4:8] == b"ftyp" and head[8:12] in _HEIF_BRANDS:
        try:
            from pillow_heif import HeifImageFile
        except ImportError:
            raise ItemError(str(missing_extra(f"{name} is a HEIC image, which", "heic"))) from None
        file.seek(0)
        image: ImageFile.ImageFile = HeifImageFile(file)
        return image
    if not head:
        raise ItemError(f"{name} is empty. Copy it again, or leave it out with --exclude.")
    for signature, kind in _KINDS.items():
        if head.startswith(signature):
            raise _unreadable(name, kind)
    raise ItemError(f"{name} is not an image: it begins with {head[:16]!r}. Leave it out with --exclude.")


def _unreadable(name: str, kind: str) -> ItemError:
    convert = "save it with no compression, " * (kind == "TIFF")
    return ItemError(
        f"{name} is cut off, damaged, or a kind of {kind} that Pillow does not read.\n"
        f"Copy it again, {convert}or decode it in a handler's own load()."
    )


def _load(file: BinaryIO, request: ImageRequest) -> tuple[ImageFile.ImageFile, str]:
    """Return the decoded image and its raw mode."""
    image = _identify(file, request)
    if image.format in ("JPEG", "MPO"):  # an MPO's other frames are previews and depth maps: it is one photo
        # One read and one call of the decoder, where the default hands the GIL back and forth for every 64 kB.
        image.decodermaxblock = min(max(image.width * image.height, 1 << 16), 1 << 24)
        if request.at_least:
            image.draft(None, (request.at_least, request.at_least))
    elif image.format != "PSD" and getattr(image, "is_animated", False):  # a PSD's frames are its layers
        request.note_frames()
    raw_mode = _raw_mode(image)
    if image.format == "PNG" and "transparency" in image.info:
        image.info["transparency"] = _transparent_colour(image.info["transparency"], raw_mode)
    if image.format == "TIFF":
        if image.mode in ("LA", "PA") and image.tile[0][0] == "libtiff" and _tags(image).get(_TIFF_PLANAR) == 2:
            raise _unreadable(request.name, "TIFF")  # Pillow would lose the alpha, and show nothing
        if not isinstance(image.info.get("xmp", b""), bytes):  # Pillow would fail as it looks for an orientation
            del image.info["xmp"]
        if image.tile[0][0] == "libtiff" and raw_mode in _SWAPPED_TWICE:
            _set_raw_mode(image, _SWAPPED_TWICE[raw_mode])
    image.load()
    return image, raw_mode


def _tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """Pillow's name for how the file lays out a pixel. It is known only until the image is loaded."""
    arguments = image.tile[0][3] if image.format in ("PNG", "TIFF") else ""
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _set_raw_mode(image: ImageFile.ImageFile, raw_mode: str) -> None:
    tile: Any = image.tile[0]
    fields = (*tile[:3], (raw_mode, *tile[3][1:]) if isinstance(tile[3], tuple) else raw_mode)
    make: Any = getattr(tile, "_make", tuple)  # it is a named tuple from Pillow 11 on
    image.tile = [make(fields)]


def _transparent_colour(colour: Any, raw_mode: str) -> Any:
    """Pillow brings a PNG's pixels to 8 bits, but leaves the colour that means transparent at the file's depth."""
    if raw_mode == "RGB;16B":
        return tuple(value >> 8 for value in colour)
    white = {"L;2": 3, "L;4": 15}.get(raw_mode)
    return colour * 255 // white if white and colour <= white else colour


def _in_8_bits(image: ImageFile.ImageFile, raw_mode: str, file: BinaryIO, request: ImageRequest) -> Image.Image:
    tags = _tags(image)
    is_signed = tags.get(_TIFF_SAMPLE_FORMAT, (1,))[0] == 2
    if image.mode == "F" or image.mode.startswith("I") or (image.mode == "L" and is_signed):
        values = np.asarray(image)
        if image.mode == "I" and image.format in ("PNG", "PPM"):
            values = values.astype(np.uint16)
        elif tags and image.mode in ("I", "L"):  # Pillow has only int32 and uint8 to hold them
            values = values.view(f"{'i' if is_signed else 'u'}{values.itemsize}")
        grey = request.to_8_bits(values, tags.get(_TIFF_BITS, (16,))[0])
        if tags.get(_TIFF_PHOTOMETRIC) == 0:  # "white is zero": Pillow obeys only up to 8 bits
            grey = 255 - grey
        if "transparency" in image.info:
            grey[values == image.info["transparency"]] = 255
        return _with_info(Image.fromarray(grey), image)
    if raw_mode[-3:] in _OTHER_BYTE and image.mode in ("RGB", "RGBA"):
        colours = np.asarray(image)[..., :3]
        if request.value_range is not None or colours.max() < 16:
            samples = colours.astype(np.uint16) << 8 | _low_bytes(file, request)
            exact = Image.fromarray(request.to_8_bits(samples))
            if image.has_transparency_data:
                exact.putalpha(image.convert("RGBA").getchannel("A"))
            return _with_info(exact, image)
    return image


def _low_bytes(file: BinaryIO, request: ImageRequest) -> NDArray[np.uint8]:
    """Pillow keeps the high byte of a 16-bit colour. Told that the byte order is the other, it keeps the low one."""
    image = _identify(file, request)
    raw_mode = _raw_mode(image)
    if raw_mode == "LA;16B":
        _set_raw_mode(image, "RGBA")
        return np.asarray(image)[..., 1:2]
    if _tags(image).get(_TIFF_PLANAR) == 2 or raw_mode.startswith("RGBa"):
        message = "%s is a kind of 16-bit TIFF of which Pillow reads only the upper 8 bits, so dark tones are coarse."
        log.warning(message, request.name, extra={"once": True})
        return np.zeros(1, np.uint8)
    _set_raw_mode(image, raw_mode[:-3] + _OTHER_BYTE[raw_mode[-3:]])
    return np.asarray(image)[..., :3]


def _with_info(image: Image.Image, source: Image.Image) -> Image.Image:
    """Keep the orientation of a PNG. Pillow has turned a TIFF already."""
    if source.format != "TIFF":
        image.info = {key: value for key, value in source.info.items() if key != "transparency"}
    return image
