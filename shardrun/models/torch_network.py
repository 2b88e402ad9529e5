"""A torch module as a network: uint8 to the device, normalising there, and no waiting but for the results."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardrun.errors import UsageError
from shardrun.models.network import Array, Encoding, Network, Outputs, Port, Sample
from shardrun.models.options import Options

OPTIONS = ("precision", "compile")

_PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_SPLIT_FROM = 64


class TorchNetwork(Network):
    cpu_batch = 4

    def __init__(
        self,
        name: str,
        module: torch.nn.Module,
        device: str,
        options: Options,
        inputs: Sequence[Port],
        outputs: Sequence[Port] = (),
    ) -> None:
        """`module` is on `device` already, and set to evaluate."""
        self._precision = _PRECISIONS[options.choice("precision", tuple(_PRECISIONS), "fp32")]
        weights = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
        self._dtype = next(weights, torch.float32)
        self._compile = options.flag("compile", False)
        shown = str(self._dtype if self._precision == torch.float32 else self._precision).removeprefix("torch.")
        runtime = f"torch {torch.__version__}, {shown}{', compiled' * self._compile}"
        super().__init__(name, device, runtime, inputs, outputs)
        self.module = module
        self.channels_last = False
        """Whether the module is known to work on images that are stored with their channels last."""
        self._device = torch.device(device)
        self._copies = None if device == "cpu" else torch.cuda.Stream(self._device)  # type: ignore[no-untyped-call]
        self._constants: dict[Encoding, tuple[torch.Tensor, torch.Tensor]] = {}
        if self._precision == torch.bfloat16 and device != "cpu" and not torch.cuda.is_bf16_supported():
            raise UsageError(f"The {torch.cuda.get_device_name(device)} has no bfloat16. Use -o precision=fp16.")

    @property
    def is_plain_float32(self) -> bool:
        return self._precision == self._dtype == torch.float32 and not self._compile

    @functools.cached_property
    def _call(self) -> Any:
        return torch.compile(self.module) if self._compile else self.module

    def forward(self, batch: Sequence[Sample]) -> Outputs:
        # Autocast, and not casting the weights: it keeps sums and norms in float32, and suits exported graphs too.
        mixed = self._precision != torch.float32
        with torch.inference_mode():
            inputs = self.tensors(batch)
            with torch.autocast(self._device.type, self._precision if mixed else None, enabled=mixed):
                outputs = dict(named_tensors(self._call(*inputs)))
        if not outputs:
            raise UsageError(f"{self.name} returns no tensor. Run it from a Python handler.")
        return outputs

    def tensors(self, batch: Sequence[Sample]) -> list[torch.Tensor]:
        """The module's arguments for a batch, on the device."""
        first = batch[0]
        tensors = [self._upload(column) for column in zip(*(sample.arrays for sample in batch), strict=True)]
        if first.encoding is not None:
            return [self._encode(tensors[0], first.encoding)]
        tensors = [tensor[0] if first.batched else tensor for tensor in tensors]
        pairs = zip(tensors, self.inputs, strict=True)
        return [tensor.to(self._float(port)) if tensor.is_floating_point() else tensor for tensor, port in pairs]

    def to_numpy(self, tensor: Any) -> Array:
        array: Array = (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().cpu().numpy()
        return array

    def resize(self, scores: Any, size: tuple[int, int]) -> Any:
        return torch.nn.functional.interpolate(scores.float(), size, mode="bilinear", align_corners=False)

    def _step(self, count: int) -> int:
        # In two halves, the second is gathered and copied while the GPU works on the first.
        return -(-count // 2) if self._copies is not None and count >= _SPLIT_FROM * self.smallest_batch else count

    def _upload(self, arrays: Sequence[Array]) -> torch.Tensor:
        # torch recycles pinned buffers, and holds each back until the copy out of it has ended.
        dtype = _torch_dtype(arrays[0].dtype)
        host = torch.empty((len(arrays), *arrays[0].shape), dtype=dtype, pin_memory=self._copies is not None)
        np.stack(arrays, out=host.numpy())
        if self._copies is None:
            return host
        compute = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._copies):
            tensor = host.to(self._device, non_blocking=True)
        compute.wait_stream(self._copies)
        tensor.record_stream(compute)  # Or its memory could go to the next copy while the model still reads it.
        return tensor

    def _encode(self, pixels: torch.Tensor, encoding: Encoding) -> torch.Tensor:
        port = self.inputs[0]
        if port.dtype is not None and port.dtype.kind != "f":
            values = pixels.to(_torch_dtype(port.dtype))
        else:
            if encoding not in self._constants:  # Copying them for every batch would wait for the GPU.
                scale, offset = torch.tensor([encoding.scale, encoding.offset], device=self._device)
                self._constants[encoding] = scale, offset
            scale, offset = self._constants[encoding]
            values = pixels.float().mul_(scale).add_(offset).to(self._float(port))
        if encoding.channels_last:
            return values
        values = values.permute(0, 3, 1, 2)
        return values if self.channels_last else values.contiguous()

    def _float(self, port: Port) -> torch.dtype:
        return self._dtype if port.dtype is None else _torch_dtype(port.dtype)


@functools.cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Name what a module returned: "output", or "output_0" and so on, or its keys; nested names are joined by "_"."""
    if isinstance(value, torch.Tensor):
        yield name or "output", value
    elif isinstance(value, Mapping) or hasattr(value, "_asdict"):
        for key, part in (value if isinstance(value, Mapping) else value._asdict()).items():
            yield from named_tensors(part, f"{name}_{key}" if name else str(key))
    elif isinstance(value, list | tuple):
        for index, part in enumerate(value):
            yield from named_tensors(part, f"{name or 'output'}_{index}")
