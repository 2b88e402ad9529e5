"""Asynchronous copies between the host and a worker's device."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardrun.models.network import Array


class Transfers:
    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self._stream = None if device == "cpu" else torch.cuda.Stream(self.device)  # type: ignore[no-untyped-call]

    def buffer(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Pinned host memory to fill and `upload`. torch reuses it, but only after the copy has ended."""
        return torch.empty(tuple(shape), dtype=dtype, pin_memory=self._stream is not None)

    def stack(self, arrays: Sequence[Array]) -> torch.Tensor:
        """Put arrays of one shape on the device, as a batch."""
        host = self.buffer((len(arrays), *arrays[0].shape), torch_dtype(arrays[0].dtype))
        np.stack(arrays, out=host.numpy())
        return self.upload(host)

    def upload(self, host: torch.Tensor) -> torch.Tensor:
        """Copy to the device on a separate stream, so that the copy overlaps with the batch being computed."""
        if self._stream is None:
            return host
        compute = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._stream):
            tensor = host.to(self.device, non_blocking=True)
        compute.wait_stream(self._stream)
        tensor.record_stream(compute)  # Or its memory could go to the next copy while the model still reads it.
        return tensor

    def download(self, tensors: Mapping[str, torch.Tensor]) -> Callable[[], dict[str, Array]]:
        """Queue copies to the host behind the work that makes the tensors. Return a function that waits for them."""
        copies = {
            name: (each.float() if each.dtype == torch.bfloat16 else each).detach().to("cpu", non_blocking=True)
            for name, each in tensors.items()
        }
        # A blocking event sleeps, where the default would spin on a core that a loader needs.
        done: Any = None if self._stream is None else torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        if done is not None:
            done.record(torch.cuda.current_stream(self.device))

        def wait() -> dict[str, Array]:
            if done is not None:
                done.synchronize()
            return {name: each.numpy() for name, each in copies.items()}

        return wait


@functools.cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype
