"""The small interface that each runtime implements, and that every task is written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from shardrun.errors import ItemError

Array = NDArray[Any]
Outputs = dict[str, Any]
"""A model's outputs by name: the runtime's own tensors while they are on the device, NumPy arrays afterwards."""


@dataclass(frozen=True)
class Port:
    """An input or output as the model declares it. None stands for whatever the model leaves open."""

    name: str
    shape: tuple[int | None, ...] | None = None
    dtype: np.dtype[Any] | None = None

    def fits(self, shape: Sequence[int]) -> bool:
        """Whether one item of this shape, without a batch axis, can be fed here."""
        if self.shape is None:
            return True
        wanted = self.shape[1:]
        return len(shape) == len(wanted) and all(want in (None, have) for want, have in zip(wanted, shape, strict=True))


@dataclass(frozen=True)
class Encoding:
    """How 8-bit pixels become the model's input: `pixels * scale + offset`, for each channel."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]
    channels_last: bool


@dataclass(frozen=True, eq=False)
class Sample:
    """One loaded item. Nothing changes it, since a batch that ran out of memory is run again."""

    arrays: tuple[Array, ...]
    """One for each input of the model."""
    encoding: Encoding | None = None
    """Set for an image, which stays height x width x channels uint8 until the last moment: a quarter of the bytes."""
    batched: bool = False
    """The arrays bring their own batch axis, so they run alone and their outputs keep it."""
    image_size: tuple[int, int] | None = None
    """The height and width of the image before any resizing or padding."""

    @property
    def shape(self) -> tuple[Hashable, ...]:
        """What the worker batches by."""
        return (self.encoding is None, self.batched, *((array.shape, array.dtype) for array in self.arrays))

    @property
    def nbytes(self) -> int:
        """What the worker limits its queues by."""
        return sum(array.nbytes for array in self.arrays)


class Network(ABC):
    """A loaded model on its device."""

    cpu_batch = 8
    """The batch of images that measures fastest on a CPU, where a larger one falls out of the cache."""

    def __init__(self, name: str, device: str, runtime: str, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        """`outputs` is empty for a model that does not declare them."""
        self.name, self.device, self.runtime = name, device, runtime
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        fixed = inputs[0].shape[0] if inputs[0].shape else None
        self.smallest_batch: int = fixed or 1
        self.largest_batch: int | None = fixed
        # An output whose first axis is not the batch, such as a detector's boxes, cannot be shared out among items.
        self._unbatched = {port.name for port in outputs if port.shape and _differ(port.shape[0], fixed)}

    @abstractmethod
    def forward(self, batch: Sequence[Sample]) -> Outputs:
        """Run samples of one shape as one batch. The outputs may be on the device, and not computed yet."""

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def resize(self, scores: Any, size: tuple[int, int]) -> Any:
        """Resize batch x classes x height x width scores bilinearly, where they are."""
        resized = np.empty((*scores.shape[:2], *size), np.float32)
        for index in np.ndindex(scores.shape[:2]):
            plane = Image.fromarray(scores[index].astype(np.float32))
            resized[index] = plane.resize(size[::-1], Image.Resampling.BILINEAR)
        return resized

    def tune(self, example: Sample) -> None:  # noqa: B027
        """Take any speed-up that has to be checked on an input that is known to fit."""

    def run(self, batch: Sequence[Sample], reduce: Callable[[Outputs], Outputs] = dict) -> list[dict[str, Array]]:
        """Return each sample's outputs. `reduce` shrinks a batch's outputs before they leave the device."""
        if batch[0].batched:
            return [self._fetch(reduce(self.forward([sample]))) for sample in batch]
        step = min(self._step(len(batch)), self.largest_batch or len(batch))
        parts = [batch[start : start + step] for start in range(0, len(batch), step)]
        # Every part is started before any is fetched, so that a GPU computes one while the next is copied.
        started = [reduce(self.forward(self._fill(part))) for part in parts]
        results = []
        for part, outputs in zip(parts, started, strict=True):
            results += self._share_out(part, self._fetch(outputs), reduce)
        return results

    def _step(self, count: int) -> int:
        """How many of a batch of `count` samples go into one call of `forward`."""
        return count

    def _fill(self, part: Sequence[Sample]) -> list[Sample]:
        return [*part, *[part[-1]] * (self.smallest_batch - len(part))]

    def _fetch(self, outputs: Outputs) -> dict[str, Array]:
        return {name: self.to_numpy(tensor) for name, tensor in outputs.items()}

    def _share_out(
        self, part: Sequence[Sample], arrays: dict[str, Array], reduce: Callable[[Outputs], Outputs]
    ) -> list[dict[str, Array]]:
        count = max(len(part), self.smallest_batch)
        self._unbatched |= {name for name, array in arrays.items() if array.shape[:1] != (count,)}
        whole = self._unbatched & arrays.keys()
        if whole and self.smallest_batch > 1:
            raise ItemError(
                f"{self.name} takes {count} items at once, and its output {min(whole)!r} has no row for each.\n"
                "Export it with a batch of one."
            )
        if whole and count > 1:
            self.largest_batch = 1
            return self.run(part, reduce)
        return [{name: a if name in whole else a[row] for name, a in arrays.items()} for row in range(len(part))]


def _differ(output_rows: int | None, input_rows: int | None) -> bool:
    return output_rows is not None and input_rows is not None and output_rows != input_rows


def describe(shape: Sequence[int | None]) -> str:
    return " x ".join("any" if length is None else str(length) for length in shape) or "a single value"
