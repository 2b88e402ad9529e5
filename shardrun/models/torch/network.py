"""A torch module as a `Network`: uploads uint8, normalises on the device, and synchronises only for the results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from shardrun.errors import UsageError
from shardrun.models.network import Array, Encoding, Network, Port, Reduce, Sample, Tensors
from shardrun.models.options import Options
from shardrun.models.torch.graphs import Graph
from shardrun.models.torch.precision import cast_weights, dtype_name, half_precision, is_auto, read_precision
from shardrun.models.torch.resize import resize_images
from shardrun.models.torch.runtime import set_threads
from shardrun.models.torch.transfer import Transfers, torch_dtype
from shardrun.models.vision.fast_paths import RejectedError, close

TORCH_OPTIONS = ("precision", "compile")


class TorchNetwork(Network):
    xp = torch

    def __init__(
        self,
        name: str,
        module: torch.nn.Module,
        device: str,
        options: Options,
        inputs: Sequence[Port],
        outputs: Sequence[Port] = (),
    ) -> None:
        """`module` must already be on `device`, and in eval mode."""
        self._precision = read_precision(options, device)
        weights = (parameter.dtype for parameter in module.parameters() if parameter.is_floating_point())
        self._dtype = next(weights, torch.float32)
        if not is_auto(options) and self._dtype not in (torch.float32, self._precision):
            raise options.invalid("precision", f"left out, since {name} was saved in {dtype_name(self._dtype)}")
        self.is_mixed = self._precision not in (torch.float32, self._dtype)
        self.is_compiled = options.flag("compile", False)
        shown = dtype_name(self._precision if self.is_mixed else self._dtype)
        runtime = f"torch {torch.__version__}, {shown}{', compiled' if self.is_compiled else ''}"
        super().__init__(name, device, runtime, inputs, outputs)
        self.module = module
        self.channels_last = False
        """Whether the module is known to work on images in the channels_last memory format."""
        self.transfers = Transfers(device)
        self.graphs: dict[tuple[Reduce, tuple[int, int], int], Graph] = {}
        """CUDA graphs, by reduce function, image size and batch size."""
        self.overlaps = device != "cpu"
        self.half_precision = half_precision(options, device) if self._dtype == torch.float32 else None
        self._compiled: Any = None
        self._constants: dict[Encoding, tuple[torch.Tensor, torch.Tensor]] = {}

    def finalise(self) -> None:
        """Cast the weights, and compile if that is asked for. Call it once nothing else will change the module."""
        if self.is_mixed:
            cast_weights(self.module, self._precision)
        if self.is_compiled:
            self._compiled = torch.compile(self.module)

    def launch(self, batch: Sequence[Sample], reduce: Reduce) -> Callable[[], dict[str, Array]]:
        with torch.inference_mode():
            if (encoding := batch[0].encoding) is None:
                outputs = self._forward(self._upload_arrays(batch), reduce)
            elif graph := self.graphs.get((reduce, batch[0].model_size, len(batch))):
                outputs = graph(self.upload_images(batch))
            else:
                outputs = self.compute(self.upload_images(batch), encoding, reduce)
            return self.transfers.download(outputs)

    def padded_size(self, sample: Sample, count: int, reduce: Reduce) -> int:
        key = sample.encoding and (reduce, sample.model_size)
        sizes = (size for (*of, size), graph in self.graphs.items() if tuple(of) == key and graph.worth_using(count))
        return min(sizes, default=count)

    def free_memory(self) -> None:
        self.graphs.clear()  # emptying torch's cache does not free what a graph holds

    def set_threads(self, count: int) -> None:
        set_threads(count)

    def top_k(self, scores: Any, count: int) -> tuple[Any, Any]:
        best = scores.topk(count)
        return best.values, best.indices

    def resize(self, scores: Any, size: tuple[int, int]) -> Any:
        return torch.nn.functional.interpolate(scores.float(), size, mode="bilinear", align_corners=False)

    def upload_images(self, batch: Sequence[Sample]) -> torch.Tensor:
        """Return batch x channels x height x width uint8."""
        if batch[0].resizing:
            return resize_images(batch, self.transfers)
        # Channel by channel: to drop a pixel's fourth byte in any other order, NumPy would copy three bytes at a time.
        return self.transfers.stack([sample.arrays[0].transpose(2, 0, 1) for sample in batch])

    def compute(self, pixels: torch.Tensor, encoding: Encoding, reduce: Reduce) -> Tensors:
        """Do all of the device's work for a batch of images. This is what a CUDA graph captures."""
        return self._forward([self.encode(pixels, encoding)], reduce)

    def encode(self, pixels: torch.Tensor, encoding: Encoding) -> torch.Tensor:
        port, last = self.inputs[0], self.channels_last or encoding.channels_last
        order = torch.channels_last if last else torch.contiguous_format
        if port.dtype is not None and port.dtype.kind != "f":
            values = pixels.to(torch_dtype(port.dtype), memory_format=order, copy=True)
        else:
            if encoding not in self._constants:  # Copying them for every batch would wait for the GPU.
                scale, offset = torch.tensor([encoding.scale, encoding.offset]).to(pixels.device)[:, :, None, None]
                self._constants[encoding] = scale, offset
            scale, offset = self._constants[encoding]
            values = pixels.to(torch.float32, memory_format=order).mul_(scale).add_(offset).to(self._float(port))
        return values.permute(0, 2, 3, 1) if encoding.channels_last else values

    def _forward(self, inputs: Sequence[torch.Tensor], reduce: Reduce) -> Tensors:
        # Autocast keeps sums and norms in float32, and gives half-precision weights what a graph's `.float()` made.
        kind, precision = self.transfers.device.type, self._precision if self.is_mixed else None
        with torch.autocast(kind, precision, enabled=self.is_mixed, cache_enabled=False):
            outputs = dict(named_tensors((self.module if self._compiled is None else self._compiled)(*inputs)))
        if not outputs:
            raise UsageError(f"{self.name} returns no tensor. Run it from a Python handler.")
        return reduce(outputs)

    def _upload_arrays(self, batch: Sequence[Sample]) -> list[torch.Tensor]:
        tensors = [self.transfers.stack(column) for column in zip(*(sample.arrays for sample in batch), strict=True)]
        pairs = zip((tensor[0] if batch[0].batched else tensor for tensor in tensors), self.inputs, strict=True)
        return [tensor.to(self._float(port)) if tensor.is_floating_point() else tensor for tensor, port in pairs]

    def _float(self, port: Port) -> torch.dtype:
        return self._dtype if port.dtype is None else torch_dtype(port.dtype)


def require_same(actual: Any, expected: Any, tolerance: float) -> None:
    """Raise unless two results of a module differ by at most this fraction of each tensor's largest value."""
    ours, theirs = (
        {name: tensor.detach().cpu().double().numpy() for name, tensor in named_tensors(result)}
        for result in (actual, expected)
    )
    if not close(ours, theirs, tolerance):
        raise RejectedError("its answers differ")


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
