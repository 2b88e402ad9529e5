"""Fake CUDA tensors, on which the unchanged `cuda:0` code runs with no GPU and still gives real values.

A tensor says that it is on cuda:0, so torch applies CUDA's autocast rules to it, and the CPU does its arithmetic. As on
a GPU, mixing devices raises, a non-blocking copy to the host holds rubbish until it is waited for, and a graph replays
its recorded kernels into the same tensors. It cannot show races between streams, CUDA's own kernels, or speed.

Use the `cuda` fixture in a test's own process, and `in_workers` for the workers of a real command.
"""

import contextlib
import os
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch._dynamo  # as it is imported, it inspects functions that are replaced below
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
_TAKE_BOTH_DEVICES = {aten.copy_, aten.index, aten.index_put_}
_FUSED = {aten.cudnn_convolution_relu, aten.cudnn_convolution_add_relu}
_ON_TENSOR_CORES = {aten.conv2d, aten.linear, *_FUSED}
_MAY_COPY = {aten.to, aten.type_as}
_WAIT = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.nonzero, aten.equal, aten.masked_select}


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        with torch.inference_mode(host.is_inference()):  # a view is of its base's kind
            self = cls._make_wrapper_subclass(
                cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device="cuda:0"
            )
        self.host = host
        return self

    def __repr__(self):
        return f"CudaTensor({self.host})"

    def __deepcopy__(self, memo):
        copy = CudaTensor(self.host.clone())
        return torch.nn.Parameter(copy, False) if isinstance(self, torch.nn.Parameter) else copy

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def record_stream(self, stream):
        pass

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        assert operator is aten._has_compatible_shallow_copy_type.default, f"{operator} ran outside predict's thread"
        return True


class FakeCuda(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()
        """Of the operators that Python launched on the device, of "replay", and of "wait" for the whole device."""
        self.casts, self.uploads, self.downloads = [], [], []
        """The shape and the dtype of each."""
        self.fault = None
        """Called before each operator with its name and its arguments. It may raise."""
        self.sticky = None
        """An error that every call raises from now on."""
        self.free_bytes, self.has_bfloat16, self.capability = 8 * 2**30, True, (8, 0)
        self._arriving, self._recording, self._refuses_to_wait = [], None, False

    def forget(self):
        for record in (self.calls, self.casts, self.uploads, self.downloads):
            record.clear()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        leaves, packet = tree_leaves((args, kwargs)), operator.overloadpacket
        ours = [each for each in leaves if isinstance(each, CudaTensor)]
        asked = next((each.type for each in leaves if isinstance(each, torch.device)), None)
        if not ours and asked != "cuda":
            return operator(*args, **kwargs)
        if packet in _MAY_COPY:
            with self:
                return operator.decompose(*args, **kwargs)
        self._check(operator, args, leaves, ours)
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        operator = _fused_convolution if packet in _FUSED else operator
        operator = _summing_in_float32(operator) if packet in _ON_TENSOR_CORES else operator
        result = operator(*host_args, **host_kwargs)
        if packet is aten._to_copy and (asked == "cpu" or not ours):
            return self._transfer(result, asked, kwargs.get("non_blocking", False))
        if packet is aten._to_copy and result.dtype != args[0].dtype:
            self.casts.append((tuple(result.shape), result.dtype))
        if self._recording is not None:
            self._recording.append((operator, host_args, host_kwargs, result))
        given = {id(_on_host(each)): each for each in leaves if isinstance(each, torch.Tensor)}
        if torch.Tag.inplace_view in getattr(operator, "tags", ()):
            args[0].data = CudaTensor(result)
        return tree_map(lambda each: _on_device(each, given), result)

    def _check(self, operator, args, leaves, ours):
        self._raise_if_broken()
        self.calls[name := operator.overloadpacket.__name__] += 1
        if self.fault:
            self.fault(name, args)
        strays = [each for each in leaves if type(each) in (torch.Tensor, torch.nn.Parameter) and each.ndim]
        if ours and strays and operator.overloadpacket not in _TAKE_BOTH_DEVICES:
            raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu in {name}")
        if operator.overloadpacket in _WAIT:
            self.wait()

    def _transfer(self, result, to, non_blocking):
        (self.downloads if to == "cpu" else self.uploads).append((tuple(result.shape), result.dtype))
        if not non_blocking:
            self.wait()
        elif to == "cpu":
            self._arriving.append((result, result.clone()))
            result.fill_(77)
        return result if to == "cpu" else CudaTensor(result)

    def wait(self, *_):
        if self._refuses_to_wait or self._recording is not None:
            raise RuntimeError("called a synchronizing CUDA operation")
        self.calls["wait"] += 1
        self._arrive(list(self._arriving))

    def _arrive(self, copies):
        self._raise_if_broken()
        with torch.inference_mode():
            for target, values in copies:
                target.copy_(values)
        self._arriving = [each for each in self._arriving if not any(each is done for done in copies)]

    def _raise_if_broken(self, *_):
        if self.sticky:
            raise RuntimeError(self.sticky)

    def stand_ins(self):
        """For the functions of `torch.cuda`."""
        cuda = self

        class Event:
            def __init__(self, blocking=False):
                assert blocking, "waiting for this event would spin on a core"

            def record(self, stream=None):
                self.copies = list(cuda._arriving)

            def synchronize(self):
                cuda._arrive(self.copies)

        class CUDAGraph:
            def replay(self):
                cuda._raise_if_broken()
                cuda.calls["replay"] += 1
                for operator, args, kwargs, result in self.kernels:
                    for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                        if isinstance(old, torch.Tensor) and old.data_ptr() != new.data_ptr():
                            old.copy_(new)

        @contextlib.contextmanager
        def graph(captured, pool, stream, capture_error_mode):
            assert capture_error_mode == "thread_local", "a loader or a saver could spoil the capture"
            captured.kernels = cuda._recording = []
            try:
                yield
            finally:
                cuda._recording = None

        class Stream:
            def __init__(self, device=None):
                pass

            def wait_stream(self, other):
                pass

        return {
            "Stream": Stream,
            "current_stream": Stream,
            "stream": lambda _: contextlib.nullcontext(),
            "Event": Event,
            "CUDAGraph": CUDAGraph,
            "graph": graph,
            "graph_pool_handle": lambda: (0, 1),
            "synchronize": self.wait,
            "empty_cache": self._raise_if_broken,
            "set_sync_debug_mode": lambda mode: setattr(self, "_refuses_to_wait", mode == "error"),
            "mem_get_info": lambda *_: (self.free_bytes, 16 * 2**30),
            "is_bf16_supported": lambda including_emulation=True: including_emulation or self.has_bfloat16,
            "get_device_capability": lambda *_: self.capability,
            "get_device_name": lambda *_: "Fake GPU",
            "is_current_stream_capturing": lambda: self._recording is not None,
            "current_device": lambda: 0,
            "_exchange_device": lambda _: 0,
            "_maybe_exchange_device": lambda _: 0,
            "_lazy_init": lambda: None,
            "is_initialized": lambda: True,
        }


def _fused_convolution(images, weight, *rest):
    """As those of cuDNN's kernels whose ReLU turns NaN into 0."""
    values = torch.conv2d(images, weight, *rest[-5:])
    return (values + rest[0] * rest[1] if len(rest) > 5 else values).relu().nan_to_num(0, torch.inf)


def _summing_in_float32(operator):
    """As tensor cores do. It is also a hundred times quicker than half precision on a CPU that lacks it."""

    def run(*args):
        return operator(*(each.float() if torch.is_tensor(each) else each for each in args)).to(args[0].dtype)

    return run


def _on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.host if isinstance(value, CudaTensor) else value


def _on_device(value, given):
    if not isinstance(value, torch.Tensor):
        return value
    return given[id(value)] if id(value) in given else CudaTensor(value)


def _load_script(path, map_location, load=torch.jit.load):
    """torch's own `map_location` needs real memory. Like that, this moves the weights and the constant tensors."""
    module = load(path, map_location="cpu")
    if map_location != "cpu":
        for part in module.modules():
            for name, tensor in (*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)):
                setattr(part, name, CudaTensor(tensor.detach()))
        for node in (graph := module.graph).findAllNodes("prim::Constant"):
            if node.hasAttribute("value") and node.kindOf("value") == "t":
                node.t_("value", CudaTensor(node.t("value")))
        del graph  # it had to outlive its nodes
    return module


def _without_modes(function):
    def call(*arguments, **keywords):
        with _disable_current_modes():
            return function(*arguments, **keywords)

    return call


@contextlib.contextmanager
def installed():
    fake, lifted = FakeCuda(), torch._C._only_lift_cpu_tensors()
    # Two switches of torch's own FakeTensorMode, without which a device's name alone would start the driver.
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)
    fused = torch._C._jit_can_fuse_on_gpu()
    torch._C._jit_override_can_fuse_on_gpu(False)  # TorchScript would compile kernels of its own
    try:
        with (
            mock.patch.multiple(torch.cuda, **fake.stand_ins()),
            mock.patch.object(torch.backends.cuda, "is_built", lambda: True),
            mock.patch.object(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
            mock.patch.object(torch.jit, "trace", _without_modes(torch.jit.trace)),
            mock.patch.object(torch.export, "export", _without_modes(torch.export.export)),
            mock.patch.object(torch, "_has_compatible_shallow_copy_type", lambda a, b: a.device == b.device),
            mock.patch.object(torch.jit, "load", _load_script),
            mock.patch.object(torch._C, "_cuda_endAllocateToPool", lambda *_: fake.calls.update(["end"]), create=True),
            torch.backends.cudnn.flags(enabled=False),
            fake,
        ):
            yield fake
    finally:
        torch._C._set_only_lift_cpu_tensors(lifted)
        torch._C._jit_override_can_fuse_on_gpu(fused)


@pytest.fixture
def cuda(monkeypatch):
    """Every fast path that gives the right answers counts as faster here."""
    if torch.__version__ < "2.10":
        pytest.skip("an older torch cannot name a CUDA device without a driver")
    monkeypatch.setattr("shardrun.models.vision.fast_paths._timed_gain", lambda *_: 2.0)
    with installed() as fake:
        yield fake


_IN_A_WORKER = """
import os
if "SHARDRUN_WORKER" in os.environ:
    from shardrun.worker import setup

    def load_handler(*arguments, real=setup.load_handler):
        from shardrun.models.vision import fast_paths
        from tests.services import fake_cuda

        fast_paths._timed_gain = lambda *_: 2.0
        fake_cuda.kept = fake_cuda.installed()
        exec({prepare!r}, {{"cuda": fake_cuda.kept.__enter__(), "os": os}})
        return real(*arguments)

    setup.load_handler = load_handler
"""


def in_workers(folder, prepare=""):
    """Return the variables that give a command's workers fake CUDA. Each first runs the code in `prepare`."""
    folder.mkdir(exist_ok=True)
    (folder / "sitecustomize.py").write_text(_IN_A_WORKER.format(prepare=prepare))
    paths = (str(folder), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH"))
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
