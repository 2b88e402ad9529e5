"""Put a Transformers model, its reader and its task together as a handler."""

import importlib.metadata
import os
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shardrun.models.base import FIRST_BATCH_ON_A_GPU, BuiltIn, Placement
from shardrun.models.hf import exported, files
from shardrun.models.hf.chunks import Chunks
from shardrun.models.hf.handlers import RowPerItem
from shardrun.models.hf.inputs import ModelFolder, TextReader
from shardrun.models.hf.tasks import TASKS, TELLING_OPTIONS, choose, load_trained
from shardrun.models.options import Options
from shardrun.models.torch import cache, programs
from shardrun.models.torch.precision import dtype_name, half_precision, read_precision
from shardrun.models.torch.runtime import prepare_torch, require_cudnn

_OPTIONS = ("compile", "fast_paths", "precision", "trust_remote_code")
_WEIGHTS_PER_CALL = 3 * 10**9
"""Texts times the model's parameters, for a call of a few seconds on one core."""
_CORES_IN_A_GPU = 64


def assemble(name: str, folder: Path, task: str | None, options: dict[str, Any], placement: Placement) -> BuiltIn:
    prepare_torch(placement)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", str(placement.threads > 1).lower())
    os.environ.setdefault("RAYON_NUM_THREADS", str(placement.threads))
    # The other options depend on the task, which cannot be known before this one is.
    trusted = Options(options, options, name).flag("trust_remote_code", False)
    return _build(ModelFolder(name, folder, trusted), task, options, placement)


def _build(source: ModelFolder, wanted: str | None, values: dict[str, Any], placement: Placement) -> BuiltIn:
    given = [key for key in TELLING_OPTIONS if key in values]
    weights, settings = files.digest(source.folder), files.settings_digests(source.folder)

    def find_task() -> tuple[int, str]:
        return choose(source, source.load("AutoConfig"), wanted, given)

    # A model's own code may lie anywhere, so nothing that comes of it is cached.
    key = "hf task", source.declared.is_cross_encoder, settings, wanted, given
    found = find_task() if source.trusted else cache.kept(key, find_task, exported.LIBRARIES)
    task, auto_class = TASKS[found[0]], found[1]
    task_name = task.built_in or task.name
    options = Options(values, _OPTIONS + task.reader.options + task.handler.options, f"{source.name} ({task_name})")
    options.flag("trust_remote_code", False)  # `source` has applied it
    # Always passed: by default, Transformers uses whatever precision the weights were saved in.
    precision = read_precision(options, device := placement.device)
    if precision != torch.float32:
        # cuDNN's attention, which torch prefers on an H100, plans for up to half a second at every new length.
        torch.backends.cuda.enable_cudnn_sdp(False)
    compiled = options.flag("compile", False)
    takes_fast_paths = options.flag("fast_paths", True)
    load_model = partial(load_trained, source, auto_class, task_name, precision)
    is_text_to_rows = issubclass(task.handler, RowPerItem) and task.reader is TextReader
    stand_ins = None
    is_small = files.weight_bytes(source.folder) <= programs.LARGEST
    if task.handler.can_export and is_small and takes_fast_paths and not (compiled or source.trusted):
        stand_ins = exported.load(
            source, (weights, settings, found, precision), task_name == "embed", device, load_model
        )
    source, model = stand_ins or (source, load_model())
    require_cudnn(model, device)
    model = model.to(device).eval()
    handler = task.handler(source, model, task.reader(source, model, options), options)
    if "chunk" in options:
        handler.cutter = Chunks(handler.reader, handler.as_given, options)
    else:
        options.refuse(["overlap"], "is for -o chunk")
    options.refuse_unread()
    if compiled:
        handler.compile()
    handler.fast_paths = ["exported graph"] if stand_ins else handler.fast_paths
    handler.device, handler.task, handler.weights = device, task_name, weights
    handler.half_precision = half_precision(options, device)
    handler.overlaps = device != "cpu" and isinstance(handler, RowPerItem)
    if is_text_to_rows:
        # The more texts are sorted together, the less padding they need.
        cores = placement.threads if device == "cpu" else _CORES_IN_A_GPU
        handler.first_batch = max(1, cores * _WEIGHTS_PER_CALL // model.num_parameters())
        handler.sure_batch = 4 * handler.first_batch
    elif device != "cpu":
        handler.first_batch = FIRST_BATCH_ON_A_GPU
    versions = f"transformers {importlib.metadata.version('transformers')}, torch {torch.__version__}"
    handler.runtime = f"{versions}, {dtype_name(precision)}{', compiled' if compiled else ''}"
    return handler
