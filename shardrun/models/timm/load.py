"""`timm:NAME`: an image model from timm, with its own preprocessing and label names."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardrun.errors import UsageError
from shardrun.inputs.decode.images import IMAGE_GLOBS
from shardrun.models import hub
from shardrun.models.base import BuiltIn, Placement
from shardrun.models.network import Port
from shardrun.models.options import Options
from shardrun.models.timm.checkpoint import choose_weights, find_weights, read_states
from shardrun.models.timm.weights import WeightSource, find_model, weights_file
from shardrun.models.torch import cache, programs, tuning
from shardrun.models.torch.network import TORCH_OPTIONS, TorchNetwork
from shardrun.models.torch.runtime import prepare_torch, require_cudnn
from shardrun.models.vision import assemble, labels, preprocess

_OPTIONS = ("checkpoint", "checkpoint_key", "pretrained", *TORCH_OPTIONS)


def download(name: str) -> None:
    """Fetch the weights, so that machines that share this one's cache need no network."""
    weights_file(find_model(name))


def build(name: str, task: str | None, options: dict[str, Any], placement: Placement) -> BuiltIn:
    title = f"timm:{name}"
    checked = assemble.read_options(title, task, options, _OPTIONS, ("classify", "embed", "raw"))
    prepare_torch(placement)
    source = find_model(name)
    own = preprocess.from_timm(source.config)
    recipe = _read_recipe(source, checked, (preprocess.read(checked, own) or own).size or (224, 224), task)
    model, classes = _load(recipe, checked, placement.device)

    task = task or ("classify" if classes else "embed")
    if task == "classify" and not classes:
        raise UsageError(f"{title} has no classifier. Use --task embed.")
    names = labels.from_timm(source.config) if classes == source.config.get("num_classes") else None

    require_cudnn(model, placement.device)
    network = TorchNetwork(title, model, placement.device, checked, [Port("x", (None, recipe.channels, None, None))])
    network.channels_last = True  # every timm model works in it, and both oneDNN and cuDNN compute in it
    if isinstance(model, programs.Program):
        network.fast_paths.append("exported graph")
    own = replace(own, imagenet=names is None)
    handler = assemble.assemble(network, task, checked, placement, partial(tuning.tune, network), own=own, names=names)
    handler.include = IMAGE_GLOBS
    handler.weights = hub.digest(recipe.weights) if recipe.weights and not recipe.is_fine_tuned else None
    return handler


@dataclass(frozen=True)
class _Recipe:
    """The settings that decide which network is built, and so identify its export in the cache."""

    source: WeightSource
    size: tuple[int, int]
    task: str | None
    weights: Path | None
    """The file of weights, or None for random weights."""
    is_fine_tuned: bool = False
    checkpoint_key: str | None = None

    @property
    def channels(self) -> int:
        return int((self.source.config.get("input_size") or (3,))[0])


def _read_recipe(source: WeightSource, options: Options, size: tuple[int, int], task: str | None) -> _Recipe:
    if checkpoint := options.file("checkpoint"):
        if options.flag("pretrained", False):
            raise options.invalid("pretrained", "false or left out, since the checkpoint has the weights")
        return _Recipe(source, size, task, checkpoint, True, options.text("checkpoint_key", None))
    options.refuse(["checkpoint_key"], "has no effect without -o checkpoint")
    return _Recipe(source, size, task, weights_file(source) if options.flag("pretrained", True) else None)


def _load(recipe: _Recipe, options: Options, device: str) -> tuple[torch.nn.Module, int]:
    """Return the model on its device, and its number of classes."""

    def export() -> tuple[programs.Exported | None, int]:
        model, noise = _create(recipe), torch.Generator().manual_seed(0)
        images = (torch.randn(count, recipe.channels, *recipe.size, generator=noise) for count in (2, 1))
        examples = [(each.contiguous(memory_format=torch.channels_last),) for each in images]
        return programs.export(model, examples, [(1, None)]), model.num_classes

    def original() -> Any:
        return _create(recipe).to(device, memory_format=torch.channels_last)

    if options.flag("fast_paths", True) and not (recipe.weights and recipe.weights.stat().st_size > programs.LARGEST):
        exported, classes = cache.kept((recipe, recipe.weights and hub.digest(recipe.weights)), export, ["timm"])
        if program := programs.load(exported, device, original, tuned=not options.flag("compile", False)):
            return program, classes
    return (model := original()), model.num_classes


def _create(recipe: _Recipe) -> Any:
    import timm  # only now, since it takes seconds, and a model that was exported before does not need it

    config, create = recipe.source.config, partial(timm.create_model, recipe.source.name)
    if config.get("fixed_input_size") and recipe.size != tuple(config["input_size"][1:]):
        create = partial(create, img_size=recipe.size)
    if recipe.weights is None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # Every worker must draw the same weights.
            model = create()
    elif recipe.is_fine_tuned:
        model = _fine_tuned(create, recipe.source, recipe.weights, recipe.checkpoint_key)
    else:
        model = _pretrained(create, config, recipe.weights)
    if recipe.task == "embed" or not (recipe.task or model.num_classes):
        model.reset_classifier(0)
    return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def _pretrained(create: Callable[..., Any], config: dict[str, Any], weights: Path) -> Any:
    # `custom_load` describes the file at the model's URL. Only "hf" says that the hub's copy is of that kind too.
    custom = config.get("custom_load") == "hf" if config.get("hf_hub_id") else config.get("custom_load", False)
    overlay = {"source": "", "file": str(weights), "custom_load": custom}
    try:
        return create(pretrained=True, pretrained_cfg_overlay=overlay)
    except Exception as error:
        raise UsageError(
            f"timm could not load {weights}: {_first_cause(error)}\nIf that file is damaged, remove it and run again."
        ) from error


def _fine_tuned(create: Callable[..., Any], source: WeightSource, checkpoint: Path, key: str | None) -> Any:
    states = read_states(checkpoint)
    classifier = source.config.get("classifier") or ()
    heads = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
    head = f"{next(iter(heads), '')}weight"
    create = functools.cache(create)
    # Any number of classes gives the names of the other layers. With the right one, the model is made only once.
    likely = (len(each[name]) for each in states.values() for name in each if f".{name}".endswith(f".{head}"))
    names = {name for name in create(num_classes=next(likely, 0)).state_dict() if not name.startswith(heads)}
    names -= {name for name in names if name.endswith("num_batches_tracked")}  # torch loads a file that lacks them
    state = choose_weights(find_weights(states, names), key, checkpoint)
    model = create(num_classes=len(state[head]) if head in state else 0)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UsageError(
            f"{checkpoint} does not fit timm:{source.name}: {_first_cause(error)}\n"
            "Name the architecture that it was trained with, and give -o size if that was not the usual one."
        ) from error
    return model


def _first_cause(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if not line.startswith("Error(s) in loading")]
    cause = lines[0] if lines else type(error).__name__
    return cause if len(cause) <= 200 else f"{cause[:200]}..."
