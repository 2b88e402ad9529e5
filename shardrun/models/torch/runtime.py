"""Set torch up in a worker: check that it can use the GPU, and apply the memory and thread limits."""

import os
import re
import threading
import warnings

import torch

from shardrun.errors import DeviceError
from shardrun.models import faults
from shardrun.models.base import Placement

_OTHER_BUILD = "https://pytorch.org/get-started/locally"


def prepare_torch(placement: Placement) -> None:
    """Check the device, cap its memory and take this worker's share of the cores."""
    require_device(placement)
    cap_memory(placement)
    set_threads(placement.threads)


def set_threads(count: int) -> None:
    """Give the calling thread, which predicts, this many threads for torch's operators. Each loader gets one."""
    torch.set_num_threads(count)
    # torch fixes a thread's intra-op thread count when first asked there, and gives new threads the count last set.
    torch.get_num_threads()
    other = threading.Thread(target=torch.set_num_threads, args=(1,))
    other.start()
    other.join()


def require_device(placement: Placement) -> None:
    """Raise DeviceError if the worker was given a GPU that this torch cannot compute on."""
    if placement.device == "cpu":
        return
    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        raise _gpu_error("it is a build without CUDA", f"Install a CUDA build ({_OTHER_BUILD})")
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns at length about what the error below says.
            # Only a kernel that has run proves it: is_available() is true even for an unsupported architecture.
            torch.ones(1, device=placement.device).add(1).item()
    except RuntimeError as error:
        if faults.is_device_fault(error):
            raise  # A fault of this GPU, not of the installation: the others may be fine.
        raise _diagnose(error, placement.device) from error


def require_cudnn(model: "torch.nn.Module", device: str) -> None:
    """Try a convolution, if the model may have one. A mismatched cuDNN otherwise looks like out of memory."""
    if device == "cpu" or not any(parameter.ndim > 2 for parameter in model.parameters()):
        return
    try:
        values = torch.ones(8, 8, 3, 3, device=device)
        torch.nn.functional.conv2d(values, values).sum().item()
    except RuntimeError as error:
        if faults.is_device_fault(error):
            raise
        mismatch = "Run without LD_LIBRARY_PATH, where another cuDNN may hide torch's own"
        fix = mismatch if os.environ.get("LD_LIBRARY_PATH") else f"Install torch again ({_OTHER_BUILD})"
        raise _gpu_error(f"a small convolution fails with: {faults.first_line(error).rstrip('.')}", fix) from error


def cap_memory(placement: Placement) -> None:
    """Apply `--gpu-memory`. It caps torch's allocator; the CUDA context comes on top."""
    if placement.device == "cpu":
        return
    fraction = placement.memory_fraction
    if fraction is None and placement.memory_bytes is not None:
        fraction = placement.memory_bytes / torch.cuda.get_device_properties(placement.device).total_memory
    if fraction is not None:
        torch.cuda.set_per_process_memory_fraction(min(float(fraction), 1.0), torch.device(placement.device))


def _diagnose(error: Exception, device: str) -> DeviceError:
    if re.search("driver.* (too old|insufficient)", str(error)):
        return _gpu_error(
            f"it is built for CUDA {torch.version.cuda}, and the NVIDIA driver is too old for that",
            f"Update the driver, install a torch built for an older CUDA ({_OTHER_BUILD})",
        )
    if "no kernel image" in str(error):
        major, minor = torch.cuda.get_device_capability(device)
        return _gpu_error(
            f"the {torch.cuda.get_device_name(device)} has compute capability {major}.{minor}, "
            f"and this build has code only for {', '.join(torch.cuda.get_arch_list())}",
            f"Install a torch built for this card ({_OTHER_BUILD})",
        )
    return _gpu_error(faults.first_sentence(error), "Check the driver with `shardrun doctor`")


def _gpu_error(cause: str, fix: str) -> DeviceError:
    return DeviceError(
        f"torch {torch.__version__} cannot use the GPU: {cause}.\n{fix}, or use the CPU with --gpus none."
    )
