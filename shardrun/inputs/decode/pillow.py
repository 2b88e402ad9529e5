"""Choose a file's decoder by its first bytes. Pillow reads whatever no other library reads better."""

import io
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, UnidentifiedImageError

from shardrun.errors import ItemError, missing_extra
from shardrun.inputs.decode import libjpeg, png
from shardrun.inputs.decode.request import ImageRequest

_JPEG, TIFF_SIGNATURES = b"\xff\xd8\xff", (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_KINDS = {b"\xff\xd8": "JPEG", b"\x89PNG": "PNG", b"GIF8": "GIF", **dict.fromkeys(TIFF_SIGNATURES, "TIFF")}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")


def decode_image(file: BinaryIO, request: ImageRequest) -> Image.Image:
    """Return the image in 8 bits a sample. It is not yet upright: its orientation is in its EXIF."""
    file.seek(0)
    head = file.read(8)
    if head.startswith(TIFF_SIGNATURES):
        from shardrun.inputs.decode.tiff import read_tiff

        if (image := read_tiff(file, request)) is not None:
            return image
    elif head.startswith((_JPEG, png.SIGNATURE)):
        file.seek(0)
        return _jpeg(file.read(), request) if head.startswith(_JPEG) else _png(file.read(), request)
    return _load(file, request)


def _jpeg(data: bytes, request: ImageRequest) -> Image.Image:
    info = {}
    try:
        info = _identify(io.BytesIO(data), request).info
        if (pixels := libjpeg.decode_ordinary(data, "RGB", request.max_pixels, request.at_least)) is not None:
            ordinary = Image.fromarray(pixels)
            ordinary.info = info
            return ordinary
        image = _load(io.BytesIO(data), request)
    except MemoryError:
        raise
    except Exception:  # Pillow also refuses a whole picture that has bad metadata or no end marker
        bare, exif = libjpeg.bare_jpeg(data)
        image = _load(io.BytesIO(bare), request)
        image.info = {"exif": exif, **info}
    if not ImageFile.LOAD_TRUNCATED_IMAGES:
        libjpeg.check_jpeg(data, request.name, lambda c: _load(io.BytesIO(c), request).tobytes() == image.tobytes())
    return image


def _png(data: bytes, request: ImageRequest) -> Image.Image:
    bare, info = png.split_metadata(data)
    header = _identify(io.BytesIO(bare), request)
    if getattr(header, "is_animated", False):
        request.note_frames()
    try:
        image = png.decode_png(bare, request)
    except ValueError:
        if ImageFile.LOAD_TRUNCATED_IMAGES:
            image = _load(io.BytesIO(data), request)
        else:  # a pixel has at most 8 bytes, and a row has one more
            image = png.decode_png(png.repacked(bare, 9 * header.width * header.height), request)
    if header.has_transparency_data and not image.has_transparency_data:  # libpng drops a tRNS chunk that is too long
        image = _load(io.BytesIO(bare), request)
    image.info.update(info)
    return image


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
            raise ItemError(
                f"{name} is cut off, damaged, or a kind of {kind} that Pillow does not read.\n"
                "Copy it again, or decode it in a handler's own load()."
            )
    raise ItemError(f"{name} is not an image: it begins with {head[:16]!r}. Leave it out with --exclude.")


def _load(file: BinaryIO, request: ImageRequest) -> Image.Image:
    image = _identify(file, request)
    if image.format in ("JPEG", "MPO"):  # an MPO's other frames are previews and depth maps: it is one photo
        # Decode in one call. By default, Pillow hands the GIL back and forth for every 64 kB.
        image.decodermaxblock = min(max(image.width * image.height, 1 << 16), 1 << 24)
        if request.at_least:
            image.draft(None, (request.at_least, request.at_least))
    elif image.format != "PSD" and getattr(image, "is_animated", False):  # a PSD's frames are its layers
        request.note_frames()
    if image.format == "TIFF" and not isinstance(image.info.get("xmp", b""), bytes):
        del image.info["xmp"]  # Pillow would fail as it looks for an orientation there
    image.load()
    if image.mode != "F" and not image.mode.startswith("I"):
        return image
    values = np.asarray(image)
    if image.mode == "I" and image.format == "PPM":  # Pillow holds a PGM's 16 bits in an int32
        values = values.astype(np.uint16)
    grey = Image.fromarray(request.to_8_bits(values))
    grey.info = {key: value for key, value in image.info.items() if key != "transparency"}
    return grey
