"""Finding a timm model's configuration and weights, through `hub` and not timm's own downloader.

timm asks the hub about its files on every load, which stalls or fails on a machine without a network.
"""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shardrun.errors import UsageError, suggest
from shardrun.models import hub
from shardrun.models.torch import cache

_SAFETENSORS_NAMES = {
    "pytorch_model.bin": "model.safetensors",
    "open_clip_pytorch_model.bin": "open_clip_model.safetensors",
}


@dataclass(frozen=True)
class WeightSource:
    name: str
    """What `timm.create_model` can build without a network."""
    config: dict[str, Any]
    """The model's `pretrained_cfg`."""


def find_model(name: str) -> WeightSource:
    """Look up a name in timm's registry, or `hf-hub:OWNER/NAME`, or `local-dir:FOLDER`."""
    prefix, _, rest = name.partition(":")
    if prefix in ("hf-hub", "hf_hub"):
        folder = hub.file(rest, "config.json").parent
        return WeightSource(f"local-dir:{folder}", {**_config_in(folder), "hf_hub_id": rest})
    if prefix == "local-dir":
        return WeightSource(name, _config_in(Path(rest)))
    return WeightSource(name, registered(name))


def registered(name: str) -> dict[str, Any]:
    return cache.kept(("timm config", name), partial(_look_up, name), ["timm"])


def _look_up(name: str) -> dict[str, Any]:
    import timm

    try:
        config = timm.get_pretrained_cfg(name, allow_unregistered=False) if timm.is_model(name) else None
    except RuntimeError:  # A known architecture, with an unknown tag.
        config = None
    if config is None:
        hint = suggest(name, [*timm.list_pretrained(), *timm.list_models()])
        if "/" in name:
            hint = f" For a model on the hub, write timm:hf-hub:{name}."
        raise UsageError(f"timm {timm.__version__} has no model {name!r}.{hint}")
    return dict(config.to_dict())


def weights_file(source: WeightSource) -> Path:
    """The file of pretrained weights, downloaded if need be."""
    config = source.config
    filename = config.get("hf_hub_filename") or "pytorch_model.bin"
    safe = _SAFETENSORS_NAMES.get(filename) or filename.replace(".bin", ".safetensors")
    if config.get("hf_hub_id"):
        return hub.file(config["hf_hub_id"], *dict.fromkeys((safe, filename)))
    if config.get("url"):
        return hub.fetch(source.name, lambda cached: _from_url(config["url"], cached))
    if config.get("source") == "local-dir":
        for path in (Path(config["file"], safe), Path(config["file"], filename)):
            if path.is_file():
                return path
    raise UsageError(
        f"timm:{source.name} has no pretrained weights.\n"
        "Give yours with -o checkpoint=FILE, or use random ones with -o pretrained=false."
    )


def _from_url(url: str, cached: bool) -> Path:
    from timm.models._hub import check_cached_file, download_cached_file

    if cached and not check_cached_file(url, check_hash=False):
        raise FileNotFoundError(url)
    return Path(download_cached_file(url, check_hash=False))


def _config_in(folder: Path) -> dict[str, Any]:
    def read() -> dict[str, Any]:
        from timm.models._hub import load_model_config_from_path

        return dict(load_model_config_from_path(folder)[0])

    try:
        digest = hub.digest(folder / "config.json")  # the file also holds the arguments that the model is made with
        return cache.kept(("timm config", str(folder), digest), read, ["timm"]) | {"digest": digest}
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(
            f"{folder} has no config.json of a timm model.\nFor a Transformers model, write hf:NAME."
        ) from error
