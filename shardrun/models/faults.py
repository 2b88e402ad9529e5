"""Tell a device's faults apart, without importing any runtime.

An exception may quote an item, so its message counts only if a runtime raised it. CUDA is also asked, if it is in use.
"""

import contextlib
import gc
import re
import sys
from collections.abc import Iterator
from typing import Any

from shardrun.errors import ItemError, message_of

_RUNTIMES = re.compile(r"(torch|onnxruntime|tensorflow|tensorrt|jax(lib)?|cupy(_backends)?|triton|numba|pycuda)\b")
_RUNTIME_OPENING = re.compile(
    r"CUDA |cu[A-Z]\w+ (error|failure)|HIP |MPS |Triton Error|NVML_SUCCESS|RESOURCE_EXHAUSTED|\S*(?i:onnxruntime)"
    r"|\[enforce fail|DefaultCPUAllocator|(GET|FIND) was unable|Unable to find a|The following operation failed in"
)
"""How the runtimes begin the messages of the errors that they raise as a plain RuntimeError."""
_OUT_OF_MEMORY = re.compile(
    r"out of memory|CU(BLAS_STATUS|DNN_STATUS|FFT)_ALLOC_FAILED|CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"
    r"|CUBLAS_STATUS_NOT_INITIALIZED.{0,20}cublasCreate|can't allocate memory"
    r"|Failed to allocate memory for requested buffer|is smaller than requested bytes"
    r"|RESOURCE_EXHAUSTED.{0,1000}(allocat|memory)|OOM when allocating"
    # On a MIG instance or a Jetson, torch fails this assertion while it words its own out-of-memory error.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED.{0,1000}CUDACachingAllocator",
    re.IGNORECASE,
)
_CUDA_CODES = re.compile("ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|(torch|cuda|memory)[.]OutOfMemoryError")
"""A program may print no more than these names."""
_OF_THE_HOST = re.compile("can't allocate memory|heap out of memory")
_NO_ENGINE = re.compile("unable to find (an engine|a valid cuDNN algorithm)", re.IGNORECASE)
"""cuDNN says this when it lacks memory, and more often when it is not the cuDNN that torch was built with."""
_LITTLE_MEMORY = 2**29
_STICKY = re.compile(
    r"device-side assert|illegal memory access|illegal address|unspecified launch failure|launch timed out"
    r"|illegal instruction was encountered|misaligned address|invalid program counter|hardware stack error"
    r"|uncorrectable ECC|CUDA error: unknown error|CUDA.{0,40}busy or unavailable"
    r"|CUDA_ERROR_(ILLEGAL|LAUNCH_FAILED|ASSERT)"
    r"|cuda ?(error|failure):? \(?(700|702|710|71[4-9]|999)\b",
    re.IGNORECASE,
)


class StickyCudaError(RuntimeError):
    """CUDA fails even when it is only asked to wait, so every later call in this process will fail too."""


class DoesNotFitError(ItemError):
    """An item has run out of GPU memory in a batch of one."""


def is_out_of_memory(error: BaseException, has_worked: bool = False) -> bool:
    """Whether a smaller batch might fit. `has_worked` says that the model has passed a batch in this process."""
    if any(isinstance(each, MemoryError) or type(each).__name__ == "OutOfMemoryError" for each in _chain(error)):
        return True
    words = _runtime_messages(error)
    return bool(_OUT_OF_MEMORY.search(words) or (_NO_ENGINE.search(words) and (has_worked or _little_is_free())))


def is_about_host(error: BaseException) -> bool:
    """Whether the memory that has run out is the machine's, so that a larger GPU would not help."""
    is_pythons = any(
        isinstance(each, MemoryError) and not _RUNTIMES.match(type(each).__module__) for each in _chain(error)
    )
    return is_pythons or bool(_OF_THE_HOST.search(_runtime_messages(error)))


def says_out_of_gpu_memory(stderr: str) -> bool:
    return bool((_OUT_OF_MEMORY.search(stderr) or _CUDA_CODES.search(stderr)) and not _OF_THE_HOST.search(stderr))


def is_sticky_cuda_error(error: BaseException) -> bool:
    """Whether every later CUDA call in this process will fail too."""
    if any(isinstance(each, StickyCudaError) for each in _chain(error)):
        return True
    return bool(_STICKY.search(_runtime_messages(error)) and (_cuda() is None or _device_fault()))


def is_device_fault(error: BaseException) -> bool:
    """Whether an error comes from the present state of this GPU, and not from the model or the installation."""
    return is_out_of_memory(error) or is_sticky_cuda_error(error)


def wait_for_device() -> None:
    """Wait for all that torch has given to the GPU, on any stream, if this process uses one."""
    if cuda := _cuda():
        cuda.synchronize()


def true_cause(error: BaseException) -> BaseException:
    """Return CUDA's own fault if it has one, or else `error`. A kernel's fault surfaces in whichever call is next."""
    fault = _device_fault()
    return error if fault is None or is_sticky_cuda_error(error) else StickyCudaError(first_line(fault))


def free_memory() -> None:
    """Give back what a failed call held. Call it outside the `except` block, whose traceback keeps tensors alive."""
    gc.collect()
    if cuda := _cuda():
        with contextlib.suppress(RuntimeError):  # the next call meets the same fault, and is judged for it
            cuda.empty_cache()


def first_line(error: BaseException) -> str:
    """Return the line that names the cause, without CUDA's advice after it or TorchScript's traceback before it."""
    lines = message_of(error).splitlines() or [type(error).__name__]
    if "TorchScript" in lines[0]:
        return next((line for line in reversed(lines) if re.match(r"[\w.]+Error: ", line)), lines[-1])
    return lines[0]


def first_sentence(error: BaseException) -> str:
    return first_line(error).partition(". ")[0].rstrip(".")


def _cuda() -> Any:
    cuda = sys.modules.get("torch.cuda")
    return cuda if getattr(cuda, "is_initialized", bool)() else None  # another thread may be importing it


def _device_fault() -> Exception | None:
    try:
        wait_for_device()
    except Exception as fault:
        return fault
    return None


def _runtime_messages(error: BaseException) -> str:
    return "\n".join(
        message_of(each)
        for each in _chain(error)
        if _RUNTIMES.match(type(each).__module__)
        or (isinstance(each, RuntimeError) and _RUNTIME_OPENING.match(message_of(each)))
    )


def _little_is_free() -> bool:
    try:
        return bool((cuda := _cuda()) and cuda.mem_get_info()[0] < _LITTLE_MEMORY)
    except RuntimeError:
        return False


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    # An ItemError may quote a command's output, which says nothing of this process.
    for _ in range(10):
        if error is None or isinstance(error, ItemError):
            return
        yield error
        error = error.__cause__
