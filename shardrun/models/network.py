"""The small interface that each runtime implements, and that every task is written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardrun.errors import ItemError
from shardrun.models.base import RuntimeTraits

Array = NDArray[Any]
Box = tuple[float, float, float, float]
"""Left, top, right and bottom, in pixels."""
Tensors = dict[str, Any]
"""A model's outputs by name: the runtime's own tensors while they are on the device, NumPy arrays afterwards."""
Reduce = Callable[[Tensors], Tensors]
"""Shrinks a batch's outputs before they leave the device."""
Columns = dict[str, Any]
"""For each output, an array or a list with an entry for each sample."""

MAX_UNRESIZED_PIXELS = 640 * 640
"""A larger image is resized by the loader, since at full size it costs queue memory and PCIe bandwidth."""


@dataclass(frozen=True)
class Port:
    """An input or output as the model declares it. None means dynamic or undeclared."""

    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: np.dtype[Any] | None = None


@dataclass(frozen=True)
class Encoding:
    """How 8-bit pixels become the model's input: `pixels * scale + offset`, for each channel."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]
    channels_last: bool


class Resizing(NamedTuple):
    """A pending resize: crop an image to `box`, and scale that to `size` (height, width)."""

    box: Box
    size: tuple[int, int]
    interpolation: str


@dataclass(slots=True, eq=False)
class Sample:
    """One loaded item. It is never mutated, since a batch that ran out of memory is run again."""

    arrays: tuple[Array, ...]
    """One array for each input of the model."""
    encoding: Encoding | None = None
    """Set for an image. It stays height x width x channels uint8 until it is run, to take a quarter of the bytes."""
    batched: bool = False
    """The arrays bring their own batch axis, so they run alone and their outputs keep it."""
    image_size: tuple[int, int] | None = None
    """The height and width of the image before any resizing or padding."""
    resizing: Resizing | None = None
    """Set for an image that the device is to resize. It has four bytes a pixel."""

    @property
    def model_size(self) -> tuple[int, int]:
        """The height and width at which the model sees an image."""
        return self.resizing.size if self.resizing else self.arrays[0].shape[:2]

    @property
    def shape(self) -> tuple[Hashable, ...]:
        """The key by which the worker groups samples into batches."""
        if self.encoding is not None:
            return self.resizing is None, self.model_size
        return (self.batched, *((array.shape, array.dtype) for array in self.arrays))

    @property
    def nbytes(self) -> int:
        """The size that counts against the worker's queue limits."""
        return 4 * MAX_UNRESIZED_PIXELS if self.resizing else sum(array.nbytes for array in self.arrays)


class Network(RuntimeTraits, ABC):
    """A loaded model on its device."""

    cpu_batch = 8
    """The batch of images that measures fastest on a CPU, where a larger one falls out of the cache."""
    xp: Any = np
    """The array namespace, numpy or torch. Tasks use only the functions that both have."""
    is_mixed = False
    """Whether the model runs in a lower precision than it was saved in, so that an overflow is worth a second run."""

    def __init__(self, name: str, device: str, runtime: str, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        """`outputs` is empty for a model that does not declare them."""
        self.name, self.device, self.runtime = name, device, runtime
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        fixed = inputs[0].shape[0] if inputs[0].shape else None
        self.smallest_batch: int = fixed or 1
        self.largest_batch: int | None = fixed
        self.fast_paths: list[str] = []
        self._unbatched: set[str] = set()
        """The outputs seen to have no row for each item, such as a detector's boxes. They cannot be split."""

    @abstractmethod
    def launch(self, batch: Sequence[Sample], reduce: Reduce) -> Callable[[], dict[str, Array]]:
        """Launch samples of one shape as one batch. Return a function that waits for the outputs."""

    def padded_size(self, sample: Sample, count: int, reduce: Reduce) -> int:
        """The size to pad a batch of `count` to: one with a CUDA graph or a cuDNN plan may be quicker."""
        return count

    def top_k(self, scores: Any, count: int) -> tuple[Any, Any]:
        """The `count` largest values of each row and their columns, in any order, on the device."""
        return top_k(scores, count)

    def resize(self, scores: Any, size: tuple[int, int]) -> Any:
        """Resize batch x classes x height x width scores bilinearly, on the device."""
        resized = np.empty((*scores.shape[:2], *size), np.float32)
        for index in np.ndindex(scores.shape[:2]):
            plane = Image.fromarray(scores[index].astype(np.float32))
            resized[index] = plane.resize(size[::-1], Image.Resampling.BILINEAR)
        return resized

    def start(self, batch: Sequence[Sample], reduce: Reduce = dict) -> Callable[[], Columns]:
        """Launch a batch, in as many parts as the model needs. Return a function that waits for them all."""
        step = 1 if batch[0].batched else self.largest_batch or len(batch)
        parts = [batch[start : start + step] for start in range(0, len(batch), step)]
        padded = [part if part[0].batched else self.pad_batch(part, reduce) for part in parts]
        waits = [self.launch(part, reduce) for part in padded]

        def finish() -> Columns:
            each = [self._unbatch(*started, reduce) for started in zip(parts, map(len, padded), waits, strict=True)]
            return each[0] if len(each) == 1 else {name: [row for one in each for row in one[name]] for name in each[0]}

        return finish

    def pad_batch(self, part: Sequence[Sample], reduce: Reduce = dict) -> list[Sample]:
        count = min(self.padded_size(part[0], max(len(part), self.smallest_batch), reduce), self.largest_batch or 2**31)
        return [*part, *[part[-1]] * (count - len(part))]

    def _unbatch(
        self, part: Sequence[Sample], count: int, wait: Callable[[], dict[str, Array]], reduce: Reduce
    ) -> Columns:
        """Split the outputs by sample. `part` was padded to `count` samples."""
        arrays = wait()
        if part[0].batched:
            return {name: [array] for name, array in arrays.items()}
        self._unbatched |= {name for name, array in arrays.items() if array.shape[:1] != (count,)}
        whole = self._unbatched & arrays.keys()
        if whole and self.smallest_batch > 1:
            raise ItemError(
                f"{self.name} takes {count} items at once, and its output {min(whole)!r} has no row for each.\n"
                "Export it with a batch of one."
            )
        if whole and count > 1:
            self.largest_batch = 1
            return self.start(part, reduce)()
        return {name: [array] if name in whole else array[: len(part)] for name, array in arrays.items()}


def top_k(scores: Array, count: int) -> tuple[Array, Array]:
    columns = np.argpartition(scores, -count, axis=1)[:, -count:]
    return scores[np.arange(len(scores))[:, None], columns], columns


def describe(shape: Sequence[int | None]) -> str:
    return " x ".join("any" if length is None else str(length) for length in shape) or "a single value"
