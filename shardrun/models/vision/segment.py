"""The task `segment`: a class for every pixel, for images of any size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from shardrun.errors import ItemError, UsageError
from shardrun.item import Item
from shardrun.models.agreement import MASKS
from shardrun.models.base import require_file
from shardrun.models.network import Array, Columns, Network, Sample, Tensors, describe
from shardrun.models.options import Options
from shardrun.models.vision import samples
from shardrun.models.vision.preprocess import Preprocess
from shardrun.models.vision.tasks import NetworkTask


class Segment(NetworkTask):
    task, suffix, measure = "segment", ".png", MASKS
    options = ("pad_to", "tile", "overlap", "threshold")

    def __init__(self, network: Network, preprocess: Preprocess | None, options: Options) -> None:
        options.refuse(("crop_pct", "crop_mode", "fast_decode"), "does not apply to segment, which covers every pixel")
        if "size" not in options:
            options.refuse(("interpolation",), "has no effect on segment without -o size")
        if preprocess is None:
            options.refuse(("pad_to", "tile"), "is for images, and this run has no preprocessing for them")
        else:  # A preset's crop would leave part of the image without classes.
            preprocess = replace(preprocess, size=options.size("size", None), crop_pct=1.0, crop_mode="squash")
        super().__init__(network, preprocess, options)
        self._channels_last = samples.is_channels_last(network, options)
        self._threshold = options.number("threshold", None)
        declared = next((port.shape for port in network.outputs if self._output in (None, port.name)), None) or ()
        if len(declared) == 4 and declared[3 if self._channels_last else 1] not in (None, 1):
            options.refuse(("threshold",), f"is for one score a pixel, and {network.name} gives {describe(declared)}")
        self._pad_to = options.integer("pad_to", 1)
        self._tile = options.size("tile", None)
        self._overlap = 0
        self.reduce, self.overlaps = None, network.overlaps and self._tile is None
        if self._tile is None:
            options.refuse(("overlap",), "has no effect without -o tile")
        else:
            self._overlap = options.integer("overlap", min(self._tile) // 4, minimum=0)
            if self._overlap >= min(self._tile):
                raise options.invalid("overlap", "less than the tile")
            if any(length % self._pad_to for length in self._tile):
                raise options.invalid("tile", "a multiple of pad_to")

    @property
    def input_size(self) -> tuple[int, int] | None:
        if self.images is None:
            return None
        size = self.images.preprocess.size or self._tile
        return None if size is None else self._window(self._padded(self.images, size))

    def load(self, item: Item) -> Sample:
        if (self._tile or self._pad_to > 1) and samples.is_array_file(require_file(item)):
            raise ItemError(f"{item.name} is fed as it is: -o tile and -o pad_to apply only to images.")
        return super().load(item)

    def _fit(self, item: Item, images: samples.ImageReader, sample: Sample) -> Sample:
        pixels = sample.arrays[0]
        height, width, channels = pixels.shape
        size = self._padded(images, (height, width))
        if not images.fits(self._window(size)):
            raise ItemError(
                f"{item.name} is {describe((height, width))}, and {self.network.name} takes only "
                f"{describe(images.fixed_size)}.\nHave it resized with -o size=HEIGHTxWIDTH, or cut up with -o tile."
            )
        if size == (height, width):
            return sample
        padded = np.empty((*size, channels), np.uint8)
        padded[...] = images.preprocess.background(channels)
        padded[:height, :width] = pixels
        return replace(sample, arrays=(padded,))

    def _padded(self, images: samples.ImageReader, size: tuple[int, int]) -> tuple[int, int]:
        # A model that takes tiles of one size only needs a small image padded to that.
        least = images.fixed_size if self._tile else (None, None)
        height, width = (max(n + -n % self._pad_to, at_least or 0) for n, at_least in zip(size, least, strict=True))
        return height, width

    def _window(self, size: tuple[int, int]) -> tuple[int, int]:
        """How much of an image the model sees at once."""
        return size if self._tile is None else (min(size[0], self._tile[0]), min(size[1], self._tile[1]))

    def start(self, batch: list[Sample]) -> Callable[[], list[Array]]:
        wait = self._classes(batch) if self._tile is None else partial(self._classes_by_tile, batch, self._tile)
        return lambda: [self._restore(classes, sample) for classes, sample in zip(wait(), batch, strict=True)]

    def _classes_by_tile(self, batch: Sequence[Sample], tile: tuple[int, int]) -> list[Array]:
        """Run one tile of each image at a time, so that halving the batch still halves the memory needed."""
        height, width = batch[0].arrays[0].shape[:2]
        maps = [np.empty((height, width), np.uint16) for _ in batch]
        for down, across in product(_spans(height, tile[0], self._overlap), _spans(width, tile[1], self._overlap)):
            tiles = [replace(sample, arrays=(sample.arrays[0][down.read, across.read],)) for sample in batch]
            for whole, part in zip(maps, self._classes(tiles)(), strict=True):
                whole[down.read, across.read][down.keep, across.keep] = part[down.keep, across.keep]
        return maps

    def _classes(self, batch: Sequence[Sample]) -> Callable[[], list[Array]]:
        shape = batch[0].arrays[0].shape
        size = shape[:2] if batch[0].encoding or self._channels_last else shape[-2:]
        wait = self.network.start(batch, lambda outputs: self._argmax(next(iter(self._pick(outputs).values())), size))
        return lambda: self._checked(wait(), size)

    def _checked(self, columns: Columns, size: tuple[int, ...]) -> list[Array]:
        if np.any(columns.get("is broken", False)):
            raise self._not_finite("scores")
        if any(classes.min() < 0 or int(classes.max()) > 65535 for classes in columns["classes"]):
            raise ItemError(f"{self.network.name} gave a class outside 0 to 65535, which no PNG holds. Use --task raw.")
        return [_resize_nearest(classes.astype(np.uint16), size) for classes in columns["classes"]]

    def _argmax(self, scores: Any, size: tuple[int, ...]) -> Tensors:
        """Turn scores into classes of the narrowest type on the device, which leaves far less to fetch."""
        xp = self.network.xp
        if scores.ndim not in (3, 4) or (max(scores.shape[-2:]) == 1 < min(size) and not self._channels_last):
            raise self._wrong_output(describe(scores.shape[1:]), "scores for each pixel")
        if scores.ndim == 3:
            scores = scores[:, None]
        elif self._channels_last:
            scores = scores.swapaxes(1, 3).swapaxes(2, 3)
        if scores.shape[1] == 1 and "float" not in str(scores.dtype):  # The model has chosen already.
            if self._threshold is not None:
                raise UsageError(f"-o threshold has no effect: {self.network.name} gives classes. Leave it out.")
            chosen = scores[:, 0]
            chosen = xp.asarray(chosen.clip(-1, 65536), dtype=xp.int32) if chosen.dtype == xp.int64 else chosen
            return {"classes": chosen}
        if (scores.shape[1] == 1) != (self._threshold is not None):
            given = "1 score" if scores.shape[1] == 1 else f"{scores.shape[1]} scores"
            raise UsageError(
                f"{self.network.name} gives {given} for each pixel.\n"
                "A single score needs -o threshold (0 for logits, 0.5 for probabilities), and several need none."
            )
        if tuple(scores.shape[2:]) != size:
            scores = self.network.resize(scores, (size[0], size[1]))
        classes = scores.argmax(1) if self._threshold is None else scores[:, 0] > self._threshold
        narrowest = xp.uint8 if scores.shape[1] <= 256 else xp.int32
        # The NaN flag is downloaded with the classes, since to test it here would wait for the GPU.
        maxima = xp.amax(scores, (1, 2, 3))
        is_broken = ~(maxima < xp.inf) if self.network.is_mixed else xp.isnan(maxima)
        return {"classes": xp.asarray(classes, dtype=narrowest), "is broken": is_broken}

    def _restore(self, classes: Array, sample: Sample) -> Array:
        """Take off the padding and undo the resizing."""
        if self.images is not None and sample.image_size is not None:
            height, width = self.images.preprocess.size or sample.image_size
            classes = _resize_nearest(classes[:height, :width], sample.image_size)
        return classes.astype(np.uint8) if classes.max() < 256 else classes


def _resize_nearest(classes: Array, size: tuple[int, ...]) -> Array:
    """Nearest-neighbour resize: each new pixel gets the class under its centre."""
    if classes.shape == size:
        return classes
    rows, columns = ((2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(classes.shape, size, strict=True))
    return np.asarray(classes.take(rows, axis=0).take(columns, axis=1))


class _Span(NamedTuple):
    read: slice
    """The part of the image that the tile covers."""
    keep: slice
    """The part of the tile whose classes are kept."""


def _spans(length: int, tile: int, overlap: int) -> Iterator[_Span]:
    """Tiles along one axis, the last moved back to end at the edge. Neighbours meet halfway through their overlap."""
    starts = [*range(0, length - tile, tile - overlap), max(length - tile, 0)]
    seams = [0, *((start + tile + following) // 2 for start, following in pairwise(starts)), length]
    for start, (first, last) in zip(starts, pairwise(seams), strict=True):
        yield _Span(slice(start, start + tile), slice(first - start, last - start))
