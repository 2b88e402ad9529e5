"""A Transformers model as a folder on this machine, whether it was named as one or on the hub."""

import contextlib
import hashlib
import importlib.util
import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from shardrun.errors import UsageError, missing_extra
from shardrun.models import hub

# The hub's cache cannot say whether a file is absent or not fetched yet, and a model without its pooling settings
# would load and give other vectors. So a finished download leaves this marker file.
_COMPLETE = ".shardrun-complete"
_WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # best first; the library reads a .bin without running its code
_SMALL_FILE = re.compile(r"[^/]+\.(json|txt|model|spm|codes|tiktoken|jinja|py)|\d+_\w+/[^/]+")
_DOWNLOADS_AT_ONCE = 8


def require_transformers(name: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise missing_extra(f"hf:{name}", "hf")


def download(name: str) -> None:
    """Fill the cache without loading anything, so that machines with no network can run the model."""
    require_transformers(name)
    locate(name)


def locate(name: str) -> Path:
    """Return the model's folder, downloading it if need be. A hub name may end in "@revision"."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if not (folder / "config.json").is_file() or not _weight_files(folder):
            raise UsageError(
                f"{name} is not a Transformers model: it needs config.json and all of its weights.\n"
                "Name the folder that save_pretrained() wrote."
            )
        return folder.absolute()
    repo, _, revision = name.partition("@")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repo):
        raise UsageError(f"hf:{name} is neither a folder nor a name on the Hugging Face Hub, such as owner/name.")
    return hub.fetch(name, lambda cached: (_from_cache if cached else _from_hub)(repo, revision or None))


def digest(folder: Path) -> str:
    digests = [hub.digest(path) for path in _weight_files(folder)]
    return digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in _weight_files(folder))


def settings_digests(folder: Path) -> list[tuple[str, str]]:
    """Return the name and the digest of each small file beside the weights that the library may read."""
    return [
        (each.name, hub.digest(each))
        for each in sorted(folder.iterdir())
        if _SMALL_FILE.fullmatch(each.name) and each.is_file()
    ]


def read_json(path: Path) -> Any:
    """Return a settings file's content, or an empty dict if there is none."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise UsageError(f"{path} is not valid JSON ({error}). Save or download the model again.") from None


def _weight_files(folder: Path) -> list[Path]:
    """The files that the library will load, or none if any of them is missing."""
    for name in _WEIGHTS:
        shards = sorted(set(read_json(folder / f"{name}.index.json").get("weight_map", {}).values()))
        for paths in ([folder / name], [folder / shard for shard in shards]):
            if paths and all(path.is_file() for path in paths):
                return paths
    return []


def _snapshot(repo: str, revision: str | None) -> Path:
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(repo, "config.json", revision=revision)
    if not isinstance(config, str) or not _weight_files(Path(config).parent):
        raise FileNotFoundError(repo)
    return Path(config).parent


def _from_cache(repo: str, revision: str | None) -> Path:
    folder = _snapshot(repo, revision)
    if not (folder / _COMPLETE).exists():
        raise FileNotFoundError(repo)
    return folder


def _from_hub(repo: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, list_repo_files
    from huggingface_hub.utils.tqdm import disable_progress_bars

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    disable_progress_bars()
    try:
        files = list_repo_files(repo, revision=revision)
    except Exception:
        # A cache that Transformers itself filled has no marker, and is all that an offline machine has.
        with contextlib.suppress(FileNotFoundError):
            return _snapshot(repo, revision)
        raise
    # Each file by its branch, as Transformers does: a mirror may serve a branch and not the commit that it names.
    wanted = _wanted(repo, files)
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as threads:
        paths = list(threads.map(partial(hf_hub_download, repo, revision=revision), wanted))
    folder, *others = {Path(path.removesuffix(file)) for path, file in zip(paths, wanted, strict=True)}
    if others:
        raise UsageError(f"{repo} changed on the Hugging Face Hub while it was downloaded. Run the command again.")
    with contextlib.suppress(OSError):  # a site's shared cache may be read-only
        (folder / _COMPLETE).touch()
    return folder


def _wanted(repo: str, files: list[str]) -> list[str]:
    """Choose the files to download. Repositories often hold the same weights in five formats, and one is taken."""
    for name in _WEIGHTS:
        stem, extension = name.split(".")
        weights = [file for file in files if re.fullmatch(rf"{stem}(-\d+-of-\d+)?\.{extension}", file)]
        if weights and "config.json" in files:
            return weights + [file for file in files if _SMALL_FILE.fullmatch(file)]
    raise UsageError(
        f"{repo} is not a Transformers model: it needs config.json and {' or '.join(_WEIGHTS)}.\n"
        "For an ONNX export, download the file and give --model FILE.onnx."
    )
