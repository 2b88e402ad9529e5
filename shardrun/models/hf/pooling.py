"""Pool token vectors into one vector per text, as a sentence-transformers model declares it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from shardrun.models.hf.declared import Declared, activation_named
from shardrun.models.hf.files import read_json
from shardrun.models.options import Options
from shardrun.util.logs import log


def _total(tokens: Tensor, weights: Tensor) -> Tensor:
    return (tokens * weights[..., None]).sum(1)


def _mean(tokens: Tensor, weights: Tensor) -> Tensor:
    return _total(tokens, weights) / weights.sum(1, keepdim=True).clamp(min=1)


def _at(tokens: Tensor, indices: Tensor) -> Tensor:
    return tokens[torch.arange(len(tokens), device=tokens.device), indices]


def _ranks(mask: Tensor) -> Tensor:
    return mask * torch.arange(1, mask.shape[1] + 1, device=mask.device)


# Each mode's flag in the older form of the settings, and its function. Several modes are joined in this order.
_MODES: dict[str, tuple[str, Callable[[Tensor, Tensor], Tensor]]] = {
    "cls": ("cls_token", lambda tokens, mask: _at(tokens, mask.argmax(1))),
    "max": ("max_tokens", lambda tokens, mask: tokens.masked_fill(mask[..., None] == 0, -torch.inf).amax(1)),
    "mean": ("mean_tokens", _mean),
    "mean_sqrt_len_tokens": (
        "mean_sqrt_len_tokens",
        lambda tokens, mask: _total(tokens, mask) / mask.sum(1, keepdim=True).sqrt(),
    ),
    "weightedmean": ("weightedmean_tokens", lambda tokens, mask: _mean(tokens, _ranks(mask))),
    "lasttoken": ("lasttoken", lambda tokens, mask: _at(tokens, _ranks(mask).argmax(1))),
}


class Pooling(torch.nn.Module):
    def __init__(self, name: str, declared: Declared, options: Options) -> None:
        super().__init__()
        declared.require_steps("Transformer", "Pooling", "Dense", "Normalize")
        steps = declared.steps
        settings: Any = next((read_json(path / "config.json") for kind, path in steps if kind == "Pooling"), {})
        chosen = options.choice("pooling", list(_MODES), None)
        self.modes = [chosen] if chosen else _declared_modes(settings)
        if not self.modes:
            message = "%s declares no pooling, so the mean over tokens is used. -o pooling=cls picks another."
            log.warning(message, name, extra={"once": True})
            self.modes = ["mean"]
        self.counts_prompt: bool = settings.get("include_prompt", True)
        self.dense = torch.nn.Sequential(*(_dense(path) for kind, path in steps if kind == "Dense"))
        self.normalize = options.flag("normalize", any(kind == "Normalize" for kind, _ in steps))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        vectors: Tensor = self.dense(torch.cat([_MODES[mode][1](tokens, mask) for mode in self.modes], dim=1))
        return torch.nn.functional.normalize(vectors) if self.normalize else vectors


def _declared_modes(settings: dict[str, Any]) -> list[str]:
    named = settings.get("pooling_mode")
    if named:
        return [named] if isinstance(named, str) else list(named)
    return [mode for mode, (flag, _) in _MODES.items() if settings.get(f"pooling_mode_{flag}")]


def _dense(folder: Path) -> torch.nn.Module:
    settings = read_json(folder / "config.json")
    if (folder / "model.safetensors").exists():
        weights = load_file(folder / "model.safetensors")
    else:
        weights = torch.load(folder / "pytorch_model.bin", map_location="cpu", weights_only=True)
    linear = torch.nn.Linear(settings["in_features"], settings["out_features"], settings.get("bias", True))
    linear.load_state_dict({key.removeprefix("linear."): value for key, value in weights.items()})
    return torch.nn.Sequential(linear, activation_named(settings.get("activation_function", "Tanh")))
