import pytest
import torch

from shardrun.errors import ItemError
from shardrun.models import faults
from tests.services.fake_cuda import cuda  # noqa: F401


class Fail(Exception):
    """ONNX Runtime's errors are not RuntimeErrors."""

    __module__ = "onnxruntime.capi.onnxruntime_pybind11_state"


def test_the_machines_memory_is_told_from_the_gpus():
    host = MemoryError(), RuntimeError("DefaultCPUAllocator: can't allocate memory")
    gpus = torch.OutOfMemoryError("CUDA out of memory"), Fail("Failed to allocate memory for requested buffer")
    assert list(map(faults.is_about_host, host + gpus)) == [True, True, False, False]


class Unspeakable(RuntimeError):
    def __str__(self):
        return self.message


@pytest.mark.parametrize(
    ("error", "out_of_memory", "sticky"),
    [
        (torch.OutOfMemoryError("anything"), True, False),
        (MemoryError(), True, False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True, False),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True, False),
        (RuntimeError("cuFFT error: CUFFT_ALLOC_FAILED"), True, False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"), True, False),
        (RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasSgemm(handle)`"), False, False),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), True, False),
        (Fail("Failed to allocate memory for requested buffer of size 1024"), True, False),
        (Fail("Available memory of 0 is smaller than requested bytes of 256"), True, False),
        (RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "c10/cuda/CUDACachingAllocator.cpp"'), True, False),
        (RuntimeError("RESOURCE_EXHAUSTED: Allocation (size=1024) would exceed memory (size=512)"), True, False),
        (RuntimeError("429 RESOURCE_EXHAUSTED. You exceeded your current quota"), False, False),
        (Fail("CUDA failure 999: unknown error"), False, True),
        (RuntimeError("CUDA error: device-side assert triggered"), False, True),
        (Fail("CUDA failure 719: unspecified launch failure"), False, True),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), False, False),
        (RuntimeError("/onnxruntime_src/cuda_call.cc:123 CUDA failure 2: out of memory"), True, False),
        (ValueError("cannot parse 'illegal address'"), False, False),
        (ValueError("CUDA error: out of memory, device-side assert"), False, False),
        (RuntimeError("line 3 is not a number: CUDA error: out of memory, device-side assert"), False, False),
        (Unspeakable(), False, False),
        (ItemError("train.py exited with status 1: CUDA error: out of memory, device-side assert"), False, False),
    ],
)
def test_faults_are_told_apart_also_when_wrapped(error, out_of_memory, sticky):
    wrapped = ValueError("the pipeline failed")
    wrapped.__cause__ = error
    for each in (error, wrapped):
        assert (faults.is_out_of_memory(each), faults.is_sticky_cuda_error(each)) == (out_of_memory, sticky)


def test_a_device_that_can_be_asked_outranks_any_words(cuda):
    error = RuntimeError("CUDA error: device-side assert triggered")
    assert not faults.is_sticky_cuda_error(error)
    cuda.sticky = "CUDA error: device-side assert triggered"
    assert faults.is_sticky_cuda_error(error)
    assert faults.is_sticky_cuda_error(faults.true_cause(ValueError("anything")))


def test_no_engine_is_lack_of_memory_only_with_evidence(cuda):
    error = RuntimeError("GET was unable to find an engine to execute this computation")
    assert (faults.is_out_of_memory(error), faults.is_out_of_memory(error, has_worked=True)) == (False, True)
    cuda.free_bytes = 2**20
    assert faults.is_out_of_memory(error)


def test_the_cause_is_the_first_line_but_in_a_torchscript_error():
    assert faults.first_line(RuntimeError("CUDA error: x\nFor debugging pass y")) == "CUDA error: x"
    scripted = "The following operation failed in the TorchScript interpreter.\n  File\nRuntimeError: x\nPass y"
    assert faults.first_line(RuntimeError(scripted)) == "RuntimeError: x"
