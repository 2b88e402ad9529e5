"""Read Whisper's options, and choose its engine."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from shardrun.errors import missing_extra
from shardrun.models.base import FIRST_BATCH_ON_A_GPU, Placement
from shardrun.models.hf import files
from shardrun.models.options import Options
from shardrun.models.speech.checkpoint import WhisperFolder
from shardrun.models.speech.wanted import SPEECH_OPTIONS, read_wanted
from shardrun.models.speech.whisper import Whisper

_OPTIONS = ("compile", "fast_paths", "precision", "trust_remote_code", *SPEECH_OPTIONS)
_ON_CTRANSLATE2 = {"auto": "int8", "fp32": "float32"}


def is_whisper(folder: Path, task: str | None) -> bool:
    """Whether this is a Whisper model that is to write down speech. Its kind can also classify sound."""
    config = files.read_json(folder / "config.json")
    is_saved_for_it = "WhisperForConditionalGeneration" in (config.get("architectures") or ())
    return config.get("model_type") == "whisper" and (task == Whisper.task or (task is None and is_saved_for_it))


def build_whisper(name: str, folder: Path, values: dict[str, Any], placement: Placement) -> Whisper:
    options = Options(values, _OPTIONS, f"{name} ({Whisper.task})")
    whisper = WhisperFolder(name, folder, options.flag("trust_remote_code", False))
    wanted, weights = read_wanted(whisper, options), files.digest(folder)
    precision = _ON_CTRANSLATE2.get(options.choice("precision", ("auto", "fp32", "fp16", "bf16"), "auto"))
    needs_torch = options.flag("compile", False) or whisper.trusted or not options.flag("fast_paths", True)
    if placement.device == "cpu" and precision and not needs_torch:
        if importlib.util.find_spec("ctranslate2") is None:
            raise missing_extra("Whisper on a CPU", "hf")
        # It is read on import. Without it, getting each layer's attention from the kernel slows the encoder by half.
        os.environ.setdefault("CT2_CPU_ALLOCATOR_CACHE_MB", str(4 * whisper.bytes_of_attention >> 20))
        from shardrun.models.speech.on_ctranslate2 import CTranslate2Engine

        handler = Whisper(whisper, engine := CTranslate2Engine(whisper, weights, precision, placement.threads), wanted)
        handler.batch_size = engine.batch_size
    else:
        from shardrun.models.speech.on_torch import TorchEngine

        handler = Whisper(whisper, TorchEngine(whisper, options, placement), wanted)
        handler.first_batch = 1 if placement.device == "cpu" else FIRST_BATCH_ON_A_GPU
    handler.device, handler.weights = placement.device, weights
    return handler
