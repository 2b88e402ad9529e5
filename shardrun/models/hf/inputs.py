"""From an item to a Transformers model's tensors: a reader each for text, images and sound.

A reader's `load` runs in many threads at once. Its tensors are never changed, since a batch may be tried again.
"""

import itertools
import json
import math
import os
import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from PIL.Image import Image

from shardrun.errors import ItemError, UsageError
from shardrun.inputs.decode import AUDIO_GLOBS
from shardrun.inputs.decode.audio import Samples, read_audio
from shardrun.inputs.decode.images import IMAGE_GLOBS, MAX_PIXELS, read_image
from shardrun.inputs.decode.text import lookup_encoding, read_text
from shardrun.inputs.items import TextItem
from shardrun.inputs.tables.columns import find_columns, may_be_several, with_fields
from shardrun.item import Item
from shardrun.models.base import MayBeCut
from shardrun.models.hf.declared import Declared
from shardrun.models.options import Options
from shardrun.models.vision.samples import read_value_range
from shardrun.util.logs import log
from shardrun.util.nbytes import bytes_in

NO_LIMIT = 10**9
MOST_CHARACTERS_PER_TOKEN = 100
_TOKENISED_AT_ONCE = 128
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ModelFolder:
    """A model's folder, and whether the code in it may run."""

    name: str
    folder: Path
    trusted: bool
    tokenizer: Any = None
    """An exported model's stand-in for the library's tokenizer."""

    @cached_property
    def declared(self) -> Declared:
        return Declared(self.name, self.folder)

    def load(self, auto_class: str, **keywords: Any) -> Any:
        import transformers  # only now, since a model that was exported before may never need it

        # Every worker would print the same progress bars and warnings. Those that matter are checked here instead.
        if "TRANSFORMERS_VERBOSITY" not in os.environ:
            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
            warnings.filterwarnings("ignore", module=r"(transformers|huggingface_hub)\.")
        loader = getattr(transformers, auto_class)
        return loader.from_pretrained(str(self.folder), trust_remote_code=self.trusted, **keywords)


@dataclass
class Loaded(MayBeCut):
    """One item, ready for the model."""

    tensors: Mapping[str, torch.Tensor]
    """The model's inputs, without a batch axis."""
    shape: tuple[int, ...]
    """The key by which the worker groups items into batches."""
    content: Any = None
    """What the task needs besides the tensors: the text, or the image's height and width."""
    reserved: int = 0
    """The bytes that the item will need when it runs, and does not hold yet."""
    is_cut_off: bool | None = None

    @property
    def nbytes(self) -> int:
        """The size that counts against the worker's queue limits."""
        return bytes_in([self.tensors, self.content]) + self.reserved


@dataclass
class Text(MayBeCut):
    """A text that is still to be tokenised, with others in one call."""

    start: str
    """As much of the text as the model could take."""
    is_whole: bool
    name: str
    first: str | None = None
    """In a pair, the text that goes before it."""
    shape: tuple[int, ...] = ()
    """Texts of any length share a batch."""

    @property
    def nbytes(self) -> int:
        return len(self.start) + len(self.first or "")


class SecondText(TextItem):
    """A chunk of a text, with the text that goes before it if the two are a pair."""

    first: str | None = None


Tokens = dict[str, list[int]]


def length_class(length: int) -> tuple[int]:
    """Return a key that lets lengths within a factor of two share a batch, so that padding is under half the work."""
    return (max(32, 1 << (length - 1).bit_length()),)


class InputReader:
    include: ClassVar[tuple[str, ...]]
    options: ClassVar[tuple[str, ...]] = ()
    pad_token = 0
    pads = True
    """Whether sequences of different lengths may share a batch."""

    def __init__(self, source: ModelFolder, model: Any, options: Options) -> None:
        raise NotImplementedError

    def load(self, item: Any) -> Loaded:
        raise NotImplementedError

    def examples(self) -> list[Loaded]:
        """A short and a longer sequence on which to try padding, or none where nothing is ever padded."""
        return []


class TextReader(InputReader):
    include = ("*.txt",)
    options = ("chunk", "column", "encoding", "max_length", "overlap")
    takes_pairs = False
    _lone_text = ""
    """What to say of a single text, if the model needs two."""

    def __init__(self, source: ModelFolder, model: Any, options: Options) -> None:
        self.tokenizer = source.tokenizer or source.load("AutoTokenizer")
        if len(self.tokenizer) <= len(self.tokenizer.all_special_ids):  # the library's stand-in for missing files
            raise UsageError(f"{source.name} has no tokenizer. Add it with tokenizer.save_pretrained().")
        self._column = options.value("column")
        self.may_have_pairs = may_be_several(self._column)
        self._encoding = options.text("encoding", None)
        if self._encoding is not None:
            lookup_encoding(self._encoding, "-o encoding")  # refuses an unknown name now, not at each file
        self.positions = positions = _positions(model)
        self.limit = options.integer("max_length", min(positions, self.tokenizer.model_max_length), minimum=4)
        if self.limit > positions:
            raise options.invalid("max_length", f"at most {positions} for this model")
        known = (getattr(model.config, "pad_token_id", None), self.tokenizer.pad_token_id, self.tokenizer.eos_token_id)
        self.pad_token = next((token for token in known if token is not None and token >= 0), 0)
        # A fast tokenizer reconfigures itself when a call's settings differ from the last, which no other thread may
        # see. So its first call is here, all calls are alike, and cutting and padding are done outside it.
        self.tokenizer("")

    def load(self, item: Any) -> Loaded:
        return self.encode(*self.read(item))

    def examples(self) -> list[Loaded]:
        encoded = (self.tokenizer(text) for text in ("a good", "a bad film a good film"))
        return [Loaded({key: torch.tensor(values) for key, values in one.items()}, ()) for one in encoded]

    def follow(self, declared: Declared, options: Options) -> None:
        if declared.limit and "max_length" not in options:
            self.limit = min(self.positions, declared.limit)

    def require_pairs(self, refusal: str) -> None:
        self._lone_text = refusal
        if not self.may_have_pairs:
            raise UsageError(refusal)

    def read(self, item: Item | Mapping[str, Any] | str) -> tuple[str, str]:
        """Return the text of a file or of a table's row, and a name for messages."""
        return self.read_pair(item)[:2]

    def read_pair(self, item: Item | Mapping[str, Any] | str) -> tuple[str, str, str | None]:
        """As `read`, and also return the text that goes before that one, if the two are a pair."""
        if isinstance(item, Item):
            text, name = read_text(item, encoding=self._encoding), item.name
            first = item.first if isinstance(item, SecondText) else None
        else:
            texts = self._cells(item)
            text, name = texts[-1], f"The row that begins {texts[0][:30]!r}"
            first = texts[0] if len(texts) > 1 else None
        if first is None and self._lone_text:
            raise UsageError(self._lone_text)
        return text, name, first

    def defer(self, text: str, name: str, first: str | None = None) -> Text:
        """Keep a text to be tokenised with its batch. One that might fail is tried now, so that it fails alone."""
        deferred = self._start_of(text, name, first)
        if not deferred.start.strip() or _SURROGATE.search(deferred.start):
            self.tokenise([deferred])
        return deferred

    def _start_of(self, text: str, name: str, first: str | None = None) -> Text:
        most = self.limit * MOST_CHARACTERS_PER_TOKEN  # tokenizing takes far more memory than the text
        return Text(text[:most], max(len(text), len(first or "")) <= most, name, first and first[:most])

    def count(self, text: str, first: str | None = None) -> int:
        """Return the number of tokens that the model would be given, if it had no limit."""
        return len(self.tokenizer([text if first is None else (first, text)])["input_ids"][0])

    def encode(self, text: str, name: str, special_tokens: bool = True) -> Loaded:
        deferred = self._start_of(text, name)
        (tokens,) = self.tokenise([deferred], special_tokens)
        length = len(tokens["input_ids"])
        tensors = {key: torch.tensor(values, dtype=torch.long) for key, values in tokens.items()}
        return Loaded(
            tensors, length_class(length) if self.pads else (length,), deferred.start, is_cut_off=deferred.is_cut_off
        )

    def tokenise(self, texts: Sequence[Text], special_tokens: bool = True) -> list[Tokens]:
        rows = []
        for at in range(0, len(texts), _TOKENISED_AT_ONCE):
            some = texts[at : at + _TOKENISED_AT_ONCE]
            starts = [text.start if text.first is None else (text.first, text.start) for text in some]
            encoded = self.tokenizer(starts, add_special_tokens=special_tokens, return_special_tokens_mask=True)
            for text, values in zip(some, zip(*encoded.values(), strict=True), strict=True):
                rows.append(self._within_limit(text, dict(zip(encoded, values, strict=True))))
        return rows

    def _within_limit(self, text: Text, tokens: Tokens) -> Tokens:
        added = tokens.pop("special_tokens_mask")
        if not added:
            raise ItemError(f"{text.name} is empty, and this model needs at least one token.")
        if len(added) <= self.limit and text.is_whole:
            return tokens
        text.is_cut_off = True
        message = "%s is longer than the %d tokens that the model takes, so only its start is used.%s"
        log.warning(message, text.name, self.limit, " See -o chunk." * self.tokenizer.is_fast, extra={"once": True})
        special = np.array(added, bool)
        place, room = (~special).cumsum(), self.limit - int(special.sum())
        # The longer text of a pair is cut first, as the library does it. A single text is a pair with an empty first.
        first = len(self.tokenizer(text.first, add_special_tokens=False)["input_ids"]) if text.first else 0
        second = int(place[-1]) - first
        share = min(first, room // 2) if first <= second else room - min(second, room // 2)
        keep = (special | np.where(place <= first, place <= share, place - first <= room - share)).tolist()
        return {key: list(itertools.compress(values, keep)) for key, values in tokens.items()}

    def _cells(self, row: Any) -> list[str]:
        if not isinstance(row, Mapping):
            if self.may_have_pairs:
                raise ItemError("This row is a single value, so it has none of the columns that -o column names.")
            return [_as_text(row)]
        if self._column is None and len(row) > 1:
            columns = ", ".join(map(repr, row))
            raise UsageError(f"Say which column holds the text, with -o column=NAME.\nThe columns are: {columns}.")
        row = with_fields(row, self._column)
        names = list(row) if self._column is None else find_columns(row, self._column)
        if len(names) > 1 + self.takes_pairs:
            takes = "one text or a pair" if self.takes_pairs else "one text"
            raise UsageError(f"-o column names {len(names)} columns, and for this task the model takes {takes}.")
        texts = []
        for name in names or [None]:
            lacks = "This row has no text" + f" in {name!r}" * (len(names) > 1)
            texts.append(_as_text(row.get(name), lacks))
            if not texts[-1].strip():  # how CSV says that a value is missing
                raise ItemError(f"{lacks}: its cell is empty.")
        return texts


def _as_text(value: Any, lacks: str = "This row has no text") -> str:
    """Return a cell as text. A number counts as its digits, since exporters store a text such as 1984 as a number."""
    if isinstance(value, str):
        if not value.isascii() and (found := _SURROGATE.search(value)):
            raise ItemError(f"This row's text is not valid Unicode: it holds the lone surrogate {found[0]!a}.")
        return value
    if type(value) is int or (type(value) is float and math.isfinite(value)):
        return str(value)
    if value is None or isinstance(value, bool | float):
        raise ItemError(f"{lacks}: its value is {json.dumps(value)}.")
    raise ItemError(f"{lacks}: its value is of type {type(value).__name__}.")


def _positions(model: Any) -> int:
    """How many tokens the network has positions for. Tokenizers of fine-tuned models often do not say."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:  # RoBERTa counts on from there
        return table.num_embeddings - table.padding_idx - 1
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return positions if positions > 0 else NO_LIMIT


class HfImageReader(InputReader):
    include = IMAGE_GLOBS
    options = ("max_pixels", "value_range")

    def __init__(self, source: ModelFolder, model: Any, options: Options) -> None:
        self.processor = source.load("AutoImageProcessor")
        self._max_pixels = options.integer("max_pixels", MAX_PIXELS)
        self._value_range = read_value_range(options)

    def load(self, item: Item) -> Loaded:
        return self.prepare(read_image(item, max_pixels=self._max_pixels, value_range=self._value_range))

    def prepare(self, image: Image) -> Loaded:
        tensors = _unbatched(self.processor(images=[image], return_tensors="pt"))
        # Padding would change a detector's answer, so only equal sizes share a batch.
        return Loaded(tensors, tuple(tensors["pixel_values"].shape), (image.height, image.width))


class AudioReader(InputReader):
    include = AUDIO_GLOBS

    def __init__(self, source: ModelFolder, model: Any, options: Options) -> None:
        self.extractor = extractor = source.load("AutoFeatureExtractor")
        self.rate: int = extractor.sampling_rate
        # Whisper keeps a fixed number of samples, and the spectrogram transformer of 10 ms frames.
        self._window = getattr(extractor, "n_samples", 0) or getattr(extractor, "max_length", 0) * self.rate // 100

    def load(self, item: Item) -> Loaded:
        samples = read_audio(item, self.rate)
        loaded = self._extract(samples)
        loaded.is_cut_off = 0 < self._window < len(samples)
        if loaded.is_cut_off:
            message = "%s is longer than the %g s that the model takes. Only the start of such recordings is used."
            log.warning(message, item.name, self._window / self.rate, extra={"once": True})
        return loaded

    def examples(self) -> list[Loaded]:
        noise = torch.randn(self.rate, generator=torch.Generator().manual_seed(0)).numpy() / 10
        return [self._extract(noise[: self.rate // 2]), self._extract(noise)]

    def _extract(self, samples: Samples) -> Loaded:
        tensors = _unbatched(self.extractor(samples, sampling_rate=self.rate, return_tensors="pt"))
        shape = next(iter(tensors.values())).shape
        # A model that takes no mask would hear the padding.
        return Loaded(tensors, length_class(shape[0]) if self.pads and "attention_mask" in tensors else tuple(shape))


def _unbatched(features: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    return {key: value[0] for key, value in features.items() if isinstance(value, torch.Tensor)}
