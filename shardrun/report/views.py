"""A small preview of any input or result, whatever its type and size."""

import contextlib
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
from PIL import Image

from shardrun.errors import ItemError, ShardrunError
from shardrun.formats.export import decode_output
from shardrun.inputs.decode.images import IMAGE_GLOBS
from shardrun.inputs.decode.text import detect_encoding
from shardrun.inputs.globs import Globs
from shardrun.report import pictures
from shardrun.report.labels import Prediction, answers_in, is_answer, predictions_in
from shardrun.storage import Storage, join
from shardrun.util import humanize
from shardrun.util.humanize import first_few

_IMAGES = Globs(IMAGE_GLOBS)
_MAX_BYTES = {"image": 64 << 20, "npy": 64 << 20, "npz": 16 << 20, "json": 2 << 20}
_HEAD, _CHARACTERS, _LINES = 4096, 600, 12
_NAMES = 6


@dataclass(frozen=True)
class View:
    """A preview of an input or a result. The page shows whichever fields are set."""

    picture: Image.Image | None = None
    marks: Sequence[pictures.DrawnBox] = ()
    legend: Sequence[pictures.Class] = ()
    predictions: Sequence[Prediction] = ()
    profile: str = ""
    text: str = ""
    caption: str = ""
    error: str = ""


@dataclass(frozen=True)
class Viewer:
    photo: Image.Image | None = None
    """The picture that a mask is laid over."""
    masks: bool | None = False
    """Whether one-channel PNGs hold classes. With None, those that have few values do."""
    predictions: Sequence[Prediction] = ()
    """The predictions whose boxes are drawn on an image."""

    def stored(self, storage: Storage, key: str) -> View:
        try:
            if (info := storage.info(key)) is None:
                return View(caption="not found")
            if info.is_folder:
                return self._folder(storage, key)
            with storage.open(key) as file:
                return self.file(key, file, info.size)
        except (OSError, ShardrunError) as error:
            return View(caption=f"cannot be read: {getattr(error, 'strerror', None) or error}")

    def file(self, name: str, file: BinaryIO, size: int, may_be_image: bool = False) -> View:
        """`may_be_image` is for a table's file, whose name need not say what it is."""
        kind = "image" if _IMAGES.match(name) else name.rpartition(".")[2].lower()
        if may_be_image and kind != "image" and size <= _MAX_BYTES["image"]:
            with contextlib.suppress(ItemError):
                return self._image(file.read(size))
            file.seek(0)
        whole = 0 < size <= _MAX_BYTES.get(kind, 0)
        data = file.read(size if whole else _HEAD)
        if whole:
            try:
                return self._image(data) if kind == "image" else of_value(decode_output(data, kind))
            except Exception:  # decoders raise many kinds on damaged data, and one file must not fail the report
                return replace(_head(data, size), caption=f"{humanize.size(size)}, not readable as {kind}")
        return _head(data, size)

    def _image(self, data: bytes) -> View:
        if self.masks is not False and (classes := pictures.read_mask(data, bool(self.masks))) is not None:
            picture, legend = pictures.overlay(classes, self.photo)
            return View(picture, legend=legend)
        return View(*pictures.thumbnail(data, self.predictions))

    def _folder(self, storage: Storage, key: str) -> View:
        files, folders = storage.list(key)
        names = sorted([*files, *(f"{name}/" for name in folders)])
        first = min((name for name in files if name[0] != "." and _IMAGES.match(name)), default=None)
        view = self.stored(storage, join(key, first)) if first else View()
        listing = first_few(names, _NAMES, "\n")
        return replace(view, text=listing, caption=f"a folder of {len(names):,}")


def of_value(value: Any) -> View:
    if isinstance(value, np.ndarray):
        return _array(value)
    if isinstance(value, str):
        return View(text=truncate(value), caption="" if value else "empty")
    if answers := answers_in(value):
        said = Counter(" ".join(each["text"].split()) for each in answers).most_common()
        return View(text=truncate("\n".join(f"{n} of {len(answers)}: {truncate(text, 100)}" for text, n in said)))
    if is_answer(value) and (predictions := predictions_in(value.get("predictions"))):
        return _scored(predictions)
    if is_answer(value):
        error = "cut off at the limit of tokens" if value["finish_reason"] == "length" else ""
        return replace(of_value(value["text" if value.get("json") is None else "json"]), error=error)
    is_more_than_a_label = isinstance(value, dict) and "label" in value and len(value) > 2
    predictions = [] if is_more_than_a_label else predictions_in(value)
    if predictions and all(each.score is not None for each in predictions):
        return _scored(predictions)
    if isinstance(value, list) and not value:
        return View(caption="nothing found")
    if isinstance(value, dict) and value:
        lines = (f"{key}: {_summary(member)}" for key, member in list(value.items())[: _LINES + 1])
        return View(text=truncate("\n".join(lines)))
    return View(text=truncate(_summary(value)))


def _scored(predictions: list[Prediction]) -> View:
    best_first = sorted(predictions, key=lambda each: -(each.score or 0))
    more = len(predictions) - 5 if predictions[0].is_placed else 0
    caption = f"and {more:,} more, down to {best_first[-1].score:.3f}" if more > 0 else ""
    return View(predictions=best_first, caption=caption)


def _summary(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return _shape(value)
    return json.dumps(value, ensure_ascii=False, default=_stand_in)


def _stand_in(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(value)
    return _shape(value) if hasattr(value, "dtype") else str(value)


def _array(array: Any) -> View:
    if not array.size or array.dtype.kind not in "biuf":
        return View(caption=_shape(array))
    finite = array[np.isfinite(array)]
    caption = _shape(array) + (f", from {finite.min():.3g} to {finite.max():.3g}" if finite.size else "")
    error = f"{array.size - finite.size:,} NaN or infinite" if finite.size < array.size else ""
    if (plain := array.squeeze()).ndim == 2 and min(plain.shape) >= 16:
        return View(pictures.heat_map(plain), caption=caption, error=error)
    first = first_few([f"{value:.4g}" for value in array.flat[:5]], 4, ", ")
    profile = pictures.profile(plain) if plain.ndim == 1 else ""
    return View(profile=profile, text=first, caption=caption, error=error)


def _shape(array: Any) -> str:
    return f"{array.dtype}[{', '.join(map(str, array.shape))}]"


def _head(data: bytes, size: int) -> View:
    try:
        text = data[:_HEAD].decode(detect_encoding(data[:_HEAD], "", whole=size <= _HEAD), "replace")
    except ItemError:
        return View(caption=humanize.size(size))
    text = text.lstrip("\ufeff").replace("\r\n", "\n").rstrip()
    return View(text=truncate(text), caption="" if text and truncate(text) == text else humanize.size(size))


def truncate(text: str, characters: int = _CHARACTERS) -> str:
    kept = "\n".join(text[:characters].split("\n")[:_LINES])
    return kept if kept == text else kept + "…"
