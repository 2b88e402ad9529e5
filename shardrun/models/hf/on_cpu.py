"""Quicker ways to run a Transformers model on a CPU. The arithmetic stays in float32."""

import functools
from typing import Any

import torch
from torch import Tensor, nn


def encode_one_at_a_time(encoder: Any) -> None:
    """For Whisper. One clip fills the cache, and a batch's activations would be mapped afresh in every layer."""
    forward = encoder.forward

    @functools.wraps(forward)  # `generate` goes by its signature
    def in_turn(input_features: Tensor, attention_mask: Tensor | None = None, **more: Any) -> Any:
        outputs = [forward(one[None], **more) for one in input_features]
        return type(outputs[0])(last_hidden_state=torch.cat([each.last_hidden_state for each in outputs]))

    encoder.forward = in_turn


def pack_weights(layer: Any) -> bool:
    """For a wide layer that gets few rows, which otherwise spends most of each call on rearranging its weights.

    It costs a second copy of them. Return whether this build of torch can do it, and gives the same values.
    """
    if type(layer) is not nn.Linear or layer.weight.dtype != torch.float32:
        return False
    try:
        with torch.inference_mode():
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 8)

            def forward(values: Tensor) -> Any:
                return torch.ops.mkldnn._linear_pointwise(values, packed, layer.bias, "none", [], "")

            expected = layer(trial := torch.linspace(-1, 1, 6 * layer.in_features).reshape(2, 3, -1))
            if (forward(trial) - expected).abs().max() > 1e-4 * expected.abs().max():
                return False
    except (AttributeError, RuntimeError):
        return False
    layer.forward = forward  # type: ignore[method-assign,assignment]
    return True
