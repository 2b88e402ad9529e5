"""Find a model's weights in a training checkpoint, however the training code nested and prefixed them."""

import re
import zipfile
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from shardrun.errors import UsageError, suggest
from shardrun.util.logs import log

State = dict[str, torch.Tensor]

_TIMMS_ORDER = ("state_dict_ema", "model_ema", "state_dict", "model")
_COMPILED = re.compile(r"(?<![^.])_orig_mod\.")
_MAX_DEPTH = 5
_HOW_TO_SAVE = "Save it with torch.save(model.state_dict(), FILE), or as .safetensors."


class Weights(NamedTuple):
    """One model's tensors in a checkpoint."""

    key: str
    """The keys and the prefix that lead to them, as "state_dict.model", or "." for the top."""
    state: State
    others: list[str]
    """The other tensors of the same state dict, which may be layers that the training code added."""


class _Placeholder:
    """Stands in for each class and function that a checkpoint names, so that none is imported or called."""

    def __new__(cls, *arguments: Any) -> Any:
        return super().__new__(cls) if arguments else OrderedDict()  # a subclass of dict is filled after it is made

    def __setstate__(self, state: Any) -> None:
        pass


def read_states(path: Path) -> dict[str, State]:
    """Each dictionary of tensors in the file, by the keys that lead to it, with a dot after each."""
    try:
        if path.suffix.lower() == ".safetensors":
            content = load_file(path)
        else:
            named = torch.serialization.get_unsafe_globals_in_checkpoint(path) if zipfile.is_zipfile(path) else []
            with torch.serialization.safe_globals([(_Placeholder, name) for name in {*named, "argparse.Namespace"}]):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:
        raise UsageError(
            f"{path} is cut off, or is not a file of plain weights. Other Python objects are never unpickled.\n"
            f"{_HOW_TO_SAVE}"
        ) from error
    if not (states := dict(_states(content, "", _MAX_DEPTH))):
        raise UsageError(f"{path} holds no state dict, and other Python objects are never unpickled.\n{_HOW_TO_SAVE}")
    return states


def _states(content: Any, at: str, depth: int) -> Iterator[tuple[str, State]]:
    if depth and isinstance(content, Mapping | list | tuple):
        entries = list(content.items() if isinstance(content, Mapping) else enumerate(content))
        if state := {_COMPILED.sub("", str(key)): each for key, each in entries if isinstance(each, torch.Tensor)}:
            yield at, state
        for key, each in entries:
            yield from _states(each, f"{at}{key}.", depth - 1)


def find_weights(states: Mapping[str, State], names: Collection[str]) -> list[Weights]:
    """Return each set of tensors that has all of `names` under one prefix, or else the one with the most of them."""
    places: dict[tuple[str, str], int] = {}
    for at, state in states.items():
        for key in state:
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
                if key[start:] in names:
                    places[at, key[:start]] = places.get((at, key[:start]), 0) + 1
    whole = [place for place, count in places.items() if count == len(names)]
    nearest = max(places, key=places.__getitem__, default=(max(states, key=lambda at: len(states[at])), ""))
    found = []
    for at, prefix in whole or [nearest]:
        models = (prefix, *(other for where, other in whole if where == at))
        inner = tuple(other for other in models if len(other) > len(prefix))
        own = (key for key in states[at] if key.startswith(prefix) and not key.startswith(inner))
        state = {key.removeprefix(prefix): states[at][key] for key in own}
        others = [key for key, tensor in states[at].items() if not key.startswith(models) and tensor.ndim]
        key = f".{at}{prefix}".removesuffix(".").removesuffix(".module").removeprefix(".")
        found.append(Weights(key or ".", state, others))
    return found


def choose_weights(found: list[Weights], wanted: str | None, path: Path) -> State:
    by_key = {weights.key: weights for weights in found}
    if wanted is not None and wanted not in by_key:
        listed = ", ".join(by_key)
        raise UsageError(f"{path} has no weights at {wanted!r}.{suggest(wanted, by_key)}\nIt has them at: {listed}.")
    if wanted is None and not all(_are_equal(found[0].state, other.state) for other in found[1:]):
        wanted = next((key for key in _TIMMS_ORDER if key in by_key), None)
        several = f"{path} holds several sets of weights: {', '.join(by_key)}."
        if wanted is None:
            raise UsageError(f"{several}\nChoose one with -o checkpoint_key=KEY.")
        message = "%s As in timm, %s is used. -o checkpoint_key picks another."
        log.warning(message, several, wanted, extra={"once": True})
    chosen = found[0] if wanted is None else by_key[wanted]
    if chosen.others:
        message = "%s has tensors outside %s, which are not used: %s. If they are layers of the model, write a handler."
        listed = ", ".join(chosen.others[:4]) + (" and more" if len(chosen.others) > 4 else "")
        log.warning(message, path, chosen.key, listed, extra={"once": True})
    return chosen.state


def _are_equal(one: State, other: State) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)
