"""Draw a PDF's pages and read their text, through PDFium.

PDFium is not thread-safe, even across documents. So every call holds one lock, and each of its objects is closed under
that lock, never by the garbage collector.
"""

import atexit
import contextlib
import io
import math
import os
import re
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Self

import pypdfium2
from PIL import Image

from shardrun.errors import ItemError
from shardrun.inputs.decode.pdf_text import page_text
from shardrun.inputs.decode.request import ImageRequest
from shardrun.inputs.items import BytesItem
from shardrun.item import Item

_POINTS_PER_INCH = 72
_HEAD, _TAIL, _BLOCK = 1024, 1 << 16, 1 << 22
_ENCRYPTED = (pypdfium2.raw.FPDF_ERR_PASSWORD, pypdfium2.raw.FPDF_ERR_SECURITY)
_PACKED_OBJECTS = re.compile(rb"/ObjStm\b.*?stream\r?\n(.*?)endstream", re.DOTALL)
_USER_UNIT = re.compile(rb"/UserUnit\s+(?:(\d+) 0 R.*?\n\1 0 obj\s+)?(\d*\.?\d+)", re.DOTALL)

_lock = threading.Lock()
_unused: deque[Any] = deque()
_unsupported: set[int] = set()
_listener = pypdfium2.PdfUnspHandler()
_listener.handlers[__name__] = _unsupported.add
_listener.setup(add_default=False)


@atexit.register
def _close_unused() -> None:
    while _unused:
        _unused.pop().close()


class PdfFile:
    def __init__(self, source: Path | bytes, name: str, may_have_units: bool) -> None:
        self._source, self._name, self._may_have_units = source, name, may_have_units
        with _lock:
            _close_unused()
            _unsupported.clear()
            try:
                self._document = pypdfium2.PdfDocument(source)
            except pypdfium2.PdfiumError as error:
                if error.err_code in _ENCRYPTED:
                    raise ItemError(f"{name} is encrypted. Remove its password, as with qpdf --decrypt.") from None
                raise ItemError(f"{name} is damaged, or has no pages. Copy or export it again.") from None
            weakref.finalize(self, _unused.append, self._document)
            if pypdfium2.raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in _unsupported:
                raise ItemError(f"{name} is a portfolio: its page is only a cover. Unpack it, as with pdfdetach.")
            if self._document.get_formtype() == pypdfium2.raw.FORMTYPE_XFA_FULL:
                raise ItemError(f"{name} is an XFA form: its page is only a cover. Print it to a PDF in Adobe Reader.")
            # A file that was split or merged often keeps its fields, and no longer says that it has a form.
            self._document.get_formtype = lambda: pypdfium2.raw.FORMTYPE_ACRO_FORM
            with contextlib.suppress(pypdfium2.PdfiumError):
                self._document.init_forms()  # or what was typed into a form is not drawn
            self.pages = len(self._document)

    @classmethod
    def of(cls, item: Item) -> Self:
        """Open an item's PDF. A cut-off file is refused here, since PDFium would silently rebuild what is left."""
        with item.open() as file:
            head = file.read(_HEAD)
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL))
            _, end, rest = file.read().rpartition(b"%%EOF")
            may_have_units = _may_have_units(file)
        if b"%PDF-" not in head:
            problem = f"is not a PDF or a TIFF: it begins with {head[:16]!r}" if head else "is empty"
            raise ItemError(f"{item.name} {problem}. Copy it again, or leave it out with --exclude.")
        if not end or b" obj" in rest:
            raise ItemError(f"{item.name} is cut off. Copy or export it again.")
        return cls(item.read_bytes() if isinstance(item, BytesItem) else item.path, item.name, may_have_units)

    def reopened(self) -> Self:
        return type(self)(self._source, self._name, self._may_have_units)

    def draw(self, index: int, dpi: int, request: ImageRequest) -> Image.Image:
        with self._page(index, request.name) as page:
            # In floating point, 792 points at 150 dpi come to a little over 1650 pixels, and would be rounded up.
            scale = dpi / _POINTS_PER_INCH * self._unit(index) * (1 - 1e-9)
            width, height = (math.ceil(side * scale) for side in page.get_size())
            if width * height > request.max_pixels:
                raise request.too_large(f"would be {width} x {height} at --dpi {dpi},")
            with contextlib.closing(page.render(scale, rev_byteorder=True, prefer_bgrx=True)) as bitmap:
                return Image.frombytes(
                    "RGB", (bitmap.width, bitmap.height), bitmap.buffer, "raw", "RGBX", bitmap.stride
                )

    def text(self, index: int, name: str) -> str:
        with self._page(index, name) as page:
            return page_text(page, name)

    def is_blank(self, index: int, name: str) -> bool:
        with self._page(index, name) as page, contextlib.closing(page.render(1, grayscale=True)) as bitmap:
            return bool(bitmap.to_numpy().min() == 255)

    def _unit(self, index: int) -> float:
        """Return the page's unit in points. PDFium has no call for it, but writes it out in a copy of the page."""
        if not self._may_have_units:
            return 1
        with contextlib.closing(pypdfium2.PdfDocument.new()) as copy:
            copy.import_pages(self._document, [index])
            copy.save(file := io.BytesIO())
        found = _USER_UNIT.search(file.getvalue())
        return (found and float(found[2])) or 1

    @contextlib.contextmanager
    def _page(self, index: int, name: str) -> Iterator[Any]:
        with _lock:
            try:
                with contextlib.closing(self._document[index]) as page:
                    yield page
            except pypdfium2.PdfiumError as error:
                raise ItemError(f"{name} is damaged: {error}") from None


def _may_have_units(file: BinaryIO) -> bool:
    """Return whether the file may name /UserUnit. If not, no page need be copied to find its unit, which is slow."""
    for start in range(0, file.seek(0, os.SEEK_END), _BLOCK):
        file.seek(start)
        data = file.read(_BLOCK + _BLOCK // 4)
        packed = (zlib.decompressobj().decompress(found[1], 16 * _BLOCK) for found in _PACKED_OBJECTS.finditer(data))
        try:
            if b"/UserUnit" in data or any(b"/UserUnit" in objects for objects in packed):
                return True
        except zlib.error:  # they are encrypted, or packed in another way
            return True
    return False
