"""Layers for a CPU, each with several methods. The fastest that agrees with the plain one is found on real inputs.

Which that is depends on the processor, the shape and the precision, so it is timed once for each and kept on disk.
"""

import contextlib
import functools
import math
import platform
import time
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from shardrun.models.network import Network
from shardrun.models.torch import cache, winograd
from shardrun.util.logs import log

ACTIVATIONS = {"relu": "relu", "gelu": "gelu", "silu": "swish", "hardswish": "hardswish"}
"""torch's name for each, and oneDNN's."""
_CALLS_BEFORE_TUNING = 4
"""A shape that seldom comes is not worth timing."""
_ROUNDS = 3
_PLAIN_HANDICAP = 1.1
"""Timing has a layer's weights in the cache, which flatters the method that lays them out anew in every call."""
_MOST_SCORES = 2**23

Method = Callable[..., Tensor]

_chosen: dict[Hashable, str | None] = {}


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self._calls: Counter[Hashable] = Counter()

    def methods(self, *inputs: Any) -> dict[str, Method]:
        """Return the methods that suit these inputs, with "plain" first."""
        raise NotImplementedError

    def shape(self, *inputs: Any) -> Hashable:
        """Return the sizes that decide which method is fastest. One that varies is rounded to a power of two."""
        raise NotImplementedError

    def forward(self, *inputs: Any) -> Tensor:
        types = *(each.dtype for each in inputs if each is not None), torch.is_autocast_enabled("cpu")
        key = type(self).__name__, self.shape(*inputs), types, torch.get_num_threads()
        methods = self.methods(*inputs)
        if key not in _chosen:
            _chosen[key] = cache.recall((platform.node(), key))
        if _chosen[key] is None:
            self._calls[key] += 1
            if self._calls[key] >= _CALLS_BEFORE_TUNING and (name := _fastest(methods, inputs, key)):
                _chosen[key] = name
                cache.keep((platform.node(), key), name)
        return methods.get(_chosen[key] or "plain", methods["plain"])(*inputs)


def _fastest(methods: dict[str, Method], inputs: tuple[Any, ...], key: Hashable) -> str | None:
    """Name the fastest method that agrees with the plain one, or None if these inputs could hide a wrong one."""
    expected, seconds = methods["plain"](*inputs), {"plain": math.inf}
    if not 0 < (largest := float(expected.abs().max())) < math.inf:
        return None
    margin = max(1e-4, 4 * torch.finfo(expected.dtype).eps) * largest
    for name in list(methods)[1:]:
        with contextlib.suppress(AttributeError, RuntimeError):  # this build of torch, or this processor, lacks it
            result = methods[name](*inputs)
            is_alike = (result.shape, result.dtype) == (expected.shape, expected.dtype)
            if is_alike and (result - expected).abs().max() <= margin:
                seconds[name] = math.inf
    for name in seconds:  # not in turns, since a method's first call after another's lays out the weights again
        seconds[name] = min(_seconds(functools.partial(methods[name], *inputs)) for _ in range(_ROUNDS))
    log.debug("%s takes %s.", key, ", ".join(f"{1000 * each:.2f} ms ({name})" for name, each in seconds.items()))
    seconds["plain"] *= _PLAIN_HANDICAP
    return min(seconds, key=seconds.__getitem__)


def _seconds(call: Callable[[], object]) -> float:
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter  # other workers are busy too
    began = clock()
    call()
    return clock() - began


class _Weighted(Layer):
    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str | None) -> None:
        super().__init__()
        self.weight, self.bias, self.activation = weight, bias, activation
        self._packed: tuple[Hashable, Any] = (None, None)

    def activate(self, values: Tensor) -> Tensor:
        return getattr(torch.ops.aten, f"{self.activation}_")(values) if self.activation else values

    def packed(self, pack: Callable[..., Any], *arguments: Any) -> Any:
        """The weights as oneDNN lays them out for these arguments. The plain method does that in every call."""
        if self._packed[0] != (key := (self.weight.dtype, torch.get_num_threads(), arguments)):
            self._packed = key, pack(self.weight.detach(), *arguments)
        return self._packed[1]

    @property
    def post_op(self) -> tuple[str, list[float], str]:
        return ACTIVATIONS.get(self.activation or "", "none"), [], "none" if self.activation == "gelu" else ""


class Linear(_Weighted):
    def methods(self, *inputs: Any) -> dict[str, Method]:
        return {"plain": self._plain, "oneDNN": self._by_onednn}

    def shape(self, *inputs: Any) -> Hashable:
        rows = inputs[0].numel() // self.weight.shape[1]
        return rows.bit_length(), *self.weight.shape, self.weight.dtype, self.activation

    def _plain(self, values: Tensor) -> Tensor:
        return self.activate(functional.linear(values, self.weight, self.bias))

    def _by_onednn(self, values: Tensor) -> Any:
        weight = self.packed(torch.ops.mkldnn._reorder_linear_weight, 256)
        return torch.ops.mkldnn._linear_pointwise(values.to(weight.dtype), weight, self.bias, *self.post_op)


class Convolution(_Weighted):
    """A convolution and its activation. A second input is added to the result before the activation."""

    def __init__(self, weight: Tensor, bias: Tensor | None, activation: str | None, **geometry: Any) -> None:
        super().__init__(weight, bias, activation)
        pairs = (tuple(list(geometry[name]) * 2)[:2] for name in ("padding", "stride", "dilation"))
        self.geometry: tuple[Any, ...] = (*pairs, geometry["groups"])

    def methods(self, *inputs: Any) -> dict[str, Method]:
        methods: dict[str, Method] = {"plain": self._plain}
        if len(inputs) == 1 or self.geometry[-1] == 1:  # torch fuses an addition only into a single group
            methods["oneDNN"] = self._by_onednn
        if self.geometry == ((1, 1), (1, 1), (1, 1), 1) and winograd.suits(self.weight, inputs[0]):
            methods["Winograd"] = self._by_winograd
        return methods

    def shape(self, *inputs: Any) -> Hashable:
        batch, *image = inputs[0].shape
        return (
            batch.bit_length(),
            *image,
            *self.weight.shape,
            self.weight.dtype,
            self.geometry,
            self.activation,
        )

    def _plain(self, images: Tensor, *residual: Tensor) -> Tensor:
        padding, stride, dilation, groups = self.geometry
        return self._finish(
            functional.conv2d(images, self.weight, self.bias, stride, padding, dilation, groups), *residual
        )

    def _by_winograd(self, images: Tensor, *residual: Tensor) -> Tensor:
        return self._finish(winograd.convolve(images, self.packed(winograd.factors), self.bias), *residual)

    def _finish(self, values: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.activate(values if residual is None else values.add_(residual))

    def _by_onednn(self, images: Tensor, residual: Tensor | None = None) -> Any:
        usual_shape = Network.cpu_batch, *images.shape[1:]  # or each short batch would lay out all the weights again
        weight = self.packed(torch.ops.mkldnn._reorder_convolution_weight, *self.geometry, usual_shape)
        convolve, images = torch.ops.mkldnn._convolution_pointwise, images.to(weight.dtype)
        if residual is None:
            return convolve.default(images, weight, self.bias, *self.geometry, *self.post_op)
        return convolve.binary(
            images, residual, weight, self.bias, *self.geometry, "add", None, self.activation, [], None
        )


class Attention(Layer):
    """torch's flash attention is slow on a CPU for short sequences, most of all in bfloat16."""

    def __init__(self, scale: float | None) -> None:
        super().__init__()
        self.scale = scale

    def methods(self, *inputs: Any) -> dict[str, Method]:
        methods: dict[str, Method] = {"plain": self._plain}
        if inputs[0].dtype != torch.float32:
            methods["float32"] = self._in_float32
        if inputs[0].shape[:-1].numel() * inputs[1].shape[-2] <= _MOST_SCORES:
            methods["products"] = self._by_products
        return methods

    def shape(self, *inputs: Any) -> Hashable:
        query, key, *_ = inputs
        return query.shape[:-1].numel().bit_length(), key.shape[-2].bit_length(), query.shape[-1]

    def _plain(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        return functional.scaled_dot_product_attention(query, key, value, mask, scale=self.scale)

    def _in_float32(self, *inputs: Any) -> Tensor:
        with torch.autocast("cpu", enabled=False):
            widened = (each.float() if each is not None and each.is_floating_point() else each for each in inputs)
            return self._plain(*widened).to(inputs[0].dtype)

    def _by_products(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        scores = query @ key.contiguous().mT
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.where(mask, 0.0, -torch.inf).to(scores.dtype)
        scale = query.shape[-1] ** -0.5 if self.scale is None else self.scale
        torch.add(scores.new_zeros(()) if mask is None else mask, scores, alpha=scale, out=scores)
        weights = scores.to_mkldnn().softmax(-1).to_dense()  # several times as fast as torch's own
        if mask is not None and (is_closed := mask.amax(-1, keepdim=True).isneginf()).any():
            weights.masked_fill_(is_closed, 0)  # as torch does for a row that may attend to nothing
        return weights @ value
