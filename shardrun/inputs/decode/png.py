"""Decode a PNG with libpng, which keeps all 16 bits and notices missing or changed pixels. Pillow does neither."""

import struct
import zlib
from collections.abc import Iterator

import numpy as np
from PIL import Image

from shardrun.inputs.decode.request import ImageRequest, without_decoder_logs

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_NEEDED = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"acTL", b"fcTL")
_ORIENTATION_TEXTS = (b"XML:com.adobe.xmp", b"Raw profile type exif")
_MAX_TEXT = 2**24


def split_metadata(data: bytes) -> tuple[bytes, dict[str, object]]:
    """Return the file without its metadata, and those entries of Pillow's `info` that can hold an orientation.

    The file is always given an end, since imagecodecs would read on past the last byte of one that is cut off.
    """
    kept, info = list[memoryview](), dict[str, object]()
    for kind, chunk in _whole_chunks(data):
        if kind in _NEEDED:
            kept.append(chunk)
        elif kind == b"eXIf":
            info["exif"] = bytes(chunk[8:-4])
        elif kind in (b"tEXt", b"zTXt", b"iTXt"):
            key, _, rest = bytes(chunk[8:-4]).partition(b"\0")
            if key in _ORIENTATION_TEXTS and key.decode() not in info:
                info[key.decode()] = _text(kind, rest).decode("latin-1")
    return b"".join([SIGNATURE, *kept, _END]), info


@without_decoder_logs()
def decode_png(data: bytes, request: ImageRequest) -> Image.Image:
    """Return the first frame in 8 bits. A palette is applied, and a transparent colour becomes an alpha channel."""
    import imagecodecs

    try:
        samples = imagecodecs.png_decode(data)
    except (imagecodecs.PngError, UnicodeDecodeError):  # imagecodecs garbles some of libpng's messages
        raise ValueError("its last rows are missing, or its pixels do not match their checksum") from None
    if samples.dtype == np.uint8:
        return Image.fromarray(samples)
    if samples.ndim == 2:
        return Image.fromarray(request.to_8_bits(samples))
    pixels = (samples >> 8).astype(np.uint8)  # as in Pillow, the upper byte is enough unless the picture is very dark
    colours = np.s_[..., : 1 if samples.shape[2] == 2 else 3]
    if request.value_range is not None or pixels[colours].max() < 16:
        pixels[colours] = request.to_8_bits(samples[colours])
    return Image.fromarray(pixels)


def repacked(data: bytes, most_bytes: int) -> bytes:
    """Pack the pixels anew. libpng refuses a missing checksum or too small a window, though viewers show such files."""
    chunks, stream = [chunk for kind, chunk in _whole_chunks(data) if kind == b"IDAT"], zlib.decompressobj()
    body = b"IDAT" + zlib.compress(stream.decompress(b"".join(chunk[8:-4] for chunk in chunks), most_bytes), 0)
    if not (stream.eof or (chunks and all(zlib.crc32(each[4:-4]) == int.from_bytes(each[-4:]) for each in chunks))):
        return data  # neither zlib's checksum nor those of the chunks vouch for the pixels
    return data[: data.index(chunks[0])] + (len(body) - 4).to_bytes(4) + body + zlib.crc32(body).to_bytes(4) + _END


def _whole_chunks(data: bytes) -> Iterator[tuple[bytes, memoryview]]:
    at, kind = len(SIGNATURE), b""
    while at + 8 <= len(data) and kind != b"IEND":
        length, kind = struct.unpack_from(">I4s", data, at)
        start, at = at, at + length + 12
        if at <= len(data):
            yield kind, memoryview(data)[start:at]


def _text(kind: bytes, rest: bytes) -> bytes:
    """Return the start of a text chunk's value, given what follows its key."""
    if kind == b"tEXt":
        return rest
    is_packed, value = (True, rest[1:]) if kind == b"zTXt" else (rest[:1] == b"\1", rest[2:].split(b"\0", 2)[-1])
    try:
        return zlib.decompressobj().decompress(value, _MAX_TEXT) if is_packed else value
    except zlib.error:
        return b""
