"""Quicker ways to run a Transformers model on a CPU. The arithmetic stays in float32."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from shardrun.models.torch.layers import Linear


def encode_one_at_a_time(encoder: Any) -> None:
    """Make Whisper encode a batch's clips in turn, since one clip's activations already fill the CPU's cache."""
    forward = encoder.forward

    @functools.wraps(forward)  # `generate` goes by its signature
    def in_turn(input_features: Tensor, attention_mask: Tensor | None = None, **more: Any) -> Any:
        outputs = [forward(one[None], **more) for one in input_features]
        return type(outputs[0])(last_hidden_state=torch.cat([each.last_hidden_state for each in outputs]))

    encoder.forward = in_turn


def pack_weights(layer: Any) -> bool:
    """Make a linear layer a tuned one, which may keep a second, packed copy of its weights. Return whether it is now.

    A wide layer that gets few rows otherwise spends most of each call on rearranging its weights.
    """
    if type(layer) is not nn.Linear or layer.weight.dtype != torch.float32:
        return False
    layer.forward = Linear(layer.weight, layer.bias, activation=None).forward  # type: ignore[method-assign,assignment]
    return True
