"""`-o precision`: read the option, and cast a module's weights to it."""

import torch

from shardrun.errors import DeviceError
from shardrun.models.options import Options

_PRECISIONS = {"auto": torch.float32, "fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_FIRST_WITH_TENSOR_CORES = 7


def read_precision(options: Options, device: str) -> torch.dtype:
    """Return the dtype that `-o precision` names. `auto` starts in float32."""
    precision = _PRECISIONS[options.choice("precision", tuple(_PRECISIONS), "auto")]
    if precision == torch.bfloat16 and device != "cpu" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise DeviceError(f"The {torch.cuda.get_device_name(device)} has no bfloat16. Use -o precision=fp16.")
    return precision


def is_auto(options: Options) -> bool:
    return options.choice("precision", tuple(_PRECISIONS), "auto") == "auto"


def half_precision(options: Options, device: str) -> str | None:
    """Return the half precision that `auto` is to try, "" if the device has none, or None if none is wanted."""
    if not (is_auto(options) and options.flag("fast_paths", True)):
        return None
    if device != "cpu":
        return "fp16" if torch.cuda.get_device_capability(device)[0] >= _FIRST_WITH_TENSOR_CORES else ""
    return "bf16" if cpu_has_bfloat16() else ""


def cpu_has_bfloat16() -> bool:
    """Whether the CPU itself computes in bfloat16. oneDNN also offers it on any AVX-512, by slow emulation."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):  # type: ignore[no-untyped-call]
        return False
    return not torch.backends.cpu.get_cpu_capability().startswith("AVX") or torch.cpu._is_avx512_bf16_supported()


def dtype_name(precision: torch.dtype) -> str:
    return str(precision).removeprefix("torch.")


def cast_weights(module: torch.nn.Module, precision: torch.dtype) -> None:
    """Cast once what autocast would cast in every call: the weights and biases of convolutions and linear layers.

    Norms keep float32, since a variance that overflowed would give zeros, which no check for infinity can see.
    """
    parameters = dict(module.named_parameters(remove_duplicate=False))
    for key, weight in parameters.items():
        bias = parameters.get(key.removesuffix("weight") + "bias")
        is_a_matrix = weight.ndim > 1 and (bias is None or bias.ndim == 1)  # a norm's bias has its weight's shape
        if f".{key}".endswith(".weight") and is_a_matrix and weight.dtype == torch.float32:
            for each in (weight,) if bias is None else (weight, bias):
                each.data = each.data.to(precision)


def allow_other_dtypes(module: torch.fx.GraphModule) -> None:
    """Remove the assertions of dtype that exporting puts before each `.float()`, since autocast would fail them."""
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)
    module.recompile()
