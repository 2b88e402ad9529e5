"""Open an ONNX Runtime session with no silent fallback to the CPU, within the worker's thread and memory limits."""

import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shardrun.errors import DeviceError, UsageError, missing_extra
from shardrun.models import faults
from shardrun.models.base import Placement

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_FATAL_ONLY = 4
_UNSUPPORTED_ARCH = "no kernel image|ARCH_MISMATCH"
_NO_LIBRARY = r"([\w.+-]+): cannot open shared object"


def open_session(path: str, placement: Placement) -> tuple[Any, str]:
    """Return the session, and a line for the log that names the runtime and the provider."""
    try:
        import onnxruntime
    except ImportError as error:
        raise missing_extra("An ONNX model", "onnx" if sys.platform == "darwin" else "onnx-gpu") from error
    if placement.device == "cpu":
        session = _open(onnxruntime, path, placement, [_CPU])
    else:
        session = _open_on_gpu(onnxruntime, path, placement)
    return session, f"onnxruntime {onnxruntime.__version__}, {session.get_providers()[0]}"


def run(session: Any, outputs: list[str], feed: dict[str, Any], shrink: bool = False) -> list[Any]:
    """Run the session. With `shrink`, its memory arena releases the unused blocks afterwards."""
    import onnxruntime

    options = None
    if shrink:
        options = onnxruntime.RunOptions()
        arena = "gpu:0" if _CUDA in session.get_providers() else "cpu:0"
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena)
    try:
        return list(session.run(outputs, feed, options))
    except Exception as error:
        # Kernels and cuDNN are loaded at their first use, so a session can open on a GPU that it cannot run on.
        if re.search(f"{_UNSUPPORTED_ARCH}|{_NO_LIBRARY}", str(error)):
            raise _gpu_error(onnxruntime, str(error)) from error
        raise


def cuda_settings(placement: Placement) -> dict[str, str]:
    settings = {
        # The default tries every algorithm again for each new input shape, at up to a second a time.
        "cudnn_conv_algo_search": "HEURISTIC",
        # The default doubles the arena as it grows, which takes memory from the GPU's other workers.
        "arena_extend_strategy": "kSameAsRequested",
    }
    if placement.memory_bytes is not None:
        settings["gpu_mem_limit"] = str(placement.memory_bytes)
    elif placement.memory_fraction is not None:
        raise UsageError(
            "This GPU does not report its memory, so --gpu-memory cannot be a part of it. Give it as 6GiB."
        )
    return settings


def _open(onnxruntime: Any, path: str, placement: Placement, providers: list[Any]) -> Any:
    settings = onnxruntime.SessionOptions()
    # By default it takes every core of the machine, whatever was allotted, and spins on them between runs.
    settings.intra_op_num_threads = placement.threads
    settings.inter_op_num_threads = 1
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.log_severity_level = _FATAL_ONLY  # Errors arrive as exceptions too, and out of memory is routine.
    try:
        # By path and not by bytes, so that external data files are found.
        session = onnxruntime.InferenceSession(path, settings, providers=providers, enable_fallback=False)
    except Exception as error:  # Its exceptions share no base class.
        if faults.is_device_fault(error):
            raise  # A fault of this GPU, not of the installation: the others may be fine.
        if re.search(f"(CUDA|CUDNN|CUBLAS) failure|{_UNSUPPORTED_ARCH}|{_NO_LIBRARY}", str(error)):
            raise _gpu_error(onnxruntime, str(error)) from error
        raise UsageError(
            f"{path} could not be loaded: {_readable(str(error))}\n"
            "Check that it is a complete ONNX model, with any external data file beside it."
        ) from error
    session.disable_fallback()  # Or a failure in the middle of a run would move the model to the CPU.
    return session


def _open_on_gpu(onnxruntime: Any, path: str, placement: Placement) -> Any:
    if _CUDA not in onnxruntime.get_available_providers():
        raise UsageError(
            f"onnxruntime {onnxruntime.__version__} cannot use the GPU: the installed package is the one for CPUs.\n"
            "Run `pip uninstall -y onnxruntime && pip install --force-reinstall onnxruntime-gpu`, "
            "or use the CPU with --gpus none."
        )
    with _captured_stderr() as stderr:
        onnxruntime.preload_dlls()  # Finds the CUDA libraries that came with torch, without importing it.
        session = _open(onnxruntime, path, placement, [(_CUDA, cuda_settings(placement)), _CPU])
    if _CUDA not in session.get_providers():  # It has fallen back to the CPU, and only its log says why.
        raise _gpu_error(onnxruntime, "".join(stderr))
    return session


def _gpu_error(onnxruntime: Any, report: str) -> DeviceError:
    cuda = getattr(onnxruntime, "cuda_version", "") or "its CUDA version"
    if missing := re.search(_NO_LIBRARY, report):
        cause = f"the library {missing[1]} is missing"
        fix = "Check the NVIDIA driver" if missing[1] == "libcuda.so.1" else "Install 'onnxruntime-gpu[cuda,cudnn]'"
    elif "driver version is insufficient" in report:
        cause = f"the NVIDIA driver is missing, or too old for CUDA {cuda}"
        fix = "Update the driver, install an onnxruntime-gpu built for an older CUDA"
    elif re.search(_UNSUPPORTED_ARCH, report):
        cause, fix = "this build has no code for the card", "Install an onnxruntime-gpu built for it"
    else:
        cause = _readable(report).rstrip(".") or "it fell back to the CPU"
        fix = "Check the driver with `shardrun doctor`"
    return DeviceError(
        f"onnxruntime {onnxruntime.__version__} cannot use the GPU: {cause}.\n{fix}, or use the CPU with --gpus none."
    )


def _readable(report: str) -> str:
    """The readable part of an error, without colours, codes and C++ signatures."""
    plain = re.sub(r"\x1b\[[0-9;]*m", "", report).strip()
    if failure := re.search(r"(CUDA|CUDNN|CUBLAS) failure [^;]*", plain):
        return failure[0].strip()
    return re.sub(r"^.*\[ONNXRuntimeError\] : \d+ : \w+ : (Load model from .*? failed:)?", "", plain.partition("\n")[0])


@contextmanager
def _captured_stderr() -> Iterator[list[str]]:
    """Collect what C++ code writes to standard error. The list is filled when the block ends."""
    stderr: list[str] = []
    sys.stderr.flush()
    with tempfile.TemporaryFile() as file:
        original = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield stderr
        finally:
            os.dup2(original, 2)
            os.close(original)
            file.seek(0)
            stderr.append(file.read().decode(errors="replace"))
