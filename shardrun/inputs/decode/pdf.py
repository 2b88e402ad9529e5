"""Draw a PDF's pages and read their text, through PDFium.

PDFium is not thread-safe, even across documents. So every call holds one lock, and each of its objects is closed under
that lock, never by the garbage collector.
"""

import atexit
import contextlib
import math
import os
import re
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import pypdfium2
from PIL import Image

from shardrun.errors import ItemError
from shardrun.inputs.decode.request import ImageRequest
from shardrun.inputs.items import BytesItem
from shardrun.item import Item

_POINTS_PER_INCH = 72
_HEAD, _TAIL = 1024, 1 << 16
_ENCRYPTED = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
_LINE_END_HYPHEN = re.compile("[\x02\ufffe]")

_lock = threading.Lock()
_unused: deque[Any] = deque()


@atexit.register
def _close_unused() -> None:
    while _unused:
        _unused.pop().close()


class PdfFile:
    def __init__(self, source: Path | bytes, name: str) -> None:
        self._source, self._name = source, name
        with _lock:
            _close_unused()
            try:
                self._document = pypdfium2.PdfDocument(source)
            except pypdfium2.PdfiumError as error:
                if error.err_code in _ENCRYPTED:
                    raise ItemError(f"{name} is encrypted. Remove its password, as with qpdf --decrypt.") from None
                raise ItemError(f"{name} is damaged, or has no pages. Copy or export it again.") from None
            weakref.finalize(self, _unused.append, self._document)
            with contextlib.suppress(pypdfium2.PdfiumError):
                self._document.init_forms()  # or what was typed into a form is not drawn
            self.pages = len(self._document)

    @classmethod
    def of(cls, item: Item) -> Self:
        """PDFium would rebuild a cut-off file from what is left, and say nothing."""
        with item.open() as file:
            head = file.read(_HEAD)
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
            _, end, rest = file.read().rpartition(b"%%EOF")
        if b"%PDF-" not in head:
            problem = f"is not a PDF or a TIFF: it begins with {head[:16]!r}" if head else "is empty"
            raise ItemError(f"{item.name} {problem}. Copy it again, or leave it out with --exclude.")
        if not end or b" obj" in rest:
            raise ItemError(f"{item.name} is cut off. Copy or export it again.")
        return cls(item.read_bytes() if isinstance(item, BytesItem) else item.path, item.name)

    def reopened(self) -> Self:
        return type(self)(self._source, self._name)

    def draw(self, index: int, dpi: int, request: ImageRequest) -> Image.Image:
        with self._page(index, request.name) as page:
            # In floating point, 792 points at 150 dpi come to a little over 1650 pixels, and would be rounded up.
            scale = dpi / _POINTS_PER_INCH * (1 - 1e-9)
            width, height = (math.ceil(side * scale) for side in page.get_size())
            if width * height > request.max_pixels:
                raise request.too_large(f"would be {width} x {height} at --dpi {dpi},")
            with contextlib.closing(page.render(scale, rev_byteorder=True, prefer_bgrx=True)) as bitmap:
                return Image.frombytes(
                    "RGB", (bitmap.width, bitmap.height), bitmap.buffer, "raw", "RGBX", bitmap.stride
                )

    def text(self, index: int, name: str) -> str:
        with self._page(index, name) as page, contextlib.closing(page.get_textpage()) as characters:
            text: str = characters.get_text_bounded()
        return _LINE_END_HYPHEN.sub("", text.replace("\r\n", "\n"))

    @contextlib.contextmanager
    def _page(self, index: int, name: str) -> Iterator[Any]:
        with _lock:
            try:
                with contextlib.closing(self._document[index]) as page:
                    yield page
            except pypdfium2.PdfiumError as error:
                raise ItemError(f"{name} is damaged: {error}") from None
