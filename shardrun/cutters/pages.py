"""`--pages`: the pages of a PDF or a TIFF as items. A page is drawn, or its text read, only when a loader asks."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from PIL.Image import Image

from shardrun.cutters.cutter import Cutter
from shardrun.errors import BlankPageError, ItemError, missing_extra
from shardrun.formats.piece_file import Line
from shardrun.inputs.decode.images import decode_file
from shardrun.inputs.decode.pillow import TIFF_SIGNATURES
from shardrun.inputs.decode.request import ImageRequest
from shardrun.inputs.items import DecodedItem
from shardrun.inputs.split.splitter import Part
from shardrun.item import Item

_PAGES_PER_OPENING = 64
"""PDFium keeps all that it has read of a document until that is closed."""


class Pages(Cutter):
    name, skips_cheaply = "page", True

    def __init__(self, dpi: int) -> None:
        self._dpi = dpi

    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        with whole.open() as file:
            is_tiff = file.read(4) in TIFF_SIGNATURES
        pages = self._of_tiff(whole, start) if is_tiff else self._of_pdf(whole, start)
        for number, page in enumerate(pages, start + 1):
            page.name = f"{name}, page {number}"
            yield Part({"page": number}, page)

    def find(self, whole: Any, name: str, line: Line) -> Part | None:
        return next(self.cut(whole, name, line["page"] - 1), None)

    def _of_tiff(self, whole: Item, start: int) -> Iterator[DecodedItem]:
        from shardrun.inputs.decode.tiff import list_pages

        with whole.open() as file:
            return (_TiffPage(whole, index) for index in list_pages(file, whole.name)[start:])

    def _of_pdf(self, whole: Item, start: int) -> Iterator[DecodedItem]:
        try:
            from shardrun.inputs.decode.pdf import PdfFile
        except ImportError:
            raise missing_extra("Reading a PDF", "pdf") from None
        pdf = PdfFile.of(whole)
        for index in range(start, pdf.pages):
            if index > start and not index % _PAGES_PER_OPENING:
                pdf = pdf.reopened()
            yield _PdfPage(pdf, index, self._dpi)


class _Page(DecodedItem):
    def text(self) -> str:
        raise ItemError(f"{self.name} has no text: it may be a scan. A model of images can read a scan.")


class _PdfPage(_Page):
    def __init__(self, pdf: Any, index: int, dpi: int) -> None:
        self._pdf, self._index, self._dpi = pdf, index, dpi

    def image(self, request: ImageRequest) -> Image:
        drawn: Image = self._pdf.draw(self._index, self._dpi, request)
        return drawn

    def text(self) -> str:
        text: str = self._pdf.text(self._index, self.name)
        if not text.strip() and self._pdf.is_blank(self._index, self.name):
            (error := BlankPageError(f"{self.name} has no text: it is blank.")).page = self
            raise error
        return text if text.strip() else super().text()


class _TiffPage(_Page):
    def __init__(self, tiff: Item, index: int) -> None:
        self._tiff, self._index = tiff, index

    def image(self, request: ImageRequest) -> Image:
        with self._tiff.open() as file:
            return decode_file(file, replace(request, page=self._index))
