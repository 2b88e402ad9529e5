"""The arguments of one call of `read_image`, and the rules that hold whichever library decodes the file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardrun.errors import ItemError
from shardrun.util.logs import log

_STATE_THE_RANGE = "-o value_range=BLACK,WHITE (in a handler: read_image's value_range)"

_is_decoding = ContextVar("is_decoding", default=False)
for _library in ("tifffile", "imagecodecs"):
    logging.getLogger(_library).addFilter(lambda record: not _is_decoding.get())


@contextmanager
def without_decoder_logs() -> Iterator[None]:
    """Drop what the libraries log about harmless oddities, which names no file. A handler's own calls still log."""
    token = _is_decoding.set(True)
    try:
        yield
    finally:
        _is_decoding.reset(token)


@dataclass(frozen=True)
class ImageRequest:
    name: str
    max_pixels: int
    at_least: int | None
    value_range: tuple[float, float] | None
    page: int | None = None
    """The page of a TIFF to read, counted from 0."""

    def too_large(self, what: str) -> ItemError:
        return ItemError(
            f"{self.name} {what} more than the limit of {self.max_pixels:,} pixels.\n"
            "If it fits in memory, raise the limit with -o max_pixels=N (in a handler: read_image's max_pixels)."
        )

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise self.too_large(f"is {width} x {height},")

    def note_frames(self) -> None:
        if self.page is None:
            message = "%s has several frames or pages. Only the first of such files is used."
            log.warning(message, self.name, extra={"once": True})

    def to_8_bits(self, values: NDArray[Any], bits: int = 16) -> NDArray[np.uint8]:
        """Scale grey or colour samples. `bits` says how many bits of a uint16 the file stores."""
        return values if values.dtype == np.uint8 else scaled(values, *self.value_range or self._range(values, bits))

    def _range(self, values: NDArray[Any], bits: int) -> tuple[float, float]:
        if (values.dtype.kind, values.dtype.itemsize) != ("u", 2):
            kind = "floating-point" if values.dtype.kind == "f" else "signed or 32-bit"
            least, most = np.fmin.reduce(values, None), np.fmax.reduce(values, None)
            raise ItemError(
                f"{self.name} holds {kind} values, here from {least:g} to {most:g}, and no range is stated.\n"
                f"Say which are black and white with {_STATE_THE_RANGE}."
            )
        white = 2**bits - 1
        if 0 < values.max() <= white // 16:
            message = "%s uses little of its 16-bit range, so it reads nearly black. For 10- or 12-bit data, give %s."
            log.warning(message, self.name, _STATE_THE_RANGE, extra={"once": True})
        return 0, white


def scaled(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    """Map `black` to 0 and `white` to 255. Pillow's own conversion would clip at 255, and not scale."""
    levels = np.subtract(values, black, dtype=np.result_type(values.dtype, np.float32))
    levels *= 255 / (white - black)
    np.fmin(np.fmax(levels, 0, out=levels), 255, out=levels)  # unlike clip, this turns NaN into 0
    np.rint(levels, out=levels)
    return np.asarray(levels, np.uint8)
