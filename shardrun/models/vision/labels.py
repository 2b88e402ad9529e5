"""Names for a classifier's outputs."""

import importlib.util
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardrun.errors import UsageError
from shardrun.inputs.decode.text import decode_user_file, read_user_bytes

_IMAGENET_LISTS = {
    1000: "imagenet_synsets.txt",
    11221: "imagenet21k_miil_synsets.txt",
    11821: "imagenet12k_synsets.txt",
    21841: "imagenet22k_synsets.txt",
    21842: "imagenet22k_ms_synsets.txt",
    21843: "imagenet21k_goog_synsets.txt",
}


def read(path: Path) -> list[str]:
    """Read one label a line, or a `.json` list, or a `.json` object keyed by class number."""
    text = decode_user_file(read_user_bytes(path, "labels file"), str(path))
    if path.suffix.lower() == ".json":
        return _from_json(path, text)
    names = [line.strip() for line in text.rstrip().split("\n")]
    if "" in names:  # Skipping it would shift every later label, and keeping it might too.
        raise UsageError(f"Line {names.index('') + 1} of {path} is blank. Give one label a line, class 0 first.")
    return names


def _from_json(path: Path, text: str) -> list[str]:
    try:
        names = json.loads(text)
        if isinstance(names, dict):
            names = [names[str(index)] for index in range(len(names))]
    except (ValueError, KeyError):
        names = None
    if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise UsageError(f'{path} does not hold labels. Write ["cat", "dog"] or {{"0": "cat", "1": "dog"}}.')
    return names


def from_timm(config: Mapping[str, Any]) -> list[str] | None:
    """The names that a timm model's `pretrained_cfg` carries, if it has its own."""
    names, descriptions = config.get("label_names"), config.get("label_descriptions")
    if isinstance(names, dict):  # Keyed by class number, and perhaps with gaps.
        by_index = {int(index): name for index, name in names.items()}
        names = [by_index.get(index, index) for index in range(config.get("num_classes") or max(by_index) + 1)]
    if not names:
        return [str(text) for text in descriptions] if isinstance(descriptions, list) else None
    return [str(name) for name in names]


def imagenet(count: int) -> list[str] | None:
    """The names of the ImageNet variant with `count` classes. They are read from timm's files, without importing it."""
    package = importlib.util.find_spec("timm")
    if count not in _IMAGENET_LISTS or package is None or package.origin is None:
        return None
    folder = Path(package.origin).parent / "data" / "_info"
    try:
        synsets = (folder / _IMAGENET_LISTS[count]).read_text("utf-8").split()
        lines = (folder / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
    except OSError:
        return None
    lemmas = dict(line.split("\t", 1) for line in lines)
    return [lemmas.get(synset, synset).partition(",")[0] for synset in synsets]
