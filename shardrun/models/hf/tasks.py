"""Which task a Transformers model performs, judged from its own files, so that no network is needed."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardrun.errors import UsageError, suggest
from shardrun.models.hf.files import read_json
from shardrun.models.hf.handlers import EmbedImage, EmbedText, HfClassify, HfDetect, HfHandler, HfSegment
from shardrun.models.hf.inputs import AudioReader, HfImageReader, InputReader, TextReader
from shardrun.models.hf.pipelines import FillMask, Generate, TagTokens, ZeroShot
from shardrun.models.hf.pooling import declared_steps
from shardrun.models.hf.speech import Transcribe


@dataclass(frozen=True)
class HfTask:
    name: str
    """The library's name for it."""
    reader: type[InputReader]
    handler: type[HfHandler]
    auto_classes: tuple[str, ...]
    built_in: str | None = None
    """shardrun's own name for it, where it writes a built-in format."""


def _auto(*heads: str) -> tuple[str, ...]:
    return tuple(f"AutoModelFor{head}" for head in heads)


# The first task that fits is a model's default: BART can fill masks too, and every zero-shot model is a classifier.
_TASKS = (
    HfTask("text-classification", TextReader, HfClassify, _auto("SequenceClassification"), "classify"),
    HfTask("image-classification", HfImageReader, HfClassify, _auto("ImageClassification"), "classify"),
    HfTask("audio-classification", AudioReader, HfClassify, _auto("AudioClassification"), "classify"),
    HfTask("object-detection", HfImageReader, HfDetect, _auto("ObjectDetection")),
    HfTask(
        "image-segmentation",
        HfImageReader,
        HfSegment,
        _auto("SemanticSegmentation", "UniversalSegmentation"),
        "segment",
    ),
    HfTask("automatic-speech-recognition", AudioReader, Transcribe, _auto("CTC", "SpeechSeq2Seq")),
    HfTask("token-classification", TextReader, TagTokens, _auto("TokenClassification")),
    HfTask("text-generation", TextReader, Generate, _auto("Seq2SeqLM", "CausalLM")),
    HfTask("fill-mask", TextReader, FillMask, _auto("MaskedLM")),
    HfTask("zero-shot-classification", TextReader, ZeroShot, _auto("SequenceClassification")),
    HfTask("feature-extraction", TextReader, EmbedText, ("AutoModelForTextEncoding", "AutoModel"), "embed"),
    HfTask("image-feature-extraction", HfImageReader, EmbedImage, ("AutoModel",), "embed"),
)
_ALIASES = {
    "ner": "token-classification",
    "sentence-similarity": "embed",
    "sentiment-analysis": "classify",
    "summarization": "text-generation",
    "text2text-generation": "text-generation",
    "translation": "text-generation",
}
_ABOUT_IMAGES = ("caption", "image-to-text", "image-text-to-text")
_INPUTS: dict[type[InputReader], str] = {TextReader: "text", HfImageReader: "images", AudioReader: "sound"}
TASKS = {task.name: task for task in _TASKS}


def choose(name: str, folder: Path, config: Any, wanted: str | None) -> tuple[str, str]:
    """Return the task's name, and the name of the library's class that loads the model for it."""
    reader = _reader(folder)
    possible = [(task, auto) for task in _TASKS if task.reader is reader for auto in task.auto_classes]
    possible = [(task, auto) for task, auto in possible if _class_names(config, auto)]
    if wanted is None and any(kind == "Pooling" for kind, _ in declared_steps(folder)):
        wanted = "embed"  # whatever head the network was first trained with
    offer = ", ".join(dict.fromkeys(task.built_in or task.name for task, _ in possible))
    fix = f"Choose with --task: {offer}; or write a handler." if offer else "Run it in a handler."
    saved_as = set(config.architectures or ())
    if wanted in _ABOUT_IMAGES or (wanted in (None, "text-generation") and _writes_about_images(config, reader)):
        raise _for_llm(name, folder)
    if wanted is not None:
        known = {task.name for task in _TASKS} | {task.built_in or task.name for task in _TASKS} | set(_ALIASES)
        if wanted not in known:
            raise UsageError(f"hf: models have no task {wanted!r}.{suggest(wanted, known)}\n{fix}")
        possible = [
            (task, auto) for task, auto in possible if _ALIASES.get(wanted, wanted) in (task.name, task.built_in)
        ]
    own = [(task, auto) for task, auto in possible if saved_as & _class_names(config, auto)]
    if own or (wanted and possible):
        task, auto = (own or possible)[0]
        return task.name, auto
    what = f"{name} ({', '.join(saved_as) or config.model_type}, for {_INPUTS[reader]})"
    raise UsageError(f"{what} cannot do {wanted}.\n{fix}" if wanted else f"{what} has no task that is built in.\n{fix}")


def _writes_about_images(config: Any, reader: type[InputReader]) -> bool:
    classes = _class_names(config, "AutoModelForImageTextToText")
    return reader is HfImageReader and bool(classes.intersection(config.architectures or ()))


def _for_llm(name: str, folder: Path) -> UsageError:
    """Make the error that points to `llm:`, with this model's name if it has the chat template that engines need."""
    chats = any(folder.glob("chat_template.*")) or "chat_template" in read_json(folder / "tokenizer_config.json")
    model = name.removeprefix("hf:") if chats else "HuggingFaceTB/SmolVLM-256M-Instruct"
    fix = "Use" if chats else "Call this one from a handler, or use a chat model:"
    return UsageError(f"hf: does not write text about images. {fix} --model llm:{model} -o prompt='Describe this.'")


def _reader(folder: Path) -> type[InputReader]:
    nested = read_json(folder / "processor_config.json")
    settings = read_json(folder / "preprocessor_config.json") or nested.get("feature_extractor") or {}
    if "sampling_rate" in settings:
        return AudioReader
    return HfImageReader if settings or "image_processor" in nested else TextReader


def _class_names(config: Any, auto_class: str) -> set[str]:
    """The classes that `auto_class` would make for this kind of model, from the library or the model's own code."""
    from transformers.models.auto import modeling_auto

    own_code = getattr(config, "auto_map", {}).get(auto_class)
    if own_code:
        return {own_code.rpartition(".")[2]}
    classes = getattr(modeling_auto, auto_class)._model_mapping.get(type(config), ())
    return {one.__name__ for one in (classes if isinstance(classes, tuple | list) else (classes,))}
