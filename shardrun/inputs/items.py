"""The items that are not plain files: archive members, downloads, frames, pages and chunks."""

from __future__ import annotations

import io
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from shardrun.errors import ItemError
from shardrun.item import Item

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

    from shardrun.inputs.decode.request import ImageRequest

MAX_PIXELS = 250_000_000
"""Fits a 200-megapixel phone photo. Pillow holds four bytes a pixel, so this is 1 GB."""
NOWHERE_TO_WRITE = "item.out cannot be used with --pack, or while an input is cut or joined. Return the result."


class HeldItem(Item):
    """Its content is written to a local disk only if its path is asked for."""

    spare: Path | None = None
    """The folder for that, if not the system's."""
    nbytes = 0
    """What it holds in memory."""
    extension = ""
    whole: object = None
    """Whatever must last as long as this part does."""
    charset: str | None = None
    """Python's name for the encoding that came with it, such as a server's. It is known once it has been read."""
    numbers: tuple[int, ...] = ()
    """For a part, its place among those of each cutter, from 0."""
    make_out: Callable[[], Path] | None = None
    _copy: Path | None = None

    @property
    def path(self) -> Path:
        if self._copy is None:
            if self.spare:
                self.spare.mkdir(mode=0o700, exist_ok=True)
            with self.open() as content:
                copy = Path(
                    tempfile.mkdtemp(dir=self.spare),
                    _file_name(one_word(self.name) if self.numbers else self.name) + self.extension,
                )
                with copy.open("wb") as file:
                    shutil.copyfileobj(content, file)
            self._copy = copy
        return self._copy

    @property
    def out(self) -> Path:
        if self.make_out is None:
            raise ItemError(NOWHERE_TO_WRITE)
        return self.make_out()

    def open(self) -> BinaryIO:
        raise NotImplementedError

    def wait(self) -> None:
        """Return once it can be read, or raise the reason why it cannot."""

    def forget(self) -> None:
        if self._copy:
            shutil.rmtree(self._copy.parent, ignore_errors=True)
            self._copy = None

    def __reduce__(self) -> tuple[Any, ...]:
        """In a process that the handler starts, it is a plain item."""
        return Item, (self.path, self.name, self.make_out and self.out), {"row": self.row, "part": self.part}


def one_word(name: str) -> str:
    """Name a row's or a part's temporary file. Scripts split paths at spaces, and programs at commas."""
    return name.replace(", ", "_").replace(" ", "_")


def _file_name(name: str) -> str:
    """A table may give any name at all."""
    ending = os.fsdecode(os.path.basename(name).replace("\0", "").encode(errors="replace")[-240:])
    return ending if ending.strip(".") else "item"


class BytesItem(HeldItem):
    def __init__(self, name: str, content: bytes, extension: str = "") -> None:
        self.name, self.nbytes, self._content, self.extension = name, len(content), content, extension

    def open(self) -> BinaryIO:
        return io.BytesIO(self._content)


class DecodedItem(HeldItem):
    """`read_image` and `read_text` take its content as it is. As a file, it is a PNG."""

    extension = ".png"

    def image(self, request: ImageRequest) -> Image:
        """Upright, in 8 bits. The caller may change it."""
        raise ItemError(f"{self.name} is not an image.")

    def padded_pixels(self, max_pixels: int) -> NDArray[Any] | None:
        """As `read_jpeg` gives them, where that is quicker than an image."""
        return None

    def text(self) -> str:
        raise ItemError(f"{self.name} is an image, and has no text.")

    def open(self) -> BinaryIO:
        from shardrun.inputs.decode.request import ImageRequest

        self.image(ImageRequest(self.name, MAX_PIXELS, None, None)).save(file := io.BytesIO(), "PNG", compress_level=1)
        file.seek(0)
        return file


class TextItem(DecodedItem):
    extension = ".txt"

    def __init__(self, name: str, text: str) -> None:
        self.name, self.nbytes, self._text = name, len(text), text

    def text(self) -> str:
        return self._text

    def open(self) -> BinaryIO:
        return io.BytesIO(self._text.encode(errors="replace"))
