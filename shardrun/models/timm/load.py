"""`timm:NAME`: an image model from timm, with its own preprocessing and label names."""

import functools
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
from shardrun.models.torch import cache, programs
from shardrun.models.torch.network import TORCH_OPTIONS, TorchNetwork
from shardrun.models.torch.runtime import prepare_torch, require_cudnn
from shardrun.models.torch.tuning import use_gpu_fast_paths
from shardrun.models.vision import assemble, labels, preprocess
from shardrun.models.vision.fast_paths import Trial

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
    network.fast_paths += ["exported graph"] * isinstance(model, programs.Program)
    tune = partial(_tune, network)
    handler = assemble.assemble(network, task, checked, placement, tune, replace(own, imagenet=names is None), names)
    handler.include = IMAGE_GLOBS
    handler.weights = hub.digest(recipe.weights) if recipe.weights and not recipe.is_fine_tuned else None
    return handler


@dataclass(frozen=True)
class _Recipe:
    """All that decides which network is built."""

    source: WeightSource
    size: tuple[int, int]
    task: str | None
    weights: Path | None
    """None for random ones."""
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
    source, arguments = recipe.source, dict[str, Any]()
    if source.config.get("fixed_input_size") and recipe.size != tuple(source.config["input_size"][1:]):
        arguments["img_size"] = recipe.size
    if recipe.weights is None:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # Every worker must draw the same weights.
            model = _create_model(source, **arguments)
    elif recipe.is_fine_tuned:
        model = _fine_tuned(source, recipe.weights, recipe.checkpoint_key, arguments)
    else:
        model = _pretrained(source, recipe.weights, arguments)
    if recipe.task == "embed" or not (recipe.task or model.num_classes):
        model.reset_classifier(0)
    return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def _create_model(source: WeightSource, **arguments: Any) -> Any:
    import timm

    return timm.create_model(source.name, **arguments)


def _pretrained(source: WeightSource, weights: Path, arguments: dict[str, Any]) -> Any:
    config = source.config
    # `custom_load` describes the file at the model's URL. Only "hf" says that the hub's copy is of that kind too.
    custom = config.get("custom_load") == "hf" if config.get("hf_hub_id") else config.get("custom_load", False)
    overlay = {"source": "", "file": str(weights), "custom_load": custom}
    try:
        return _create_model(source, pretrained=True, pretrained_cfg_overlay=overlay, **arguments)
    except Exception as error:
        raise UsageError(
            f"timm could not load {weights}: {_first_cause(error)}\nIf that file is damaged, remove it and run again."
        ) from error


def _fine_tuned(source: WeightSource, checkpoint: Path, key: str | None, arguments: dict[str, Any]) -> Any:
    states = read_states(checkpoint)
    classifier = source.config.get("classifier") or ()
    heads = tuple(f"{name}." for name in ([classifier] if isinstance(classifier, str) else classifier))
    head = f"{next(iter(heads), '')}weight"
    create = functools.cache(lambda classes: _create_model(source, num_classes=classes, **arguments))
    # Any number of classes gives the names of the other layers. With the right one, the model is made only once.
    likely = (len(each[name]) for each in states.values() for name in each if f".{name}".endswith(f".{head}"))
    names = {name for name in create(next(likely, 0)).state_dict() if not name.startswith(heads)}
    names -= {name for name in names if name.endswith("num_batches_tracked")}  # torch loads a file that lacks them
    state = choose_weights(find_weights(states, names), key, checkpoint)
    model = create(len(state[head]) if head in state else 0)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UsageError(
            f"{checkpoint} does not fit timm:{source.name}: {_first_cause(error)}\n"
            "Name the architecture that it was trained with, and give -o size if that was not the usual one."
        ) from error
    return model


def _tune(network: TorchNetwork, trial: Trial | None) -> None:
    network.finalise()
    if trial is not None and network.device != "cpu":
        use_gpu_fast_paths(network, trial)


def _first_cause(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if not line.startswith("Error(s) in loading")]
    cause = lines[0] if lines else type(error).__name__
    return cause if len(cause) <= 200 else f"{cause[:200]}..."
