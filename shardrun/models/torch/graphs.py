"""CUDA graphs: a batch's hundreds of kernels, recorded once and launched by one call."""

import contextlib
import warnings
from collections.abc import Callable, Iterator

import torch

from shardrun.models.network import Tensors

_LAUNCH_BOUND_GAIN = 1.25


class Graph:
    """A recording of `compute`, for inputs of the example's shape. Make it and call it in inference mode."""

    def __init__(self, compute: Callable[[torch.Tensor], Tensors], example: torch.Tensor) -> None:
        self._input = example.clone(memory_format=torch.contiguous_format)
        self._graph = torch.cuda.CUDAGraph()
        self.gain = 1.0
        """How many times faster it was found to be than `compute`."""
        current, side = torch.cuda.current_stream(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
        side.wait_stream(current)
        try:
            with torch.cuda.stream(side):  # also restores the stream, which a failed capture does not
                for _ in range(2):  # libraries set themselves up, and TorchScript specialises, outside the capture
                    compute(self._input)
                with _sync_forbidden():
                    compute(self._input)
                with _capturing(self._graph, side):
                    self._outputs = compute(self._input)
        finally:
            current.wait_stream(side)

    def worth_using(self, count: int) -> bool:
        """Whether a batch of `count` is quicker padded to this size. If launch-bound, any count costs the same."""
        return count <= len(self._input) and (self.gain >= _LAUNCH_BOUND_GAIN or count * self.gain >= len(self._input))

    def __call__(self, pixels: torch.Tensor) -> Tensors:
        self._input.copy_(pixels)
        self._graph.replay()
        return {name: tensor.clone() for name, tensor in self._outputs.items()}  # the next replay overwrites them


@contextlib.contextmanager
def _capturing(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> Iterator[None]:
    pool = torch.cuda.graph_pool_handle()
    try:
        # Other threads may call CUDA meanwhile, for instance to free a pinned buffer.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            yield
    except Exception:
        # After a failed capture, torch's allocator may stay in capture mode and never free memory again.
        for name in ("_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool"):  # its new and its old name
            with contextlib.suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(torch.cuda.current_device(), pool)
        raise


@contextlib.contextmanager
def _sync_forbidden() -> Iterator[None]:
    """A model that synchronises with the host cannot be captured. Raise for that before a capture starts."""
    with warnings.catch_warnings(action="ignore"):  # torch calls this mode a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
