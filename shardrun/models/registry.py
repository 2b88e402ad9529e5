"""The built-in runtimes. A new one is a folder and a line in `RUNTIMES`. `--help` imports this, so keep it light."""

import mmap
import os
import re
from collections.abc import Callable
from typing import NamedTuple

_EXTERNAL_DATA = re.compile(rb"\x0a\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x0f])")  # in a TensorProto


class Runtime(NamedTuple):
    form: str
    """As shown in --help and in errors."""
    loader: str
    """The module with `build(target, task, options, placement)`."""
    suffixes: tuple[str, ...] = ()
    """The file types that select it. Without any, its key in `RUNTIMES` is a prefix: KEY:NAME."""
    files: Callable[[str], list[str]] | None = None
    """Lists the files to hash for a local model's fingerprint. Any other model is fingerprinted by KEY:NAME."""
    folders: bool = False
    """NAME may be a local Transformers folder."""
    downloader: str | None = None
    """The module with `download(target)`. `submit` imports it on a login node, which may have little memory."""
    preparer: str | None = None
    """A module whose `prepare(spec, has_rows, rows_give_files)` checks the options, and adds an outline."""
    reads_only_files: bool = False
    is_served: bool = False
    """Its handler is a `ServedModel`, so `--serve` and `--endpoint` apply."""


def _onnx_files(model: str) -> list[str]:
    """The model and its external data files."""
    names = set()
    if os.path.getsize(model):
        with open(model, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            for found in _EXTERNAL_DATA.finditer(data):
                length = sum((byte & 0x7F) << 7 * at for at, byte in enumerate(found[1]))
                names.add(os.fsdecode(data[found.end() : found.end() + length]))
    return [model, *filter(os.path.isfile, (os.path.join(os.path.dirname(model), name) for name in sorted(names)))]


def _transformers_files(folder: str) -> list[str]:
    """A Transformers folder's own files and its sentence-transformers modules, but no training checkpoints."""
    modules = [os.path.join(folder, name) for name in sorted(os.listdir(folder)) if re.match(r"\d+_", name)]
    folders = [folder, *filter(os.path.isdir, modules)]
    paths = [os.path.join(at, name) for at in folders for name in sorted(os.listdir(at)) if name[0] != "."]
    return [path for path in paths if os.path.isfile(path) and not path.endswith((".md", ".log"))]


RUNTIMES = {
    "timm": Runtime(
        "timm:NAME", "shardrun.models.timm.load", downloader="shardrun.models.timm.load", reads_only_files=True
    ),
    "hf": Runtime(
        "hf:NAME",
        "shardrun.models.hf.load",
        files=_transformers_files,
        folders=True,
        downloader="shardrun.models.hf.files",
    ),
    "llm": Runtime(
        "llm:NAME",
        "shardrun.models.llm.load",
        downloader="shardrun.models.llm.load",
        preparer="shardrun.models.llm.options",
        is_served=True,
    ),
    "onnx": Runtime("FILE.onnx", "shardrun.models.onnx.load", (".onnx",), _onnx_files, reads_only_files=True),
    "torch": Runtime(
        "FILE.pt2, FILE.pt",
        "shardrun.models.torch.load",
        (".pt2", ".pt", ".pth", ".ts"),
        lambda f: [f],
        reads_only_files=True,
    ),
}


def model_forms() -> str:
    return ", ".join(runtime.form for runtime in RUNTIMES.values()) + ", FILE.py:NAME or package.module:NAME"
