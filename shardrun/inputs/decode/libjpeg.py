"""Decode and check a JPEG through simplejpeg, which reports the warnings of libjpeg that Pillow hides."""

import itertools
import re
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from shardrun.util.logs import log

try:
    import simplejpeg
except ImportError:  # it is a dependency only where it has wheels
    simplejpeg = None

IS_INSTALLED = simplejpeg is not None

_START, _END = b"\xff\xd8", b"\xff\xd9"
_SCAN, _EXIF_OR_XMP, _METADATA = 0xDA, 0xE1, (*range(0xE0, 0xF0), 0xFE)
_SEQUENTIAL, _PROGRESSIVE, _ARITHMETIC, _LOSSLESS = (0xC0, 0xC1), (0xC2, 0xCA), (0xC9, 0xCA), 0xC3
_LAST_SCAN, _HUFFMAN_DATA, _OTHER = range(3)
_COEFFICIENTS, _BITS = 64, 14
_SEGMENT = re.compile(rb"\xff([\xc0-\xcf\xda-\xfe])(..)", re.DOTALL)
_END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")
_RESTART = re.compile(rb"\xff(?<!\xff\xff)\xff*[\xd0-\xd7]")
_FILLER = bytes(range(0xDB, 0x60, -3))
_NAMES_COLOURS = re.compile(rb"\xe0..JFIF\0.{9}|\xee..Adobe.{7}", re.DOTALL)
_LOST = re.compile("premature end|bad Huffman code|bad arithmetic code|instead of RST", re.IGNORECASE)
_DOUBTFUL = re.compile("extraneous bytes|Inconsistent progression")


def decode_ordinary(data: bytes, layout: str, max_pixels: int, at_least: int | None) -> NDArray[np.uint8] | None:
    """Return the pixels that Pillow would give, as "RGB" or "RGBX", or None if the file is unusual or damaged."""
    if not IS_INSTALLED:
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if colours not in ("YCbCr", "Gray") or height * width > max_pixels:
            return None
        shrink = max(by for by in (1, 2, 4, 8) if by == 1 or min(height, width) // at_least >= by) if at_least else 1
        height, width = -(-height // shrink), -(-width // shrink)
        pixels = simplejpeg.decode_jpeg(data, layout, min_height=height, min_width=width, min_factor=shrink)
    except (ValueError, KeyError):  # KeyError means a subsampling that simplejpeg has no name for
        return None
    has_every_scan = any(kind == _LAST_SCAN for kind, _ in _segments(data))  # libjpeg does not check that
    return pixels if has_every_scan and pixels.shape[:2] == (height, width) else None


def has_metadata(data: bytes) -> bool:
    """Say whether EXIF or XMP comes before the pixels."""
    return next(kind for kind, _ in _segments(data) if kind in (_EXIF_OR_XMP, _SCAN, _LAST_SCAN)) == _EXIF_OR_XMP


def check_jpeg(data: bytes, name: str, looks_the_same: Callable[[bytes], bool]) -> None:
    """Raise ValueError if part of the picture is lost, and give a notice if it may be.

    `looks_the_same` says whether an altered copy of the file decodes to the same pixels.
    """
    parts = list(_segments(data))
    if parts[-1][1] != _END:
        raise ValueError("it ends before its last scan")
    # libjpeg reports only its first warning, so whatever causes a harmless one is taken out.
    if not (warning := _first_warning(_joined(parts, with_colours=False))):
        return
    if _LOST.search(warning):
        raise ValueError(warning)
    # Bytes that are left over are padding, or show that the decoder lost its place and finished early.
    *head, (kind, scan), end = parts
    unpadded = scan.rstrip(b"\0")
    if unpadded.endswith(b"\xff"):  # in a scan, a zero belongs after each 0xFF
        unpadded += b"\0"
    if "extraneous" in warning or data.endswith(scan):
        parts[-2] = kind, scan[: len(unpadded) + 1]  # the picture itself may end in a zero
    if not looks_the_same(_joined([(kind, _filled(part) if kind == _HUFFMAN_DATA else part) for kind, part in parts])):
        raise ValueError("Corrupt JPEG data: premature end of data segment")
    if _DOUBTFUL.search(warning) and _first_warning(_joined([*head, (kind, unpadded), end], with_colours=False)):
        log.warning("%s may be damaged (%s). It is used as it decodes.", name, warning)


def bare_jpeg(data: bytes) -> tuple[bytes, bytes]:
    """Return the file with an end marker and no metadata that decoding does not need, and its EXIF block."""
    parts = list(_segments(data))
    return _joined(parts), next((part[4:] for _, part in parts if part[4:10] == b"Exif\0\0"), b"")


def _segments(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the first picture's segments and their kinds, without stray bytes. `_END` comes last if no scan is lost."""
    at, frame, bits_due = 2, 0, 1
    while found := _SEGMENT.search(data, at):
        marker, at = found[1][0], found.start(2) + max(int.from_bytes(found[2]), 2)
        segment = data[found.start() : at]
        if marker in (*_SEQUENTIAL, *_PROGRESSIVE, *_ARITHMETIC, _LOSSLESS):
            frame, bits_due = marker, int.from_bytes(segment[9:10]) * _COEFFICIENTS * _BITS
        if marker != _SCAN:
            yield marker, segment
            continue
        if frame in _SEQUENTIAL:  # these three fields are unused there, and some phones get them wrong
            segment = segment[:-3] + b"\0\x3f\0"
        # A scan holds some bits of some coefficients of some colours.
        first, last, bits = segment[-3:] if frame in _PROGRESSIVE else (1, _COEFFICIENTS, 0)
        bits_due -= int.from_bytes(segment[4:5]) * (last - first + 1) * ((bits >> 4 or _BITS) - (bits & 15))
        yield _SCAN if bits_due > 0 else _LAST_SCAN, segment
        end = _END_OF_SCAN.search(data, at)
        scan = data[at : (at := end.start() if end else len(data))].rstrip(b"\xff")
        yield _OTHER if frame in _ARITHMETIC else _HUFFMAN_DATA, scan
        if bits_due <= 0 and (end or frame not in _ARITHMETIC):  # only a marker shows where arithmetic code ends
            yield _OTHER, _END
        if bits_due <= 0 or (end and end[0] == _END):
            return


def _joined(parts: list[tuple[int, bytes]], with_colours: bool = True) -> bytes:
    kept = (part for kind, part in parts if kind not in _METADATA or (with_colours and _NAMES_COLOURS.match(part, 1)))
    return _START + b"".join(kept)


def _filled(scan: bytes) -> bytes:
    """Add filler wherever the data ends. A decoder reads it, and the picture changes, only if data is missing."""
    restarts = (bytes((0xFF, 0xD0 + at % 8)) for at in itertools.count())
    return _RESTART.sub(lambda _: _FILLER + next(restarts), scan + b"\xff\xd0") + _FILLER


def _first_warning(data: bytes) -> str:
    """Return libjpeg's first warning, if any. Decoding at an eighth of the size is quick, and reads all the data."""
    if not IS_INSTALLED:
        return "simplejpeg is not installed"
    try:
        layout = "CMYK" if simplejpeg.decode_jpeg_header(data)[2] in ("CMYK", "YCCK") else "GRAY"
        simplejpeg.decode_jpeg(data, layout, min_height=1, min_width=1)
    except (ValueError, KeyError) as error:
        return str(error)
    return ""
