"""`FILE.onnx`, through ONNX Runtime. Nothing here imports torch."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shardrun.errors import UsageError
from shardrun.models.base import FIRST_BATCH_ON_A_GPU, BuiltIn, Placement
from shardrun.models.network import Array, Encoding, Network, Port, Reduce, Sample, Tensors
from shardrun.models.onnx import runtime
from shardrun.models.onnx.encoder import Encoder
from shardrun.models.vision import assemble
from shardrun.models.vision.fast_paths import Trial, close, speedup, try_fast_path
from shardrun.models.vision.resampling import as_words
from shardrun.util.logs import log

_DTYPES = {"float": "float32", "double": "float64", "string": "str"}
_CHANNEL_UNITS = np.array([1, 2**8, 2**16], np.float32)[:, None, None]
_CHANNEL_MASKS = (255 * _CHANNEL_UNITS).astype(np.int32)


def build(path: str, task: str | None, options: dict[str, Any], placement: Placement) -> BuiltIn:
    checked = assemble.read_options(path, task, options, assemble.FILE_OPTIONS)
    network = OnnxNetwork(path, placement)
    return assemble.assemble(network, task, checked, placement, network.tune)


class OnnxNetwork(Network):
    def __init__(self, path: str, placement: Placement) -> None:
        self._session, description = runtime.open_session(path, placement)
        self._placement = placement
        inputs = [_port(node) for node in self._session.get_inputs()]
        outputs = [_port(node) for node in self._session.get_outputs()]
        arrays = [port for port in outputs if port.dtype is not None]
        if not inputs or not arrays or any(port.dtype is None for port in inputs):
            raise UsageError(f"{path} does not take and give arrays that NumPy can hold. Run it from a Python handler.")
        for port in outputs:
            if port.dtype is None:
                log.warning(
                    "The output %r of %s is not an array, and is left out.", port.name, path, extra={"once": True}
                )
        super().__init__(path, placement.device, description, inputs, arrays)
        self._buffer: Array = np.empty(0, np.float32)
        self._encoder: Encoder | None = None
        self._planned: dict[Hashable, set[int]] = {}
        """For the latest shape, the batch sizes for which cuDNN has planned its convolutions."""
        self._last_count = 0
        self._shrink = False

    def tune(self, trial: Trial | None) -> None:
        dtype = self.inputs[0].dtype
        # Without a `reduce` the task is segment, whose images are too large for a batch to be tried.
        if trial is None or trial.reduce is None or self.device == "cpu" or dtype is None or dtype.kind != "f":
            return
        examples = self.pad_batch(trial.examples(min(FIRST_BATCH_ON_A_GPU, self.largest_batch or FIRST_BATCH_ON_A_GPU)))

        def attempt() -> float:
            encoder = Encoder(self._session, trial.images.encoding, dtype)
            gain = speedup(partial(self._run, examples, encoder), partial(self._run, examples, None), close)
            self._encoder = encoder
            return gain

        try_fast_path(self, "normalising on the GPU", attempt)
        self._shrink, self._planned = True, {}  # the run's own batches may be smaller than the trial's

    def padded_size(self, sample: Sample, count: int, reduce: Reduce) -> int:
        """Pad a short batch to a size that cuDNN has planned for, unless its own size comes twice in a row."""
        again, self._last_count = count == self._last_count, count
        planned = (size for size in self._planned.get(sample.shape, ()) if size >= count)
        return count if again else min(planned, default=count)

    def set_threads(self, count: int) -> None:
        """Open the session again, since it keeps the number of threads that it was opened with."""
        if self.device == "cpu":
            self._session, _ = runtime.open_session(self.name, replace(self._placement, threads=count))

    def free_memory(self) -> None:
        self._shrink, self._planned, self._encoder = True, {}, None

    def launch(self, batch: Sequence[Sample], reduce: Reduce) -> Callable[[], dict[str, Array]]:
        outputs = reduce(self._run(batch, self._encoder))
        return lambda: outputs

    def _run(self, batch: Sequence[Sample], encoder: Encoder | None) -> Tensors:
        first = batch[0]
        if first.encoding is not None:
            arrays = [encoder(batch) if encoder else self._encode(batch, first.encoding)]
        elif first.batched:
            arrays = list(first.arrays)
        else:
            arrays = [np.stack(column) for column in zip(*(sample.arrays for sample in batch), strict=True)]
        names = [port.name for port in self.outputs]
        feed = {port.name: array for port, array in zip(self.inputs, arrays, strict=True)}
        outputs = runtime.run(self._session, names, feed, self._shrink)
        self._shrink = False
        if self.device != "cpu":
            self._planned = {first.shape: self._planned.get(first.shape, set()) | {len(batch)}}
        return {name: self._detach(array) for name, array in zip(names, outputs, strict=True)}

    def _detach(self, output: Array) -> Array:
        if output.dtype == object:  # Objects could be saved only by pickling.
            return output.astype(str)
        # An output that is simply the input may come back as the buffer itself, which the next batch overwrites.
        return output.copy() if np.may_share_memory(output, self._buffer) else output

    def _encode(self, batch: Sequence[Sample], encoding: Encoding) -> Array:
        dtype = self.inputs[0].dtype
        assert dtype is not None
        pixels = [sample.arrays[0] for sample in batch]
        images = pixels if encoding.channels_last else [each.transpose(2, 0, 1) for each in pixels]
        if dtype.kind != "f":
            return np.stack(images).astype(dtype, order="C", copy=False)
        shape = (len(images), *images[0].shape)
        if self._buffer.size < math.prod(shape):  # Kept between batches: page faults on a new one cost a third more.
            self._buffer = np.empty(math.prod(shape), np.float32)
        values = self._buffer[: math.prod(shape)].reshape(shape)
        scale, offset = (_per_channel(numbers, encoding, shape) for numbers in (encoding.scale, encoding.offset))
        for own, image, target in zip(pixels, images, values, strict=True):  # An image at a time stays in the cache.
            if encoding.channels_last or (words := as_words(own)) is None:
                target[...] = image
                target *= scale
            else:  # NumPy has vector instructions to mask whole pixels, and none to pick every fourth byte.
                target[...] = words & _CHANNEL_MASKS
                target *= scale / _CHANNEL_UNITS
            target += offset
        return values.astype(dtype, copy=False)


def _per_channel(numbers: Sequence[float], encoding: Encoding, shape: tuple[int, ...]) -> Array:
    """Shape one number for each channel so that NumPy's inner loop runs along a whole row, not over three values."""
    values = np.array(numbers, np.float32)
    return np.tile(values, (shape[2], 1)) if encoding.channels_last else values[:, None, None]


def _port(node: Any) -> Port:
    """A port without a dtype is one that NumPy cannot hold: a sequence, a map, or bfloat16."""
    kind = node.type.removeprefix("tensor(").removesuffix(")")
    kind = _DTYPES.get(kind, kind)
    dtype = np.dtype(kind) if kind in np.sctypeDict and kind != "bfloat16" else None
    # ONNX Runtime reports an unknown rank as no axes, which cannot be told from a scalar.
    shape = tuple(length if isinstance(length, int) and length > 0 else None for length in node.shape or ())
    return Port(node.name, shape or None, dtype)
