"""Speech to text: the library's pipeline, with its first stage moved into the loader threads."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from shardrun.formats.encode import extension_of
from shardrun.formats.subtitles import subtitles
from shardrun.inputs.decode.audio import Samples, read_audio, stream_audio
from shardrun.item import Item
from shardrun.models.base import require_file
from shardrun.models.hf import on_cpu
from shardrun.models.hf.handlers import HfHandler
from shardrun.models.hf.inputs import Loaded, length_class
from shardrun.models.hf.pipelines import make_pipeline
from shardrun.models.options import Options
from shardrun.util.logs import log

_WINDOW_SECONDS = 30
STRETCH_SECONDS = 300
"""The most of a recording that Whisper holds at once. Where stretches meet, up to one window is heard twice."""
_MARGIN_SECONDS = 5
_WEIGHTS_PER_BATCH = 400_000_000
_SUBTITLES = ("srt", "vtt")

Transcript = dict[str, Any]


class Transcribe(HfHandler):
    options = ("language", "num_beams", "timestamps")

    def set_up(self, options: Options) -> None:
        parts = {"tokenizer": self.source.load("AutoTokenizer"), "feature_extractor": self.reader.extractor}
        self.pipe = make_pipeline("automatic-speech-recognition", self.model, **parts)
        self.extract, self.pipe.preprocess = self.pipe.preprocess, _extracted_chunks
        self.is_whisper = self.model.config.model_type == "whisper"
        self.is_ctc = self.pipe.type.startswith("ctc")
        self.other_suffixes = (".txt", ".npz", *((".srt", ".vtt") if self.is_whisper else ()))
        if not (self.is_whisper and getattr(self.model.generation_config, "is_multilingual", False)):
            options.refuse(["language"], "is for multilingual Whisper models")
        if self.is_ctc:
            options.refuse(["num_beams"], "has no effect on a CTC model")
        elif not self.is_whisper:
            options.refuse(["timestamps"], "is for Whisper and CTC models")
        self.timestamps = options.flag("timestamps", False)
        settings = {"language": _language(options), "num_beams": options.integer("num_beams", None)}
        self.settings = {key: value for key, value in settings.items() if value is not None}
        if self.is_whisper:  # a clip that is decoded alone reads all the weights for each of its tokens
            cost = self.model.num_parameters() * self.settings.get("num_beams", 5)
            self.first_batch = max(1, min(8, _WEIGHTS_PER_BATCH // cost))

    def tune_for_cpu(self) -> None:
        if self.is_whisper:
            on_cpu.encode_one_at_a_time(self.model.get_encoder())
            self.fast_paths = ["packed weights"] * on_cpu.pack_weights(self.model.get_output_embeddings())

    def ignores_padding(self) -> bool:
        """Only Whisper does: the pipeline decodes a CTC model's padded frames as if they were speech."""
        return bool(self.is_whisper)

    def load(self, item: Item) -> Loaded:
        rate = self.reader.rate
        if not self.is_whisper:
            return self._extract(read_audio(require_file(item), rate), item.name)
        recording = _Recording(require_file(item), rate)
        if recording.is_at_its_end:
            return self._extract(recording.samples, item.name)
        # It is read again in `run`, which may be tried twice. Its size there is what the batch is limited by.
        return Loaded({}, (True,), item, 8 * recording.samples.nbytes)

    def _extract(self, samples: Samples, name: str) -> Loaded:
        seconds = len(samples) / self.reader.rate
        is_long = seconds > _WINDOW_SECONDS
        is_cut_off = None if self.is_whisper or self.is_ctc else is_long
        if is_cut_off:
            message = "%s is longer than %d s, and this model has no long-form mode: its transcript may stop early."
            log.warning(message, name, _WINDOW_SECONDS, extra={"once": True})
        # Attention over an hour at once fits no GPU. Whisper moves its own window; a CTC model gets overlapping chunks.
        chunks = list(self.extract(samples, chunk_length_s=_WINDOW_SECONDS if is_long and self.is_ctc else 0))
        shape: tuple[int, ...] = (is_long, len(samples))
        if self.reader.pads:
            shape = (True, *length_class(len(samples))) if is_long else (False,)
        return Loaded({}, shape, (chunks, seconds), is_cut_off=is_cut_off)

    def run(self, batch: list[Loaded]) -> list[Any]:
        kind = extension_of(self.suffix)
        if isinstance(batch[0].content, Item):
            recordings = [_Recording(one.content, self.reader.rate) for one in batch]
            transcripts, lengths = self._by_stretches(recordings), [each.seconds for each in recordings]
        else:
            transcripts = self._transcribe(batch, self.timestamps or kind in _SUBTITLES)
            lengths = [one.content[1] for one in batch]
        if kind in _SUBTITLES:
            return [subtitles(_cues(*pair), kind) for pair in zip(transcripts, lengths, strict=True)]
        if kind == "txt":
            return [each["text"].strip() + "\n" for each in transcripts]
        return [{key: each[key] for key in ("text", "chunks")[: 1 + self.timestamps]} for each in transcripts]

    def _transcribe(self, batch: list[Loaded], timestamps: bool) -> list[Transcript]:
        settings: dict[str, Any] = {"generate_kwargs": dict(self.settings)} if self.settings else {}
        # Whisper needs timestamps to know where its next window starts.
        if timestamps or (self.is_whisper and batch[0].shape[0]):
            settings["return_timestamps"] = True if self.is_whisper else "word"
        size = len(batch) if len(batch[0].content[0]) == 1 else 1  # a recording's last chunk is shorter than the others
        return list(self.pipe(_pad_spectrograms(batch) if self.is_whisper else batch, batch_size=size, **settings))

    def _by_stretches(self, recordings: list["_Recording"]) -> list[Transcript]:
        while unfinished := [each for each in recordings if len(each.samples)]:
            loaded = [self._extract(each.samples, "") for each in unfinished]
            for each, heard in zip(unfinished, self._transcribe(loaded, timestamps=True), strict=True):
                each.advance(heard["chunks"])
        return [{"text": "".join(one["text"] for one in each.chunks), "chunks": each.chunks} for each in recordings]


class _Recording:
    """`samples` is the stretch that is to be transcribed next."""

    def __init__(self, item: Item, rate: int) -> None:
        self.chunks: list[Transcript] = []
        self.is_at_its_end = False
        self._blocks, self._rate, self._passed = stream_audio(item, rate, _WINDOW_SECONDS), rate, 0
        self._fill(np.empty(0, np.float32))

    @property
    def seconds(self) -> float:
        return (self._passed + len(self.samples)) / self._rate

    def advance(self, chunks: list[Transcript]) -> None:
        """Keep what was heard, but for a sentence that the stretch's end may have cut. The next one begins there."""
        length, offset = len(self.samples) / self._rate, self._passed / self._rate
        resume = length if self.is_at_its_end else length - _WINDOW_SECONDS
        for chunk in chunks:
            start, end = chunk["timestamp"]
            is_cut = (math.inf if end is None else end) > length - _MARGIN_SECONDS
            if is_cut and start is not None and start >= length - _WINDOW_SECONDS and not self.is_at_its_end:
                resume = min(start, length)
                break
            times = (None if time is None else round(time + offset, 2) for time in (start, end))
            self.chunks.append(chunk | {"timestamp": tuple(times)})
            resume = min(length, max(resume, length if end is None else end))
        self._passed += (passed := round(resume * self._rate))
        self._fill(self.samples[passed:])

    def _fill(self, rest: Samples) -> None:
        blocks = [rest]
        while sum(map(len, blocks)) < STRETCH_SECONDS * self._rate and not self.is_at_its_end:
            block = next(self._blocks, None)
            self.is_at_its_end = block is None
            blocks += [] if block is None else [block]
        self.samples: Samples = np.concatenate(blocks)


def _cues(transcript: Transcript, seconds: float) -> Iterator[tuple[float, float, str]]:
    """Whisper leaves out a last end, and may place one in the silence that it is padded with."""
    before = 0.0
    for chunk in transcript["chunks"]:
        start, end = chunk["timestamp"]
        start = min(max(start or 0.0, before), seconds)
        yield start, (before := max(start, min(seconds if end is None else end, seconds))), chunk["text"]


def _extracted_chunks(loaded: Loaded, **_: Any) -> Iterator[dict[str, Any]]:
    return (dict(piece) for piece in loaded.content[0])  # copies, since the pipeline mutates them


def _pad_spectrograms(batch: list[Loaded]) -> list[Loaded]:
    """Pad Whisper's spectrograms and their masks in time, which is not the axis that the pipeline pads."""
    features = [one.content[0][0] for one in batch]
    frames = max(one["input_features"].shape[-1] for one in features)

    def pad(value: Any) -> Any:
        is_timed = isinstance(value, torch.Tensor) and value.ndim > 1
        return torch.nn.functional.pad(value, (0, frames - value.shape[-1])) if is_timed else value

    return [Loaded({}, (), ([{key: pad(value) for key, value in one.items()}],)) for one in features]


def _language(options: Options) -> str | None:
    if "language" not in options:
        return None
    from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE as codes

    language = options.text("language", "").lower()
    if language not in (*codes, *codes.values()):
        raise options.invalid("language", "a language that Whisper knows, such as en or german")
    return language
