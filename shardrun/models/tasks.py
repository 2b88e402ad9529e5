"""The tasks `classify`, `embed` and `raw`, written once for every runtime."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from shardrun.errors import ItemError, UsageError, suggest
from shardrun.handler import Item
from shardrun.inputs.images import IMAGE_GLOBS
from shardrun.models import labels, samples
from shardrun.models.base import BuiltIn
from shardrun.models.network import Array, Network, Outputs, Sample, describe
from shardrun.models.options import Options
from shardrun.models.preprocess import MEND, Preprocess


class NetworkTask(BuiltIn):
    """Reads images and arrays for a network. A subclass turns the outputs into results."""

    options: ClassVar[tuple[str, ...]] = ()
    """The options that not every task takes."""

    def __init__(self, network: Network, preprocess: Preprocess | None, options: Options) -> None:
        self.network, self.device, self.runtime = network, network.device, network.runtime
        self.images = None if preprocess is None else samples.ImageReader(network, preprocess, options)
        self.include = (*(IMAGE_GLOBS if samples.takes_images(network) else ()), *samples.ARRAY_GLOBS)
        self._output = options.text("output", None)

    @property
    def input_size(self) -> tuple[int, int] | None:
        """The one size at which the model will see images, if there is one."""
        return self.images.preprocess.size if self.images else None

    def load(self, item: Item) -> Sample:
        if samples.is_array_file(item):
            return samples.read_arrays(item, self.network, keep_batch=self.task == "raw")
        if self.images is not None:
            return self._fit(item, self.images, self.images.read(item))
        if samples.takes_images(self.network):
            # Only now is it known that the inputs are not all arrays. No image can work, so the run must stop.
            raise UsageError(f"{self.network.name} does not say how its images are prepared.\n{MEND}")
        raise ItemError(f"{item.name} is not a .npy or .npz file, and {self.network.name} takes only arrays.")

    def _fit(self, item: Item, images: samples.ImageReader, sample: Sample) -> Sample:
        size = sample.arrays[0].shape[:2]
        if not images.fits(size):
            raise ItemError(
                f"{item.name} is {describe(size)}, and {self.network.name} takes only {describe(images.fixed_size)}.\n"
                "Have it resized with -o size=HEIGHTxWIDTH."
            )
        return sample

    def _pick(self, outputs: Outputs) -> Outputs:
        """Keep the output that `-o output` names, or else the first."""
        name = next(iter(outputs)) if self._output is None else self._output
        if name not in outputs:
            known = ", ".join(outputs)
            raise UsageError(f"{self.network.name} has no output {name!r}.{suggest(name, outputs)}\nIt has: {known}.")
        return {name: outputs[name]}

    def _run(self, batch: Sequence[Sample]) -> list[Array]:
        """Each sample's part of the chosen output, without the axes of length one that pooling leaves."""
        return [np.atleast_1d(array.squeeze()) for row in self.network.run(batch, self._pick) for array in row.values()]


class Classify(NetworkTask):
    options = ("top_k", "labels", "activation")

    def __init__(self, network: Network, preprocess: Preprocess | None, options: Options) -> None:
        super().__init__(network, preprocess, options)
        self.task, self.suffix = "classify", ".json"
        self._top_k = options.integer("top_k", 5)
        self._activation = options.choice("activation", ("softmax", "sigmoid", "none"), None)
        self._gives_logits = False
        self._imagenet = preprocess is not None and preprocess.imagenet
        file = options.file("labels")
        self.labels = None if file is None else labels.read(file)

    def predict(self, batch: list[Sample]) -> list[dict[str, Any]]:
        outputs = np.stack(self._run(batch))
        if outputs.ndim != 2 or outputs.dtype.kind != "f":
            raise UsageError(
                f"{self.network.name} gives {outputs.dtype} values shaped {describe(outputs.shape[1:])} for an item, "
                "not a score for each class.\nChoose another --task, or another of its outputs with -o output=NAME."
            )
        names, scores = self._names(outputs.shape[1]), self._scores(outputs.astype(np.float32, copy=False))
        return [
            {"predictions": [{"index": i, "label": names[i], "score": round(float(row[i]), 8)} for i in best]}
            for row, best in zip(scores, _best(outputs, self._top_k).tolist(), strict=True)
        ]

    def _names(self, count: int) -> list[str]:
        if self.labels is None:
            self.labels = (labels.imagenet(count) if self._imagenet else None) or [str(i) for i in range(count)]
        if len(self.labels) != count:
            raise UsageError(
                f"{self.network.name} has {count} classes, and there are {len(self.labels)} labels.\n"
                "Give -o labels a file with one label for each class."
            )
        return self.labels

    def _scores(self, outputs: Array) -> Array:
        if not np.isfinite(outputs.max(axis=1)).all():
            raise ItemError(f"{self.network.name} gave NaN or infinite scores. Half precision can cause that.")
        if self._activation == "none":
            return outputs
        if self._activation == "sigmoid":
            return np.asarray(np.exp(-np.logaddexp(0, -outputs)))
        if outputs.shape[1] == 1:
            raise UsageError(
                f"{self.network.name} gives a single score, which softmax would always turn into 1.\n"
                "Give -o activation=sigmoid if it is a logit, or -o activation=none to keep it as it is."
            )
        scores: Array = np.exp(outputs - outputs.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
        # Once a score has been negative, a row that happens to sum to one is not taken for probabilities.
        self._gives_logits |= bool(outputs.min() < 0)
        if self._activation is None and not self._gives_logits:
            # A model that ends in softmax gets no second one. The margin allows for half precision.
            finished = abs(outputs.sum(axis=1) - 1) < 0.005
            scores[finished] = outputs[finished]
        return scores


def _best(outputs: Array, count: int) -> Array:
    """The `count` best columns of each row, best first, without sorting the thousands of others."""
    count = min(count, outputs.shape[1])
    chosen = np.sort(np.argpartition(-outputs, count - 1, axis=1)[:, :count], axis=1)
    order = np.argsort(-np.take_along_axis(outputs, chosen, axis=1), axis=1, kind="stable")
    return np.take_along_axis(chosen, order, axis=1)


class Embed(NetworkTask):
    def __init__(self, network: Network, preprocess: Preprocess | None, options: Options) -> None:
        super().__init__(network, preprocess, options)
        self.task, self.suffix = "embed", ".npy"

    def predict(self, batch: list[Sample]) -> list[Array]:
        vectors = [array.astype(np.float32) for array in self._run(batch)]
        if not all(np.isfinite(vector).all() for vector in vectors):
            raise ItemError(f"{self.network.name} gave NaN or infinite values. Half precision can cause that.")
        return vectors


class Raw(NetworkTask):
    def __init__(self, network: Network, preprocess: Preprocess | None, options: Options) -> None:
        super().__init__(network, preprocess, options)
        self.task, self.suffix = "raw", ".npz"

    def predict(self, batch: list[Sample]) -> list[dict[str, Array]]:
        return self.network.run(batch, dict if self._output is None else self._pick)
