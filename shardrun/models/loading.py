"""Make the handler for a model, inside a pinned worker."""

import gc
import importlib
import importlib.abc
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from shardrun.handler import Handler
from shardrun.models.base import BuiltIn, Placement
from shardrun.models.registry import RUNTIMES
from shardrun.models.spec import ModelSpec
from shardrun.models.user import python
from shardrun.models.user.command import CommandHandler
from shardrun.models.whole_inputs import WholeInputs

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def load_handler(spec: ModelSpec, placement: Placement) -> Handler:
    if spec.is_built_in:
        return _built_in(spec, placement)
    if spec.kind == "command":
        return CommandHandler(spec.command)
    if placement.device != "cpu" and (placement.memory_bytes or placement.memory_fraction):
        sys.meta_path.insert(0, _TorchMemoryCap(placement))
    return python.build(spec, placement.device)


def _built_in(spec: ModelSpec, placement: Placement) -> Handler:
    # Importing a runtime makes a million permanent objects, which garbage collection would scan in vain.
    gc.disable()
    _keep_freed_memory()
    try:
        loader = importlib.import_module(RUNTIMES[spec.kind].loader)
        handler: BuiltIn = loader.build(spec.target, spec.task, dict(spec.options), placement)
        gc.freeze()
    finally:
        gc.enable()
    return WholeInputs(handler) if spec.joins_in_call and handler.joined else handler


def _keep_freed_memory() -> None:
    """Tune malloc: by default glibc returns each freed image to the kernel, and the next one page-faults."""
    if sys.platform == "linux":
        import ctypes

        mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: None)
        mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 128 * 2**20)


def download(spec: ModelSpec) -> None:
    """Fetch a hub model's weights into this machine's cache."""
    from_hub = spec.options.get("pretrained", True) and "checkpoint" not in spec.options
    if spec.is_built_in and (module := RUNTIMES[spec.kind].downloader) and not spec.target.startswith("/") and from_hub:
        importlib.import_module(module).download(spec.target)


class _TorchMemoryCap(importlib.abc.MetaPathFinder):
    """An import hook that applies `--gpu-memory` if and when the user's code imports torch."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._searching = False

    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if fullname != "torch" or self._searching:
            return None
        self._searching = True
        try:
            found = importlib.util.find_spec(fullname)
        finally:
            self._searching = False
        if found and found.loader:
            run = found.loader.exec_module

            def run_then_cap(module: ModuleType) -> None:
                run(module)
                if module.cuda.is_available():
                    from shardrun.models.torch.runtime import cap_memory

                    cap_memory(self._placement)

            found.loader.exec_module = run_then_cap  # type: ignore[method-assign]
        return found
