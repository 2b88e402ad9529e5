"""The fast paths of a torch network on a GPU, each checked against the plain path as the model loads.

None is given up for its timing: other workers share the GPU by then, and what both save is the host's time under load.
"""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch

from shardrun.models.base import FIRST_BATCH_ON_A_GPU
from shardrun.models.network import Reduce
from shardrun.models.torch.graphs import Graph
from shardrun.models.torch.network import TorchNetwork
from shardrun.models.torch.resize import FILTERS
from shardrun.models.vision.fast_paths import Answer, RejectedError, Trial, close, speedup, try_fast_path

_GRAPH_SIZES = (8, 32, 64, 128)
_LONG_BATCH = 0.05
"""Launching kernels is a small part of a batch that takes more seconds than this."""
_PHOTO_SHAPES = ((375, 500), (500, 333), (480, 480), (160, 213))


def tune(network: TorchNetwork, trial: Trial | None) -> None:
    """Give a network its final form, and on a GPU take the fast paths that pass their trial."""
    network.finalise()
    if trial is None or trial.reduce is None or network.device == "cpu":
        return
    with torch.inference_mode():
        if not network.is_compiled:
            try_fast_path(network, "CUDA graphs", partial(_capture, network, trial, trial.reduce))
        if trial.images.preprocess.interpolation in FILTERS:
            try_fast_path(network, "resizing on the GPU", partial(_resize, network, trial))
    torch.cuda.empty_cache()


def _capture(network: TorchNetwork, trial: Trial, reduce: Reduce) -> float:
    """Capture a graph for each batch size, from the smallest up to the first that takes long."""
    largest = network.largest_batch or _GRAPH_SIZES[-1]
    sizes = sorted({min(max(size, network.smallest_batch), largest) for size in _GRAPH_SIZES})
    examples, gains = trial.examples(sizes[-1] + 1), list[float]()
    compute = partial(network.compute, encoding=trial.images.encoding, reduce=reduce)

    def add(size: int) -> float:
        # Tested on other images than it was captured with, to catch a graph that returns stale outputs.
        captured, tried = (network.upload_images(examples[first : first + size]) for first in (0, 1))
        graph, download = Graph(compute, captured), network.transfers.download
        graph.gain = speedup(lambda: download(graph(tried))(), lambda: download(compute(tried))(), close, least=0)
        network.graphs[(reduce, trial.size, size)] = graph
        gains.append(graph.gain)
        began = time.perf_counter()
        download(graph(tried))()
        return time.perf_counter() - began

    for size in sizes:
        try:
            if add(size) > _LONG_BATCH:
                break
        except (RejectedError, torch.OutOfMemoryError):
            if not gains:
                raise
            break
    return gains[0]


def _resize(network: TorchNetwork, trial: Trial) -> float:
    """Resize on the GPU from now on, if that gives the loaders' pixels."""
    images, rng = trial.images, np.random.default_rng(0)
    decoded = [rng.integers(0, 256, (*shape, 4), np.uint8) for shape in _PHOTO_SHAPES]
    if not (decoded := [pixels for pixels in decoded if images.unresized(pixels)]):
        raise RejectedError("this preprocessing does not allow it")
    decoded *= FIRST_BATCH_ON_A_GPU // len(decoded)

    def agree(ours: Answer, theirs: Answer) -> bool:
        difference = abs(ours["pixels"].astype(int) - theirs["pixels"])
        return bool(difference.max() <= 2 and difference.mean() < 0.05)

    with ThreadPoolExecutor(trial.threads) as loaders:

        def load(on_gpu: bool) -> Answer:
            batch = filter(None, map(images.unresized, decoded)) if on_gpu else loaders.map(images.prepared, decoded)
            return network.transfers.download({"pixels": network.upload_images(list(batch))})()

        gain = speedup(partial(load, on_gpu=True), partial(load, on_gpu=False), agree, least=0)
    images.resizes_on_device = True
    return gain
