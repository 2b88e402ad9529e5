"""`hf:NAME`: a Transformers model from the hub or from a folder."""

import importlib.util
import os
import re
import threading
import warnings
from typing import TYPE_CHECKING, Any

from shardrun.errors import ShardrunError, UsageError, missing_extra
from shardrun.models import faults
from shardrun.models.base import FIRST_BATCH_ON_A_GPU, BuiltIn, Placement
from shardrun.models.hf import files
from shardrun.models.options import Options

if TYPE_CHECKING:
    from shardrun.models.hf.inputs import ModelFolder

_OPTIONS = ("compile", "fast_paths", "precision", "trust_remote_code")
_WEIGHTS_PER_CALL = 3 * 10**9
"""Texts times the model's parameters, for a call of a few seconds on one core."""
_CORES_IN_A_GPU = 64
_ONLY_FOR_TRAINING = re.compile(r"masked_spec_embed|mask_token|num_batches_tracked")


def download(name: str) -> None:
    """Fill the cache without loading anything, so that machines with no network can run the model."""
    _require_transformers(name)
    files.locate(name)


def build(name: str, task: str | None, options: dict[str, Any], placement: Placement) -> BuiltIn:
    _require_transformers(name)
    from shardrun.models.torch.runtime import prepare_torch

    prepare_torch(placement)
    folder = files.locate(name)
    _silence_transformers()
    _set_thread_counts(placement.threads)
    from shardrun.models.hf.inputs import ModelFolder

    # The other options depend on the task, which cannot be known before this one is.
    trusted = Options(options, options, name).flag("trust_remote_code", False)
    try:
        handler = _build(ModelFolder(f"hf:{name}", folder, trusted), task, options, placement)
    except Exception as error:
        # Device faults, such as out of memory, are for the worker to handle.
        if isinstance(error, ShardrunError) or faults.is_device_fault(error) or "CUDA" in str(error):
            raise
        raise _explain(name, error) from error
    handler.weights = files.digest(folder)
    return handler


def _build(source: "ModelFolder", wanted: str | None, values: dict[str, Any], placement: Placement) -> BuiltIn:
    import torch
    import transformers

    from shardrun.models.hf.chunks import Chunks
    from shardrun.models.hf.handlers import RowPerItem
    from shardrun.models.hf.inputs import TextReader
    from shardrun.models.hf.tasks import choose
    from shardrun.models.torch.precision import dtype_name, read_precision
    from shardrun.models.torch.runtime import require_cudnn

    if wanted is None and "candidate_labels" in values:
        wanted = "zero-shot-classification"
    task, auto_class = choose(source.name, source.folder, source.load("AutoConfig"), wanted)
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
    model = _load_weights(source, auto_class, task_name, precision)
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
    elif takes_fast_paths and device == "cpu":
        handler.tune_for_cpu()
    handler.device, handler.task = device, task_name
    handler.offers_fp16 = precision == torch.float32
    handler.overlaps = device != "cpu" and isinstance(handler, RowPerItem)
    if isinstance(handler, RowPerItem) and task.reader is TextReader:
        # The more texts are sorted together, the less padding they need.
        cores = placement.threads if device == "cpu" else _CORES_IN_A_GPU
        handler.first_batch = max(1, cores * _WEIGHTS_PER_CALL // model.num_parameters())
    elif device != "cpu":
        handler.first_batch = FIRST_BATCH_ON_A_GPU
    versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
    handler.runtime = f"{versions}, {dtype_name(precision)}{', compiled' if compiled else ''}"
    return handler


def _load_weights(source: "ModelFolder", auto_class: str, task: str, dtype: Any) -> Any:
    """Refuse missing weights: Transformers initialises them at random, and the results would look real."""
    model, report = source.load(auto_class, dtype=dtype, output_loading_info=True)
    missing = sorted(key for key in report["missing_keys"] if not _ONLY_FOR_TRAINING.search(key))
    if task == "embed" and any(key.startswith("pooler.") for key in missing):
        model.pooler = None
        missing = [key for key in missing if not key.startswith("pooler.")]
    if missing:
        raise UsageError(
            f"{source.name} was not trained for {task}: it has no weights for {', '.join(missing[:3])}.\n"
            "Use a model that was fine-tuned for it, or another --task."
        )
    return model


def _require_transformers(name: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        raise missing_extra(f"hf:{name}", "hf")


def _set_thread_counts(threads: int) -> None:
    """The predicting thread and the tokenizer may use the worker's cores. A loader is one of many, and gets one."""
    import torch

    os.environ.setdefault("TOKENIZERS_PARALLELISM", str(threads > 1).lower())
    os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
    # torch fixes a thread's intra-op thread count when first asked there, and gives new threads the count last set.
    torch.get_num_threads()
    other = threading.Thread(target=torch.set_num_threads, args=(1,))
    other.start()
    other.join()


def _silence_transformers() -> None:
    """Every worker would print the same progress bars and warnings. Those that matter are checked here instead."""
    if "TRANSFORMERS_VERBOSITY" not in os.environ:
        from transformers.utils import logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        warnings.filterwarnings("ignore", module=r"(transformers|huggingface_hub)\.")


def _explain(name: str, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(
            f"hf:{name} needs Python code of its own, which would run with your rights.\n"
            "If you trust its authors, add -o trust_remote_code=true."
        )
    cause = str(error).strip().partition("\n")[0][:300]
    return UsageError(
        f"hf:{name} does not load: {type(error).__name__}: {cause}\n"
        "Check that its files are complete. A new kind of model may need a newer transformers."
    )
