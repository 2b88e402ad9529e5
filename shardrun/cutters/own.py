"""The parts that the user's code cuts: a `PartsHandler`, or the function of `--cut`."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from shardrun.cutters.cutter import Cutter
from shardrun.errors import ItemError, UsageError
from shardrun.formats.piece_file import DIGEST_FIELD, storable
from shardrun.inputs.items import BytesItem, DecodedItem, HeldItem, TextItem
from shardrun.inputs.split.splitter import Part
from shardrun.util.nbytes import bytes_in

if TYPE_CHECKING:
    from PIL.Image import Image

    from shardrun.inputs.decode.request import ImageRequest

_RESERVED = ("item", "row", "part", "result", "error", DIGEST_FIELD)


class OwnParts(Cutter):
    name = "part"

    def __init__(self, hook: Callable[[Any], Iterable[tuple[Mapping[str, Any], Any]]], title: str = "parts()") -> None:
        self._hook, self._title = hook, title

    def cut(self, whole: Any, name: str, start: int = 0) -> Iterator[Part]:
        for number, pair in itertools.islice(enumerate(self._hook(whole) or ()), start, None):
            if not (isinstance(pair, tuple) and len(pair) == 2 and isinstance(pair[0], Mapping)):
                raise UsageError(f'{self._title} must yield pairs of a dict and a content, such as {{"x": 0}}, tile.')
            if clash := next(filter(pair[0].__contains__, _RESERVED), None):
                raise UsageError(f"{self._title} cannot name a field {clash!r}: the output has that itself.")
            extension = getattr(whole, "extension", "") or os.path.splitext(name)[1]
            yield Part({"part": number} | storable(pair[0]), _item_for(f"{name}, part {number}", pair[1], extension))


def _item_for(name: str, content: Any, extension: str) -> HeldItem:
    """Bytes are taken to be of their file's kind, and get its `extension`."""
    if isinstance(content, str):
        return TextItem(name, content)
    return BytesItem(name, content, extension) if isinstance(content, bytes) else _OwnItem(name, content)


class _OwnItem(DecodedItem):
    def __init__(self, name: str, content: Any) -> None:
        self.name, self.nbytes, self._given = name, bytes_in(content), content

    @property
    def content(self) -> Any:
        return self._given() if callable(self._given) else self._given

    def image(self, request: "ImageRequest") -> "Image":
        import numpy as np
        import PIL.Image

        if isinstance(content := self.content, np.ndarray):
            return PIL.Image.fromarray(request.to_8_bits(content))
        if isinstance(content, PIL.Image.Image):
            return content.copy()
        raise ItemError(f"{self.name} is a {type(content).__name__}, not an image. Take it from item.content.")

    def text(self) -> str:
        return content if isinstance(content := self.content, str) else super().text()
