"""Which task a Transformers model performs, judged from its own files, so that no network is needed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from shardrun.errors import UsageError, suggest
from shardrun.models.hf.clip import EmbedImage, EmbedImageOrText, EmbedQuery, LabelImage
from shardrun.models.hf.files import read_json, weight_bytes
from shardrun.models.hf.handlers import (
    ClassifyText,
    EmbedText,
    EstimateDepth,
    HfClassify,
    HfDetect,
    HfHandler,
    HfSegment,
)
from shardrun.models.hf.inputs import AudioReader, HfImageReader, InputReader, ModelFolder, TextReader
from shardrun.models.hf.pipelines import FillMask, Generate, TagTokens, ZeroShot
from shardrun.models.hf.speech import Transcribe
from shardrun.models.options import Options
from shardrun.models.torch.programs import LARGEST


@dataclass(frozen=True)
class HfTask:
    name: str
    """The library's name for it."""
    reader: type[InputReader]
    handler: type[HfHandler]
    auto_classes: tuple[str, ...]
    built_in: str | None = None
    """shardrun's own name for it, where it writes a built-in format."""

    @property
    def title(self) -> str:
        return self.built_in or self.name


def _auto(*heads: str) -> tuple[str, ...]:
    return tuple(f"AutoModelFor{head}" for head in heads)


_TWO_HALVES = _auto("ZeroShotImageClassification")
# The first task that fits is a model's default: BART can fill masks too, and every zero-shot model is a classifier.
TASKS = (
    HfTask("text-classification", TextReader, ClassifyText, _auto("SequenceClassification"), "classify"),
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
    HfTask("depth-estimation", HfImageReader, EstimateDepth, _auto("DepthEstimation")),
    HfTask("automatic-speech-recognition", AudioReader, Transcribe, _auto("CTC", "SpeechSeq2Seq")),
    HfTask("token-classification", TextReader, TagTokens, _auto("TokenClassification")),
    HfTask("text-generation", TextReader, Generate, _auto("Seq2SeqLM", "CausalLM")),
    HfTask("fill-mask", TextReader, FillMask, _auto("MaskedLM")),
    HfTask("zero-shot-classification", TextReader, ZeroShot, _auto("SequenceClassification")),
    HfTask("feature-extraction", TextReader, EmbedText, ("AutoModelForTextEncoding", "AutoModel"), "embed"),
    HfTask("image-feature-extraction", HfImageReader, EmbedImageOrText, _TWO_HALVES, "embed"),
    HfTask("image-feature-extraction", HfImageReader, EmbedImage, ("AutoModel",), "embed"),
    HfTask("feature-extraction", TextReader, EmbedQuery, _TWO_HALVES, "embed"),
    HfTask("zero-shot-image-classification", HfImageReader, LabelImage, _TWO_HALVES, "classify"),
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
_ONLY_FOR_TRAINING = re.compile(r"masked_spec_embed|mask_token|num_batches_tracked")
TELLING_OPTIONS = ("candidate_labels", *TextReader.options)
"""Among the tasks that a model was saved for, these options choose one that takes them."""


def choose(source: ModelFolder, config: Any, wanted: str | None, given: Sequence[str] = ()) -> tuple[int, str]:
    """Return the task's place in `TASKS`, and the library's class that loads it. `given` are `TELLING_OPTIONS`."""
    reader, declared, possible = _reader(source.folder), source.declared, _possible(source, config)
    if declared.is_cross_encoder:
        declared.require_steps("Transformer")
        if declared.chats:
            raise declared.unknown("a chat template for its pairs")
    if wanted is None and "candidate_labels" in given:
        wanted = "zero-shot-image-classification" if reader is HfImageReader else "zero-shot-classification"
        if wanted not in _names_of([task for task, auto in possible if _may_have_weights(config, auto)]):
            raise UsageError(f"{source.name} cannot take -o candidate_labels, which is for NLI models and CLIP's kind.")
    if wanted is None and declared.pools:
        wanted = "embed"  # whatever head the network was first trained with
    describes = reader is HfImageReader and _is_saved_for(config, "AutoModelForImageTextToText")
    if wanted in _ABOUT_IMAGES or (wanted in (None, "text-generation") and describes):
        raise _for_llm(source.name, describes and declared.chats)
    if wanted is not None:
        if wanted not in _names_of(TASKS):
            usable = _usable(source, config)
            near = suggest(wanted, _names_of(usable))
            raise UsageError(f"hf: models have no task {wanted!r}.{near}\n{_advice(source, usable)}")
        possible = [(task, auto) for task, auto in possible if wanted in _names_of([task])]
    own = [(task, auto) for task, auto in possible if _is_saved_for(config, auto)]
    if fitting := own or (possible if wanted else []):
        task, auto = min(fitting, key=lambda pair: len({*given} - {*pair[0].reader.options, *pair[0].handler.options}))
        return TASKS.index(task), auto
    what = f"{source.name} ({', '.join(config.architectures or [config.model_type])}, for {_INPUTS[reader]})"
    problem = f"cannot do {wanted}" if wanted else "was saved for no task that is built in"
    raise UsageError(f"{what} {problem}.\n{_advice(source, _usable(source, config))}")


def load_trained(source: ModelFolder, auto_class: str, task: str, dtype: Any) -> Any:
    """Refuse missing weights: Transformers initialises them at random, and the results would look real."""
    model, missing = _load(source, auto_class, task, dtype)
    if missing:
        problem = f"{source.name} was not trained for {task}: it has no weights for {', '.join(missing[:3])}."
        raise UsageError(f"{problem}\n{_advice(source, _usable(source, source.load('AutoConfig'), auto_class))}")
    return model


def _load(source: ModelFolder, auto_class: str, task: str, dtype: Any) -> tuple[Any, list[str]]:
    model, report = source.load(auto_class, dtype=dtype, output_loading_info=True)
    missing = sorted(key for key in report["missing_keys"] if not _ONLY_FOR_TRAINING.search(key))
    if task == "embed" and any(key.startswith("pooler.") for key in missing):
        model.pooler = None
        missing = [key for key in missing if not key.startswith("pooler.")]
    return model, missing


def _possible(source: ModelFolder, config: Any) -> list[tuple[HfTask, str]]:
    """Each task for which the library has a class of this kind of model, whether or not it has the weights."""
    reader = _reader(source.folder)
    tasks = [task for task in TASKS if (HfImageReader if task.auto_classes is _TWO_HALVES else task.reader) is reader]
    return [(task, auto) for task in tasks for auto in task.auto_classes if _class_names(config, auto)]


def _usable(source: ModelFolder, config: Any, without: str = "") -> list[HfTask]:
    """The tasks that the model was saved for, and `embed` if that works. A large model is not loaded to find out."""
    possible = [(task, auto) for task, auto in _possible(source, config) if auto != without]
    own = [(task, auto) for task, auto in possible if _is_saved_for(config, auto)]
    embedding = [(task, auto) for task, auto in own + possible if task.title == "embed"][:1]
    usable = [task for task, _ in own if task.title != "embed"]
    is_small = weight_bytes(source.folder) <= LARGEST
    usable += [task for task, auto in embedding if (_embeds(source, task, auto) if is_small else (task, auto) in own)]
    return [task for task in usable if task.handler.needs(source) is not None]


def _embeds(source: ModelFolder, task: HfTask, auto_class: str) -> bool:
    """Try it, since a model's base may lack weights, need other inputs or give no vector."""
    try:
        model, missing = _load(source, auto_class, "embed", "float32")
        options = Options({"pooling": "mean"}, ["pooling"], source.name)
        handler = task.handler(source, model, reader := task.reader(source, model, options), options)
        is_image = isinstance(reader, HfImageReader)
        handler.predict([handler.reader.prepare(Image.new("RGB", (224, 224))) if is_image else handler.load("a film")])
    except Exception:
        return False
    return not missing


def _advice(source: ModelFolder, usable: list[HfTask]) -> str:
    offers = "; or ".join(dict.fromkeys(f"--task {task.title} {task.handler.needs(source)}".strip() for task in usable))
    return f"Use {offers}; or write a handler." if offers else "Run it in a handler."


def _names_of(tasks: Sequence[HfTask]) -> set[str]:
    names = {name for task in tasks for name in (task.name, task.title)}
    return names | {alias for alias, name in _ALIASES.items() if name in names}


def _is_saved_for(config: Any, auto_class: str) -> bool:
    return not _class_names(config, auto_class).isdisjoint(config.architectures or ())


def _may_have_weights(config: Any, auto_class: str) -> bool:
    """Older models may name no class, or only their base class, though they have a head."""
    return _is_saved_for(config, auto_class) or not any("For" in name for name in config.architectures or ())


def _for_llm(name: str, can_be_served: bool) -> UsageError:
    model = name.removeprefix("hf:") if can_be_served else "HuggingFaceTB/SmolVLM-256M-Instruct"
    fix = "Use" if can_be_served else "Call this one from a handler, or use a chat model:"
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
    classes = classes if isinstance(classes, tuple | list) else (classes,)
    halves = (EmbedImage.half, EmbedQuery.half) if auto_class in _TWO_HALVES else ()
    return {one.__name__ for one in classes if all(hasattr(one, half) for half in halves)}
