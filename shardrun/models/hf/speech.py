"""Speech to text with models other than Whisper: the library's pipeline, with its first stage in the loader threads."""

import copy
from collections.abc import Iterator
from typing import Any

import numpy as np

from shardrun.formats.encode import extension_of
from shardrun.inputs.decode.audio import Clock, read_audio
from shardrun.item import Item
from shardrun.models.base import require_file
from shardrun.models.hf.handlers import HfHandler
from shardrun.models.hf.inputs import Loaded
from shardrun.models.hf.pipelines import make_pipeline
from shardrun.models.options import Options
from shardrun.models.speech.wanted import SPEECH_OPTIONS, read_timestamps
from shardrun.util.logs import log

_WINDOW_SECONDS = 30


class Transcribe(HfHandler):
    options = SPEECH_OPTIONS
    other_suffixes = (".txt", ".npz")

    def set_up(self, options: Options) -> None:
        parts = {"tokenizer": self.source.load("AutoTokenizer"), "feature_extractor": self.reader.extractor}
        self.pipe = make_pipeline("automatic-speech-recognition", self.model, **parts)
        self.extract, self.pipe.preprocess = self.pipe.preprocess, _extracted_chunks
        self.is_ctc = self.pipe.type.startswith("ctc")
        options.refuse(["language", "translate"], "is for multilingual Whisper models")
        if self.is_ctc:
            options.refuse(["num_beams"], "has no effect on a CTC model")
        else:
            options.refuse(["timestamps"], "is for Whisper and CTC models")
        self.settings: dict[str, Any] = {"return_timestamps": "word"} if read_timestamps(options) else {}
        if beams := options.integer("num_beams", None):
            self.settings["generate_kwargs"] = {"num_beams": beams}

    def ignores_padding(self) -> bool:
        """The pipeline decodes a CTC model's padded frames as if they were speech."""
        return False

    def load(self, item: Item) -> Loaded:
        samples = read_audio(require_file(item), self.reader.rate, clock := Clock())
        is_long = len(samples) / self.reader.rate > _WINDOW_SECONDS
        if is_cut_off := None if self.is_ctc else is_long:
            message = "%s is longer than %d s, and this model has no long-form mode: its transcript may stop early."
            log.warning(message, item.name, _WINDOW_SECONDS, extra={"once": True})
        # Attention over an hour at once fits no GPU, so a CTC model gets overlapping chunks.
        chunks = list(self.extract(samples, chunk_length_s=_WINDOW_SECONDS if is_long and self.is_ctc else 0))
        return Loaded({}, (len(samples),), (chunks, clock), is_cut_off=is_cut_off)

    def run(self, batch: list[Loaded]) -> list[Any]:
        size = len(batch) if len(batch[0].content[0]) == 1 else 1  # a recording's last chunk is shorter than the others
        transcripts = list(self.pipe(batch, batch_size=size, **copy.deepcopy(self.settings)))
        if extension_of(self.suffix) == "txt":
            return [each["text"].strip() + "\n" for each in transcripts]
        for one, transcript in zip(batch, transcripts, strict=True):
            for word in transcript.get("chunks", ()):
                word["timestamp"] = one.content[1].time_of(np.array(word["timestamp"])).round(3).tolist()
        return [{key: each[key] for key in ("text", "chunks") if key in each} for each in transcripts]


def _extracted_chunks(loaded: Loaded, **_: Any) -> Iterator[dict[str, Any]]:
    return (dict(piece) for piece in loaded.content[0])  # copies, since the pipeline mutates them
