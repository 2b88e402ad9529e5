"""The tasks `classify`, `embed` and `raw`, written once for every runtime."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np

from shardrun.errors import HalfPrecisionError, ItemError, UsageError, suggest
from shardrun.inputs.decode import ARRAY_GLOBS
from shardrun.inputs.decode.images import IMAGE_GLOBS
from shardrun.item import Item
from shardrun.models.agreement import LABELS, VECTORS, Predictions
from shardrun.models.base import BuiltIn, require_file
from shardrun.models.network import Array, Columns, Network, Reduce, Sample, Tensors, describe, top_k
from shardrun.models.options import Options
from shardrun.models.vision import labels, samples
from shardrun.models.vision.preprocess import HINT, Preprocess

_SUMMARY = ("best scores", "best classes", "sum of exponents", "least score", "sum of scores")


class NetworkTask(BuiltIn):
    """Reads images and arrays for a network. A subclass turns the outputs into results."""

    options: ClassVar[tuple[str, ...]] = ()
    """The options that not every task takes."""

    def __init__(self, network: Network, preprocess: Preprocess | None, options: Options) -> None:
        self.network, self.device, self.runtime = network, network.device, network.runtime
        self.images = None if preprocess is None else samples.ImageReader(network, preprocess, options)
        self.include = (*(IMAGE_GLOBS if samples.takes_images(network) else ()), *ARRAY_GLOBS)
        self.overlaps, self.fast_paths = network.overlaps, network.fast_paths
        self.half_precision = network.half_precision
        self._output = options.text("output", None)
        if network.outputs:  # so that a wrong name is refused even where no trial image is run
            self._pick({port.name: None for port in network.outputs})
        self.reduce: Reduce | None = self._pick
        """What is done to every batch's outputs on the device, unless that depends on the batch."""

    @property
    def input_size(self) -> tuple[int, int] | None:
        """The one size at which the model will see images, if there is one."""
        return self.images.preprocess.size if self.images else None

    def load(self, item: Item) -> Sample:
        if samples.is_array_file(require_file(item)):
            return samples.read_arrays(item, self.network, keep_batch=self.task == "raw")
        if self.images is not None:
            return self._fit(item, self.images, self.images.read(item))
        if samples.takes_images(self.network):
            # Only now is it known that the inputs are not all arrays. No image can work, so the run must stop.
            raise UsageError(f"{self.network.name} does not say how its images are prepared.\n{HINT}")
        raise ItemError(f"{item.name} is not a .npy or .npz file, and {self.network.name} takes only arrays.")

    def start(self, batch: list[Sample]) -> Callable[[], list[Any]]:
        if batch[0].resizing and not (self.images and self.images.resizes_on_device):  # loaded by another model copy
            batch = list(map(samples.resized, batch))
        wait = self.network.start(batch, self.reduce or dict)
        return lambda: self._results(wait())

    def free_memory(self) -> None:
        self.network.free_memory()

    def set_threads(self, count: int) -> None:
        self.network.set_threads(count)

    def _results(self, columns: Columns) -> list[Any]:
        raise NotImplementedError

    def _not_finite(self, what: str) -> ItemError:
        kind = HalfPrecisionError if self.network.is_mixed else ItemError
        return kind(f"{self.network.name} gave NaN or infinite {what}.")

    def _wrong_output(self, what: str, wanted: str = "a score for each class") -> UsageError:
        return UsageError(
            f"{self.network.name} gives {what} for an item, not {wanted}.\n"
            "Choose another --task, or another of its outputs with -o output=NAME."
        )

    def _fit(self, item: Item, images: samples.ImageReader, sample: Sample) -> Sample:
        if images.preprocess.size is None and not images.fits(size := sample.model_size):  # a stated size was tried
            raise ItemError(
                f"{item.name} is {describe(size)}, and {self.network.name} takes only {describe(images.fixed_size)}.\n"
                "Have it resized with -o size=HEIGHTxWIDTH."
            )
        return sample

    def _pick(self, outputs: Tensors) -> Tensors:
        """Keep the output that `-o output` names, or else the first."""
        name = next(iter(outputs)) if self._output is None else self._output
        if name not in outputs:
            known = ", ".join(outputs)
            raise UsageError(f"{self.network.name} has no output {name!r}.{suggest(name, outputs)}\nIt has: {known}.")
        return {name: outputs[name]}


def _squeezed(columns: Columns) -> list[Array]:
    """Each sample's part of the one output, without the axes of length one that pooling leaves."""
    (column,) = columns.values()
    return [np.atleast_1d(array.squeeze()) for array in column]


class Classify(NetworkTask):
    task, suffix, measure = "classify", ".json", LABELS
    options = ("top_k", "labels", "activation")

    def __init__(self, network: Network, preprocess: Preprocess | None, options: Options) -> None:
        super().__init__(network, preprocess, options)
        self._top_k = options.integer("top_k", 5)
        self._activation = options.choice("activation", ("softmax", "sigmoid", "none"), None)
        self._gives_logits = False
        self._imagenet = preprocess is not None and preprocess.imagenet
        file = options.file("labels")
        self.labels = None if file is None else labels.read(file)
        self.reduce = self._reduce

    def _reduce(self, outputs: Tensors) -> Tensors:
        """Reduce batch x classes scores on the device. Any other shape is handled on the host."""
        ((name, scores),) = self._pick(outputs).items()
        if scores.ndim != 2 or scores.shape[1] == 1 or "float" not in str(scores.dtype):
            return {name: scores}
        return self._summary(scores, self.network.xp, self.network.top_k)

    def _summary(self, scores: Any, xp: Any, best: Callable[[Any, int], tuple[Any, Any]]) -> Tensors:
        """Each row's top k, at least two, and the softmax denominator, minimum and sum that `_scores` needs."""
        scores = xp.asarray(scores, dtype=xp.float32)
        values, classes = best(scores, min(max(2, self._top_k), len(self._names(scores.shape[1]))))
        with np.errstate(invalid="ignore"):
            exponents = xp.exp(scores - xp.amax(values, 1)[:, None]).sum(1)
            return dict(zip(_SUMMARY, (values, classes, exponents, xp.amin(scores, 1), scores.sum(1)), strict=True))

    def _results(self, columns: Columns) -> list[Predictions]:
        if len(columns) == 1:
            outputs = np.stack(_squeezed(columns))
            if outputs.ndim != 2 or outputs.dtype.kind != "f":
                raise self._wrong_output(f"{outputs.dtype} values shaped {describe(outputs.shape[1:])}")
            columns = self._summary(outputs, np, top_k)
        values, classes, *others = (np.reshape(columns[key], (len(columns[key]), -1)) for key in _SUMMARY)
        assert self.labels is not None
        if (rows := others[0].shape[1]) != 1:
            raise self._wrong_output(f"values shaped {describe((rows, len(self.labels)))}")
        order = np.arange(len(values))[:, None], np.lexsort((classes, -values))
        scores = self._scores(values[order], *others).astype(float).round(8)[:, : self._top_k]
        found = zip(classes[order].tolist(), scores.tolist(), values[order][:, :2].tolist(), strict=True)
        return [Predictions(best, row, self.labels, outputs) for best, row, outputs in found]

    def _names(self, count: int) -> list[str]:
        if self.labels is None:
            self.labels = (labels.imagenet(count) if self._imagenet else None) or [str(i) for i in range(count)]
        if len(self.labels) != count:
            raise UsageError(
                f"{self.network.name} has {count} classes, and there are {len(self.labels)} labels.\n"
                "Give -o labels a file with one label for each class."
            )
        return self.labels

    def _scores(self, best: Array, exponents: Array, least: Array, total: Array) -> Array:
        if not np.isfinite(exponents).all():
            raise self._not_finite("scores")
        if self._activation == "none":
            return best
        if self._activation == "sigmoid":
            return np.asarray(np.exp(-np.logaddexp(0, -best)))
        if len(self.labels or ()) == 1:
            raise UsageError(
                f"{self.network.name} gives a single score, which softmax would always turn into 1.\n"
                "Give -o activation=sigmoid if it is a logit, or -o activation=none to keep it as it is."
            )
        scores: Array = np.exp(best - best[:, :1]) / exponents
        # Once a score has been negative, a row that happens to sum to one is not taken for probabilities.
        self._gives_logits = self._gives_logits or bool(least.min() < 0)
        if self._activation is None and not self._gives_logits:
            # A model that ends in softmax gets no second one. The margin allows for half precision.
            return np.where(abs(total - 1) < 0.005, best, scores)
        return scores


class Embed(NetworkTask):
    task, suffix, measure = "embed", ".npy", VECTORS

    def _results(self, columns: Columns) -> list[Array]:
        vectors = [array.astype(np.float32) for array in _squeezed(columns)]
        if not all(np.isfinite(vector).all() for vector in vectors):
            raise self._not_finite("values")
        return vectors


class Raw(NetworkTask):
    task, suffix = "raw", ".npz"

    def __init__(self, network: Network, preprocess: Preprocess | None, options: Options) -> None:
        super().__init__(network, preprocess, options)
        self.reduce = dict if self._output is None else self._pick

    def _results(self, columns: Columns) -> list[dict[str, Array]]:
        if self.network.is_mixed and not all(np.isfinite(row).all() for column in columns.values() for row in column):
            raise self._not_finite("values")
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
