"""Tell a device's faults apart by what the runtimes say, without importing any of them."""

import gc
import re
import sys
from collections.abc import Iterator

from shardrun.errors import ItemError

_OUT_OF_MEMORY = re.compile(
    r"out of memory|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED|Unable to find a valid cuDNN algorithm"
    r"|unable to find an engine|can't allocate memory|Failed to allocate memory for requested buffer"
    r"|is smaller than requested bytes|RESOURCE_EXHAUSTED.*(allocat|memory)|OOM when allocating"
    # On a MIG instance or a Jetson, torch fails this assertion while it words its own out-of-memory error.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED.*CUDACachingAllocator",
    re.IGNORECASE,
)
_STICKY = re.compile(
    r"device-side assert|illegal memory access|illegal address|unspecified launch failure|launch timed out"
    r"|illegal instruction was encountered|misaligned address|invalid program counter|hardware stack error"
    r"|uncorrectable ECC|CUDA error: unknown error|CUDA.{0,40}busy or unavailable"
    r"|CUDA_ERROR_(ILLEGAL|LAUNCH_FAILED|ASSERT)"
    r"|cuda ?(error|failure):? \(?(700|702|710|71[4-9]|999)\b",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a smaller batch might fit. The process is unharmed."""
    return any(
        isinstance(each, MemoryError) or type(each).__name__ == "OutOfMemoryError" or _OUT_OF_MEMORY.search(str(each))
        for each in _chain(error)
    )


def spoils_the_process(error: BaseException) -> bool:
    """Whether every later CUDA call in this process will fail too."""
    return any(_STICKY.search(str(each)) for each in _chain(error))


def free_memory() -> None:
    """Give back what a failed call held. Call it outside the `except` block, whose traceback keeps tensors alive."""
    gc.collect()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    # An ItemError may quote a command's output, which says nothing of this process.
    for _ in range(10):
        if error is None or isinstance(error, ItemError):
            return
        yield error
        error = error.__cause__
