"""Read Whisper's options, and choose its engine."""

import importlib.util
from pathlib import Path
from typing import Any

from shardrun.errors import UsageError, missing_extra
from shardrun.models.base import FIRST_BATCH_ON_A_GPU, Placement
from shardrun.models.hf import files
from shardrun.models.options import Options
from shardrun.models.speech.checkpoint import WhisperFolder
from shardrun.models.speech.whisper import Wanted, Whisper

_OF_EVERY_MODEL = ("compile", "fast_paths", "precision", "trust_remote_code")
_OPTIONS = (*_OF_EVERY_MODEL, "language", "num_beams", "timestamps", "translate")
_ON_CTRANSLATE2 = {"auto": "int8", "fp32": "float32"}


def is_whisper(folder: Path, task: str | None) -> bool:
    """Whether this is a Whisper model that is to write down speech. Its kind can also classify sound."""
    config = files.read_json(folder / "config.json")
    is_saved_for_it = "WhisperForConditionalGeneration" in (config.get("architectures") or ())
    return config.get("model_type") == "whisper" and (task == Whisper.task or (task is None and is_saved_for_it))


def build_whisper(name: str, folder: Path, values: dict[str, Any], placement: Placement) -> Whisper:
    options = Options(values, _OPTIONS, f"{name} ({Whisper.task})")
    whisper = WhisperFolder(name, folder, options.flag("trust_remote_code", False))
    wanted, weights = _read_wanted(whisper, options), files.digest(folder)
    precision = _ON_CTRANSLATE2.get(options.choice("precision", ("auto", "fp32", "fp16", "bf16"), "auto"))
    needs_torch = options.flag("compile", False) or whisper.trusted or not options.flag("fast_paths", True)
    if placement.device == "cpu" and precision and not needs_torch:
        if importlib.util.find_spec("ctranslate2") is None:
            raise missing_extra("Whisper on a CPU", "hf")
        from shardrun.models.speech.on_ctranslate2 import CTranslate2Engine

        handler = Whisper(whisper, engine := CTranslate2Engine(whisper, weights, precision, placement.threads), wanted)
        handler.batch_size = engine.batch_size
    else:
        from shardrun.models.speech.on_torch import TorchEngine

        handler = Whisper(whisper, TorchEngine(whisper, options, placement), wanted)
        handler.first_batch = 1 if placement.device == "cpu" else FIRST_BATCH_ON_A_GPU
    handler.device, handler.weights = placement.device, weights
    return handler


def read_timestamps(options: Options) -> str | None:
    """Return what `-o timestamps` is to time: each "word", each "cue", or nothing."""
    if options.text("timestamps", "").lower() == "word":
        return "word"
    try:
        return "cue" if options.flag("timestamps", False) else None
    except UsageError:
        raise options.invalid("timestamps", "true, false or word") from None


def _read_wanted(whisper: WhisperFolder, options: Options) -> Wanted:
    language: str | None = "en"
    if not whisper.languages:
        options.refuse(["language", "translate"], "is for multilingual Whisper models")
    elif language := options.text("language", whisper.own_language):
        language = _code_of(language.lower().strip("<|>"), whisper, options)
    translates = options.flag("translate", whisper.translates)
    return Wanted(language, translates, options.integer("num_beams", 5), read_timestamps(options))


def _code_of(language: str, whisper: WhisperFolder, options: Options) -> str:
    if language not in whisper.languages.values():
        from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

        language = TO_LANGUAGE_CODE.get(language, "")
    if language not in whisper.languages.values():
        raise options.invalid("language", "a language that Whisper knows, such as en or german")
    return language
