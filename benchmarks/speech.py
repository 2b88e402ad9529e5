"""Whisper against faster-whisper, on sentences from Python's help that Piper reads aloud."""

import functools
import itertools
import json
import random
import re
import sys
import wave
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.bench import SHARDRUN, Bench
from benchmarks.contests import Contest, Entrant
from benchmarks.limits import Figure, peak_memory
from shardrun.models import hub
from shardrun.models.hf import files as hf_files

_MODEL, _VOICE, _RATE = "openai/whisper-base", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx", 22050
_SENTENCES, _SENTENCES_EACH = 168, 42
"""Forty-two sentences and their pauses last four and a half minutes."""
_PAUSES = (0.3, 0.5, 0.8, 1.2, 3.0)
_MOST_POINTS = 1.0
_AS_USUAL = "faster-whisper, replicas only"

Sentence = tuple[str, bytes]


@dataclass
class SpeechContest(Contest):
    """Transcripts are compared with what was said, and not with each other."""

    said: dict[str, str] = field(default_factory=dict)

    def _compare(self, name: str, given: dict[str, Any], expected: dict[str, Any]) -> None:
        errors = self._errors(given)
        self.remark += f"{'; ' if self.remark else 'word errors are '}{errors:.1f} % for {name}"
        if name == "shardrun":
            self.difference = max(0, errors - self._errors(expected)) / _MOST_POINTS
        if self.difference > 1:
            raise SystemExit(f"{self.title}: {self.remark}, and {self._errors(expected):.1f} % for {self.rivals[0]}.")

    def _errors(self, answers: dict[str, Any]) -> float:
        pairs = [(_words(text), _words(answers[name]["text"])) for name, text in self.said.items()]
        return 100 * sum(itertools.starmap(edit_distance, pairs)) / sum(len(said) for said, _ in pairs)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower().replace("'", ""))


def edit_distance(one: list[str], other: list[str]) -> int:
    row = list(range(len(other) + 1))
    for word in one:
        above, row = row, [row[0] + 1]
        for at, theirs in enumerate(other):
            row.append(min(above[at] + (word != theirs), above[at + 1] + 1, row[at] + 1))
    return row[-1]


@functools.cache
def _sentences(count: int) -> list[Sentence]:
    """Return distinct sentences, each with its samples. The voice has no noise, so that every run has the same."""
    from pydoc_data.topics import topics

    from piper import PiperVoice, SynthesisConfig

    prose = " ".join(" ".join(topics.values()).split())
    texts = sorted(set(re.findall(r"(?<=\. )[A-Z][a-z]*(?:,? [a-z]+){7,24}\.(?= )", prose)))
    voice = PiperVoice.load(*(hub.file("rhasspy/piper-voices", name) for name in (_VOICE, f"{_VOICE}.json")))
    manner = SynthesisConfig(noise_scale=0, noise_w_scale=0, volume=0.8)
    chosen = random.Random(0).sample(texts, min(count, len(texts)))
    return [(text, b"".join(each.audio_int16_bytes for each in voice.synthesize(text, manner))) for text in chosen]


def spoken_sentences(bench: Bench) -> Iterator[Sentence]:
    return itertools.cycle(_sentences(bench.count(_SENTENCES)))


def record(file: Path, sentences: Iterable[Sentence]) -> str:
    """Write the sentences with pauses between them, and return their text."""
    chance, texts = random.Random(file.name), []
    file.parent.mkdir(exist_ok=True)
    with wave.open(str(file), "wb") as sound:
        sound.setparams((1, 2, _RATE, 0, "NONE", ""))
        for text, samples in sentences:
            pause = np.zeros(round(_RATE * chance.choice(_PAUSES)) if texts else 0, np.int16)
            sound.writeframes(pause.tobytes() + samples)
            texts.append(text)
    return " ".join(texts)


def _hold(bench: Bench, title: str, files: int, sentences_each: int, batch: int) -> Contest:
    source, spoken, converted = bench.fresh(), spoken_sentences(bench), bench.fresh()
    names = [f"{number:04}.wav" for number in range(files)]
    said = {name: record(source / name, itertools.islice(spoken, sentences_each)) for name in names}
    converter = [sys.executable, "-m", "ctranslate2.converters.transformers", "--model", hf_files.locate(_MODEL)]
    bench.time([*converter, "--output_dir", converted, "--quantization", "int8", "--copy_files", "tokenizer.json"])
    model = ("--model", f"hf:{_MODEL}", "--gpus", "none")
    record((first := bench.fresh()) / "a.wav", [next(spoken)])
    bench.time([*SHARDRUN, first, bench.fresh(), *model])  # converts the model, as was done for the peer

    def peer(replicas: int, batch: int, *how: str, **variables: str) -> Entrant:
        start = (sys.executable, "-m", "benchmarks.peers.whisper_batched", converted, source)
        settings = (replicas, bench.cores // replicas, batch, *how)
        return lambda out: bench.time([*start, out, *settings], OPENBLAS_NUM_THREADS="1", **variables)

    # Both have a replica for each core. The first also has CTranslate2's allocator cache, and encodes no window twice.
    entrants: dict[str, Entrant] = {
        "shardrun": lambda out: bench.time([*SHARDRUN, source, out, *model]),
        "faster-whisper": peer(min(files, bench.cores), batch, CT2_CPU_ALLOCATOR_CACHE_MB=str(2048 * bench.cores)),
        _AS_USUAL: peer(min(files, bench.cores), 8, "usual"),
    }
    contest = SpeechContest(title, files, 1.0, ("faster-whisper", _AS_USUAL), said=said)
    return contest.hold(bench, entrants, lambda out: {e.stem: json.loads(e.read_bytes()) for e in out.glob("*.json")})


def long_recordings(bench: Bench) -> Contest:
    return _hold(bench, "Whisper-base on recordings of 4 minutes", 2 * bench.cores, bench.count(_SENTENCES_EACH), 8)


def short_clips(bench: Bench) -> Contest:
    return _hold(bench, "Whisper-base on clips of a sentence", bench.count(40 * bench.cores), 1, 1)


def long_recording(bench: Bench) -> Iterator[Figure]:
    """Whisper-tiny with one beam is small, so it hides the least of what grows."""
    model = ("--model", "hf:openai/whisper-tiny", "--gpus", "none", "-o", "num_beams=1", "--suffix", ".srt")
    hf_files.locate("openai/whisper-tiny")
    peaks = []
    for count in (1, bench.count(110), bench.count(1100)):  # the first converts the model
        record((source := bench.fresh()) / "a.wav", itertools.islice(spoken_sentences(bench), count))
        peaks.append(peak_memory(bench, [*SHARDRUN, source, bench.fresh(), *model]))
    _, short, long = peaks
    what = "a recording of 12 minutes and of two hours, to subtitles: peak memory"
    yield Figure(what, f"{short / 1e6:.0f} MB, {long / 1e6:.0f} MB", "within 1.25 x", long <= 1.25 * short)


CONTESTS = {"speech": long_recordings, "sentences": short_clips}
